// The scheduler's part in outliving a lost rank. The steps in flight stopped at any point, so what
// they were to write leaves the caches. A request that was decoding keeps its pages and computes
// its last position again. Any other that they touched takes the way of a preempted one.

#include <algorithm>
#include <unordered_set>

#include "runtime/scheduler/scheduler.h"

namespace shoal {

void Scheduler::handle(LoseSteps /*lose*/, Effects& /*effects*/) {
  if (in_flight_.empty()) return abandon_disk_orders();
  const StepId first_step = in_flight_.front().id;
  std::unordered_set<PageId> spoilt;
  std::unordered_map<RequestId, int64_t> first_lost;  // Positions.
  for (const StepInFlight& step : in_flight_) {
    spoilt.insert(step.written_pages.begin(), step.written_pages.end());
    for (const RowOwner& owner : step.owners) {
      if (still_running(owner) == nullptr) continue;
      int64_t& first = first_lost.try_emplace(owner.place.id, INT64_MAX).first->second;
      first = std::min(first, owner.first_position);
    }
  }

  for (auto next = running_.begin(); next != running_.end();) {
    ScheduledRequest& job = next++->second;
    job.pages_listed = 0;  // A rank may have seen any of the lost rows.
    const auto lost = first_lost.find(job.id);
    const bool has_rows = lost != first_lost.end();
    // One that has just been admitted may have hit their window pages or checkpoints.
    const bool may_have_read =
        job.first_step >= first_step || job.is_loading() || job.receives() ||
        std::ranges::any_of(std::span(job.pages).first(job.pages_in_tree),
                            [&](PageId page) { return spoilt.contains(page); });
    // A slot is updated in place, so it cannot go back.
    if (may_have_read ||
        (has_rows && (options_.recurrent || lost->second != std::ssize(job.tokens) - 1))) {
      requeue(job.place());
    } else if (has_rows) {
      rewind(job);
    }
  }

  for (const StepInFlight& step : in_flight_) {
    for (const PageId page : step.written_pages) forget_page(page);
  }
  lose_stores();
  windows_.detach_written_since(first_step);
  checkpoints_.detach_written_since(first_step);
  for (; !in_flight_.empty(); in_flight_.pop_front()) release_held(in_flight_.front());
  if (!has_windows()) return;
  for (auto& [place, job] : running_)
    windows_.narrow(job.window, job.window.first, pages_for(job.planned));
}

}  // namespace shoal
