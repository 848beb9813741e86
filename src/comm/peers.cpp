#include "comm/peers.h"

#include <algorithm>
#include <utility>

#include "comm/counted_link.h"
#include "comm/threaded_fabric.h"

namespace shoal {
namespace {

// Libraries switch to another protocol, with connections of its own, for large messages.
constexpr int64_t kLargeProbeBytes = 256 * kKiB;

std::byte probe_mark(int64_t from, int64_t to) {
  return static_cast<std::byte>(1 + mix_bits(from << 32 | to) % 255);
}

// Hands out the memory from `next` on.
Allocate carve(std::byte*& next) {
  return [&next](int64_t bytes) {
    return std::exchange(next, next + round_up(bytes, kAllocationAlignment));
  };
}

}  // namespace

Peers::Peers(const Plan& plan, Device& device, Fabric* fabric)
    : plan_(plan), device_(device), fabric_(fabric), lanes_(plan.limits.lanes) {
  SHOAL_CHECK((fabric != nullptr) == (plan.layout.ranks > 1));
  if (fabric == nullptr) return;
  if (lanes_.size() > 1 && device.is_host()) {
    threaded_ = std::make_unique<ThreadedFabric>(*fabric);
    fabric_ = threaded_.get();
  }
  const int64_t lane_bytes = round_bytes(plan, device.sizing());
  for (Lane& lane : lanes_) {
    if (plan.limits.low_latency_tokens > 0) lane.window = fabric->open_window(lane_bytes);
    if (lane.window) window_bytes_ += lane_bytes;
    lane.counted = std::make_unique<CountedLink>(*fabric_, device, plan.layout.ranks);
  }
  memory_ = device.allocate(plan.bytes.exchange - window_bytes_);
  if (const auto& window = lanes_[0].window) {
    probe(window->memory(), lane_bytes);
  } else {
    probe(memory_.get(), plan.bytes.exchange);
  }

  std::byte* next = memory_.get();
  buffers_ = declare_exchange(plan, device.sizing(), carve(next));
  for (Lane& lane : lanes_) {
    if (lane.window) next = lane.window->memory();
    lane.buffers = declare_round(plan, device.sizing(), carve(next));
  }
}

void Peers::probe(std::byte* memory, int64_t room) {
  const int64_t ranks = plan_.layout.ranks;
  const int64_t rank = plan_.layout.rank;
  for (const int64_t wanted : {int64_t{1}, kLargeProbeBytes}) {
    const int64_t bytes = std::min(wanted, room / (2 * ranks));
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
    wait_for(device_);
    for (int64_t peer = 0; peer < ranks; ++peer) {
      const auto parcel = std::span(received).subspan(peer * bytes, bytes);
      if (std::ranges::count(parcel, probe_mark(peer, rank)) == bytes) continue;
      throw failure(fmt::format("{} test bytes from the replica's rank {} arrived changed over {}",
                                bytes, peer, fabric_->description()),
                    "check the cards and cables between the two");
    }
  }
}

Comm Peers::comm(std::vector<int64_t> group_tokens, bool decodes, std::optional<int> half) const {
  const StepLimits& limits = plan_.limits;
  const Lane& lane = lanes_[half.value_or(0)];
  const bool low_latency = limits.low_latency_tokens > 0 && (decodes || limits.normal_tokens == 0);
  return Comm({.layout = plan_.layout,
               .buffers = buffers_,
               .round = lane.buffers,
               .ops = device_.exchange_ops(),
               .fabric = fabric_,
               .link = low_latency && lane.window ? lane.window.get() : lane.counted.get(),
               .round_tokens = low_latency ? limits.low_latency_tokens : limits.normal_tokens,
               .tile_tokens = limits.tokens,
               .ordered_sums = plan_.workload.deterministic,
               .overlaps = half.has_value()},
              std::move(group_tokens));
}

}  // namespace shoal
