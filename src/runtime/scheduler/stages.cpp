// The scheduler's part in a pipeline. Each stage works on a step of its own, so the steps in flight
// should be equal, and prompts should last for many of them.

#include <algorithm>

#include "base/arithmetic.h"
#include "runtime/scheduler/scheduler.h"

namespace shoal {
namespace {

// n chunks pass s stages in the time of n + s - 1, so this many for each later stage waste 5%.
constexpr int64_t kChunksPerStage = 20;
// A smaller share of the prefill budget would spend too long reading weights.
constexpr int64_t kLeastChunkDivisor = 4;

}  // namespace

int64_t Scheduler::decode_budget() const {
  if (!has_stages()) return INT64_MAX;
  const int64_t decoding = std::ranges::count_if(running_, [](const auto& entry) {
    const ScheduledRequest& job = entry.second;
    return job.is_past_prompt() && (job.unread > 0 || job.positions_to_plan() > 0);
  });
  return ceil_div(decoding, options_.stages);
}

// A prompt counts whole until its last chunk, since shrinking chunks would only wait for the
// larger ones ahead of them.
int64_t Scheduler::prefill_budget() const {
  const int64_t most = options_.prefill_tokens;
  if (!has_stages()) return most;
  int64_t tokens = counted_.waiting_tokens;
  for (const auto& [place, job] : running_) {
    if (!job.is_past_prompt()) tokens += job.length() - job.pages_matched * options_.page_size;
  }
  const int64_t chunk = tokens / (kChunksPerStage * (options_.stages - 1));
  return std::clamp(round_up(chunk, options_.page_size), ceil_div(most, kLeastChunkDivisor), most);
}

}  // namespace shoal
