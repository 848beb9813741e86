// The scheduler's part in keeping a NaN to the request that caused it.
//
// Attention multiplies masked values by zero, so a NaN at one position can spoil the earlier ones
// of its row. It may come from a draft, or from another request that filled a shared or received
// page, and that request may have ended before it computed any logits. So non-finite logits do not
// say whose fault they are: the request starts again from its own tokens alone, and that decides.

#include "runtime/scheduler/scheduler.h"

namespace shoal {

// The pages that it found in the cache stay there, or one bad request would cost all others their
// common prefix.
void Scheduler::isolate(ScheduledRequest& job) {
  for (int64_t i = job.pages_matched; i < job.pages_in_tree; ++i) forget_page(job.pages[i]);
  forget_on_host(job, job.pages_matched);
  job.isolated = job.on_trial = true;
  requeue(job.place());
}

// Its own tokens are sound, so any cached page that it read may be the spoilt one.
void Scheduler::end_trial(ScheduledRequest& job) {
  job.on_trial = false;
  ++counted_.recovered;
  forget_on_host(job, 0);
  std::vector<PageId> cached;
  follow_tree(pool_, job, cached, named_pages(job));
  for (const PageId page : cached) forget_page(page);
}

}  // namespace shoal
