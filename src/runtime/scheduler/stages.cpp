// The scheduler's part in a pipeline. Each stage works on a step of its own, so the steps in flight
// should be equal, and prompts should last for many of them.

#include "runtime/step/stages.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "runtime/scheduler/scheduler.h"

namespace shoal {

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
  return std::min(round_up(chunk_in_stages(tokens, most, options_.stages), options_.page_size),
                  most);
}

}  // namespace shoal
