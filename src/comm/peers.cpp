#include "comm/peers.h"

#include <algorithm>
#include <utility>

#include "comm/counted_link.h"

namespace shoal {
namespace {

// Libraries switch to another protocol, with connections of its own, for large messages.
constexpr int64_t kLargeProbeBytes = 256 * kKiB;

std::byte probe_mark(int64_t from, int64_t to) {
  return static_cast<std::byte>(1 + mix_bits(from << 32 | to) % 255);
}

}  // namespace

Peers::Peers(const Plan& plan, Device& device, Fabric* fabric)
    : plan_(plan), device_(device), fabric_(fabric) {
  SHOAL_CHECK((fabric != nullptr) == (plan.layout.ranks > 1));
  if (fabric == nullptr) return;
  if (plan.limits.low_latency_tokens > 0) window_ = fabric->open_window(plan.bytes.exchange);
  if (!window_) memory_ = device.allocate(plan.bytes.exchange);
  counted_ = std::make_unique<CountedLink>(*fabric, device, plan.layout.ranks);

  std::byte* next = window_ ? window_->memory() : memory_.get();
  probe(next);
  buffers_ = declare_exchange(plan, device.sizing(), [&](int64_t bytes) {
    return std::exchange(next, next + round_up(bytes, kAllocationAlignment));
  });
}

void Peers::probe(std::byte* memory) {
  const int64_t ranks = plan_.layout.ranks;
  const int64_t rank = plan_.layout.rank;
  const std::unique_ptr<Fence> done = device_.make_fence();
  for (const int64_t wanted : {int64_t{1}, kLargeProbeBytes}) {
    const int64_t bytes = std::min(wanted, plan_.bytes.exchange / (2 * ranks));
    std::vector<Parcel> parcels;
    std::vector<std::byte> sent;
    for (int64_t peer = 0; peer < ranks; ++peer) {
      parcels.push_back({peer * bytes, bytes});
      sent.insert(sent.end(), bytes, probe_mark(rank, peer));
    }
    std::vector<std::byte> received(sent.size());
    device_.upload(memory, sent.data(), std::ssize(sent));
    fabric_->all_to_all(memory, parcels, memory + sent.size(), parcels);
    device_.download(received.data(), memory + sent.size(), std::ssize(sent));
    done->record();
    done->wait();
    for (int64_t peer = 0; peer < ranks; ++peer) {
      const auto parcel = std::span(received).subspan(peer * bytes, bytes);
      if (std::ranges::count(parcel, probe_mark(peer, rank)) == bytes) continue;
      throw failure(fmt::format("{} test bytes from the replica's rank {} arrived changed over {}",
                                bytes, peer, fabric_->description()),
                    "check the cards and cables between the two");
    }
  }
}

Comm Peers::comm(std::vector<int64_t> group_tokens, bool decodes) const {
  const StepLimits& limits = plan_.limits;
  const bool low_latency = limits.low_latency_tokens > 0 && (decodes || limits.normal_tokens == 0);
  return Comm({.layout = plan_.layout,
               .buffers = buffers_,
               .ops = device_.exchange_ops(),
               .fabric = fabric_,
               .link = low_latency && window_ ? window_.get() : counted_.get(),
               .round_tokens = low_latency ? limits.low_latency_tokens : limits.normal_tokens,
               .tile_tokens = limits.tokens,
               .ordered_sums = plan_.deterministic},
              std::move(group_tokens));
}

}  // namespace shoal
