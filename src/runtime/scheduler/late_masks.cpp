// The scheduler's part in keeping a slow mask from holding up a step. The row draws with no mask,
// and that draw is discarded. The request then sits steps out, keeping its pages, until it may draw
// again. Draws are keyed by position, so its tokens are the same as if the step had waited.

#include "base/error.h"
#include "runtime/scheduler/scheduler.h"

namespace shoal {

void Scheduler::handle(const LimitOutput& limit, Effects& /*effects*/) {
  const auto known = places_.find(limit.id);
  if (known == places_.end()) return;
  for (Requests* jobs : {&running_, &waiting_, &receiving_, &fetching_}) {
    const auto found = jobs->find(known->second);
    if (found != jobs->end()) found->second.output_limit = limit.tokens;
  }
}

void Scheduler::handle(const DiscardDraws& discard, Effects& /*effects*/) {
  SHOAL_CHECK(!in_flight_.empty());
  for (RowOwner& owner : in_flight_.front().owners) {
    if (owner.place.id == discard.id) owner.discards_draws = true;
  }
}

// Its last known position is computed again, for the logits. A page in the prefix cache must not
// be written, so a job that would do that takes the way of a preempted one.
void Scheduler::rewind(ScheduledRequest& job) {
  const int64_t last = std::ssize(job.tokens) - 1;
  if (job.pages_in_tree * options_.page_size > last) {
    requeue(job.place());
    return;
  }
  job.planned = last;
  job.unread = 0;
  for (StepInFlight& step : in_flight_) {
    for (RowOwner& owner : step.owners) owner.is_void |= owner.place.id == job.id;
  }
}

}  // namespace shoal
