// The scheduler's part in window pages. A running request claims enough of them to make progress,
// and holds no more than that once its steps have finished. So a shortage cuts a chunk, drops
// drafts or costs a step's wait, but preempts no one.

#include <algorithm>
#include <ranges>

#include "base/window_pages.h"
#include "runtime/scheduler/scheduler.h"

namespace shoal {

int64_t Scheduler::window_start(int64_t position) const {
  return first_window_page(position, options_.window_tokens, options_.page_size);
}

int64_t Scheduler::window_claim(const ScheduledRequest& job) const {
  return std::min(least_window_pages(options_.window_tokens, options_.page_size),
                  pages_for(job.final_length()));
}

// Hits

// Whether a row that follows these tree pages would find its whole window cached.
bool Scheduler::has_window_after(std::span<const PageId> pages, const SidePool& windows) const {
  const int64_t first = window_start(std::ssize(pages) * options_.page_size);
  return std::ranges::none_of(pages.subspan(first) | std::views::reverse,
                              [&](PageId page) { return windows.beside(page) == kReservedPage; });
}

// For a waiting job whose match is up to date.
std::vector<PageId> Scheduler::window_of_hit(const ScheduledRequest& job) const {
  std::vector<PageId> pages;
  for (int64_t i = window_start(job.pages_matched * options_.page_size); i < job.pages_matched; ++i)
    pages.push_back(windows_.beside(job.match.pages[i]));
  return pages;
}

// False if the job has to wait: for its claim, or for the step that writes its hit's window.
bool Scheduler::open_window(ScheduledRequest& job, StepId step) {
  std::vector<PageId> cached = job.receives() ? std::vector<PageId>() : window_of_hit(job);
  const auto is_unwritten = [&](PageId page) { return windows_.is_written_in(page, step); };
  if (windows_.spare() < window_claim(job) || std::ranges::any_of(cached, is_unwritten))
    return false;
  const int64_t start = job.receives() ? job.length() : job.pages_matched * options_.page_size;
  job.window = windows_.open(window_claim(job), window_start(start), std::move(cached));
  return true;
}

// Rows

// The job's row may write to the positions before this.
int64_t Scheduler::window_reach(const ScheduledRequest& job) const {
  return has_windows() ? windows_.furthest_end(job.window) * options_.page_size : INT64_MAX;
}

// Gives the row a window page beside each of its pages that has none yet.
void Scheduler::add_window_pages(ScheduledRequest& job, StepRow& row, StepId step) {
  windows_.extend(job.window, row.page_count());
  if (row.window_pages.empty())
    row.window_pages.resize(window_start(row.first_position) - row.kept_pages, kReservedPage);
  for (int64_t index = row.kept_pages + std::ssize(row.window_pages); index < row.page_count();
       ++index) {
    const PageId page = row.window_pages.emplace_back(job.window.at(index));
    if (index >= row.first_position / options_.page_size) windows_.note_write(page, step);
  }
}

// After one of the job's rows has finished. What stays serves its row in flight, a rewind, and a
// hit that ends with its last page in the tree.
void Scheduler::slide_window(ScheduledRequest& job, const RowOwner& owner, StepId step) {
  const bool rests = job.last_step == step;
  int64_t position = std::min(rests ? job.planned : owner.end, std::ssize(job.tokens) - 1);
  if (will_share(job)) position = std::min(position, job.pages_in_tree * options_.page_size);
  cache_window_pages(job, window_start(position), false);
  windows_.narrow(job.window, window_start(position),
                  rests ? pages_for(job.planned) : job.window.end());
}

void Scheduler::close_window(ScheduledRequest& job) {
  cache_window_pages(job, job.window.end(), true);
  const std::vector<PageId> pages = windows_.close(job.window);
  if (const auto step = std::ranges::find(in_flight_, job.last_step, &StepInFlight::id);
      step != in_flight_.end()) {
    std::ranges::copy(pages, std::back_inserter(step->window_pages_to_release));
  } else {
    windows_.release(pages);
  }
}

// Leaves the job's window pages before index `end` in the cache. Those are kept longest that a hit
// needs where the job left the tree, where its prompt ends and where it stops.
void Scheduler::cache_window_pages(const ScheduledRequest& job, int64_t end, bool stops) {
  if (job.receives() || !shares_pages(job)) return;  // They may be empty, or void.
  const int64_t size = options_.page_size;
  const int64_t prompt = std::ssize(job.request->prompt);
  for (int64_t index = job.window.first; index < std::min(end, job.pages_in_tree); ++index) {
    // Whether a hit of `least` to `most` pages needs this one.
    const auto serves = [&](int64_t least, int64_t most) {
      return index >= window_start(least * size) && index < most;
    };
    const PageId page = attach(windows_, job.pages[index], job.window.at(index));
    if (serves(job.pages_to_branch, job.pages_to_branch) ||
        serves(lasting_pages(job), prompt / size) ||
        (stops && serves(job.pages_in_tree, job.pages_in_tree))) {
      windows_.set_worth(page, 1);
    }
  }
}

}  // namespace shoal
