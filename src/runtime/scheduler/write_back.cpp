// The scheduler's part in the write-back policy. It stores the pages that are next to be evicted a
// step or more before they are taken, so no row waits for them. The host's tree needs a page's
// ancestors, so a whole path is stored, as if a request that had it had just stopped.

#include <algorithm>

#include "runtime/scheduler/scheduler.h"

namespace shoal {

// Before a step is planned.
void Scheduler::write_back() {
  const auto is_clean = [&](PageId page) { return clean(page); };
  const size_t stored = stores_.full.size();
  dirty_pages_ = pool_.available();
  if (cleaning_ && !go_on_cleaning()) return;

  const int64_t rows = std::ssize(running_) + (waiting_.empty() ? 0 : 1);
  const int64_t chunk = rows == 0 ? 0 : pages_for(options_.prefill_tokens);
  const int64_t pages = pages_soon_taken();
  if (!std::ranges::all_of(windows_.next_bared(2 * rows + chunk), is_clean) ||
      !std::ranges::all_of(checkpoints_.next_bared(3 * rows), is_clean)) {
    return;
  }
  dirty_pages_ = pool_.evictable();
  for (const PageId page : pool_.next_evicted(pages)) {
    if (!clean(page)) return;
    if (stores_.full.size() == stored) --dirty_pages_;
  }
}

// By the running requests in two steps, and by those that the next step could admit.
int64_t Scheduler::pages_soon_taken() {
  const int64_t growth = 2 * std::ssize(running_);
  if (waiting_.empty() || free_indices_.empty()) return growth;
  ScheduledRequest& next = choose_next()->second;
  // What makes room for it must not push its own hit off the host.
  if (shares_pages(next)) follow_host_path(next, reusable_pages(next));
  const int64_t others = std::min(std::ssize(waiting_), std::ssize(free_indices_)) - 1;
  const int64_t tokens = std::min(counted_.waiting_tokens - next.length(), options_.prefill_tokens);
  return growth + pages_to_admit(next) + others + pages_for(tokens);
}

// False if its path needs more stores than this step has room for.
bool Scheduler::clean(PageId page) {
  if (pool_.is_clean(page)) return true;
  ScheduledRequest job{.id = RequestId{-1}, .match = pool_.path_to(page)};
  if (job.match.pages.empty()) return true;
  const auto request = std::make_shared<Request>();
  for (const PageId on_path : job.match.pages) {
    const PageContent content = pool_.content(on_path, options_.page_size + tokens_past_page());
    if (job.tokens.empty()) request->cache_salt = content.salt;
    const auto fresh = content.tokens.subspan(job.tokens.empty() ? 0 : tokens_past_page());
    job.tokens.insert(job.tokens.end(), fresh.begin(), fresh.end());
  }
  job.request = request;
  cleaning_ = std::move(job);
  return go_on_cleaning();
}

// It holds none of the device's pages, which would save them from eviction. Gives whether it is
// done.
bool Scheduler::go_on_cleaning() {
  ScheduledRequest& job = *cleaning_;
  pool_.recheck(job.match);
  job.pages = job.match.pages;
  job.pages_in_tree = std::ssize(job.pages);
  store_pages(job, job.pages_in_tree);
  if (std::ssize(job.host_path) < job.pages_in_tree && host_.pages.available() > 0) return false;
  for (const PageId page : job.pages) pool_.mark_clean(page);
  leave_host(job);
  cleaning_.reset();
  return true;
}

void Scheduler::stop_cleaning() {
  if (cleaning_) host_.pages.release(cleaning_->host_path);
  cleaning_.reset();
}

}  // namespace shoal
