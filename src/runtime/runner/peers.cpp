#include "runtime/runner/peers.h"

#include <algorithm>
#include <utility>

#include "model/parallel/counted_link.h"
#include "model/parallel/link_trials.h"
#include "model/parallel/padded_link.h"
#include "model/parallel/threaded_fabric.h"
#include "model/plan/exchange.h"
#include "runtime/runner/window_trial.h"

namespace shoal {
namespace {

// Libraries switch to another protocol, with connections of its own, for large messages.
constexpr int64_t kLargeProbeBytes = 256 * kKiB;
constexpr double kWindowTrialSeconds = 10;
// Past this, moving a round's dead rows takes longer than a wait for its counts and a step without
// a graph: a third of a millisecond at 400 Gb/s.
constexpr int64_t kMostPaddedBytes = 16 * kMiB;

}  // namespace

Peers::Peers(const MemoryPlan& plan, Device& device, Fabric* fabric, double patience_seconds,
             Neighbours neighbours)
    : plan_(plan),
      device_(device),
      fabric_(fabric),
      neighbours_(neighbours),
      lanes_(plan.limits.lanes) {
  SHOAL_CHECK((fabric != nullptr) == (plan.layout.ranks > 1));
  for (const int64_t bytes : {int64_t{8}, kLargeProbeBytes}) {
    if (neighbours.previous != nullptr)
      probe_links({.ranks = 2, .rank = 1}, device, *neighbours.previous, bytes);
    if (neighbours.next != nullptr) probe_links({.ranks = 2}, device, *neighbours.next, bytes);
  }
  if (fabric == nullptr) return;
  if (lanes_.size() > 1 && device.is_host()) {
    threaded_ = std::make_unique<ThreadedFabric>(*fabric);
    fabric_ = threaded_.get();
  }
  const Layout& layout = plan.layout;
  const Sizing& sizing = device.sizing();
  const int64_t all_bytes = exchange_bytes(plan, sizing);
  const int64_t room = std::max<int64_t>(all_bytes / (2 * layout.ranks), 1);
  for (const int64_t bytes : {int64_t{8}, std::min(kLargeProbeBytes, room)}) {
    probe_links(layout, device, *fabric_, bytes);
  }

  const RoundShape normal = round_shape(plan, sizing, /*low_latency=*/false);
  const RoundShape low_latency = round_shape(plan, sizing, /*low_latency=*/true);
  const int64_t window_bytes = round_bytes(low_latency);
  normal_tokens_ = normal.tokens;
  if (low_latency.tokens > 0) open_windows(window_bytes, patience_seconds);
  if (why_no_windows_) {
    padded_tokens_ =
        std::min(low_latency.tokens, kMostPaddedBytes / padded_bytes_per_token(low_latency));
  }
  memory_ = device.allocate(all_bytes - (has_windows() ? plan.limits.lanes * window_bytes : 0));
  std::byte* next = memory_.get();
  buffers_ = declare_exchange(plan, sizing, carve(next));
  const InboxLists lists = declare_lists(plan, sizing, carve(next));
  const auto round_at = [&](std::byte*& memory, const RoundShape& shape) {
    RoundBuffers round = declare_round(shape, carve(memory));
    round.rank = layout.rank;
    round.lists = lists;
    return round;
  };
  for (Lane& lane : lanes_) {
    if (normal.tokens > 0)
      lane.normal = std::make_unique<CountedLink>(*fabric_, device, layout, round_at(next, normal));
    if (lane.window) {
      std::byte* memory = lane.window->memory();
      lane.window->use(round_at(memory, low_latency));
    } else if (low_latency.tokens > 0) {
      const RoundBuffers round = round_at(next, low_latency);
      lane.low_latency = std::make_unique<CountedLink>(*fabric_, device, layout, round);
      if (why_no_windows_)
        lane.padded = std::make_unique<PaddedLink>(*fabric_, device, round, padded_tokens_);
    }
  }
}

Peers::~Peers() = default;

// Every rank ends with a window for each lane, or every rank with none.
void Peers::open_windows(int64_t bytes, double patience_seconds) {
  const Layout& layout = plan_.layout;
  const auto works_everywhere = [&](const std::function<void()>& attempt) {
    why_no_windows_ = first_error(layout, device_, *fabric_, attempt);
    return !why_no_windows_;
  };
  std::vector<std::unique_ptr<Window>> windows(lanes_.size());
  for (std::unique_ptr<Window>& window : windows) {
    const auto open = [&] {
      window = fabric_->open_window(std::max(bytes, window_trial_bytes(layout.ranks)));
    };
    if (!works_everywhere(open) || !window) return;
    window->set_patience(std::min(kWindowTrialSeconds, patience_seconds / 2));
    if (!works_everywhere([&] { try_window(layout, device_, *window); })) return;
    window->set_patience(patience_seconds);
  }
  for (size_t lane = 0; lane < lanes_.size(); ++lane)
    lanes_[lane].window = std::move(windows[lane]);
}

bool Peers::pads(int64_t rows) const {
  const int64_t share = ceil_div(rows, plan_.layout.attention_tp);
  return why_no_windows_ && std::min(share, plan_.limits.low_latency_tokens) <= padded_tokens_;
}

bool Peers::can_be_captured(int64_t rows) const {
  for (const Fabric* fabric : {fabric_, neighbours_.previous, neighbours_.next}) {
    if (fabric != nullptr && !fabric->can_be_captured()) return false;
  }
  return !why_no_windows_ || pads(rows);
}

Comm Peers::comm(std::vector<int64_t> group_tokens, bool decodes, std::optional<int> half,
                 bool shares_rows) const {
  const StepLimits& limits = plan_.limits;
  const Lane& lane = lanes_[half.value_or(0)];
  const bool low_latency = limits.low_latency_tokens > 0 && (decodes || limits.normal_tokens == 0);
  ExpertLink* link = low_latency ? lane.low_latency.get() : lane.normal.get();
  if (low_latency && lane.window) link = lane.window.get();
  if (low_latency && !group_tokens.empty() && pads(std::ranges::max(group_tokens))) {
    link = lane.padded.get();
  }
  return Comm({.layout = plan_.layout,
               .buffers = buffers_,
               .ops = device_.exchange_ops(),
               .fabric = fabric_,
               .link = link,
               .round_tokens = low_latency ? limits.low_latency_tokens : normal_tokens_,
               .tile_tokens = limits.tokens,
               .ordered_sums = plan_.workload.deterministic,
               .overlaps = half.has_value(),
               .neighbours = neighbours_,
               .shares_rows = shares_rows},
              std::move(group_tokens));
}

}  // namespace shoal
