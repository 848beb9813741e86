// The scheduler's part in the host tier. Copies ride in steps, and steps run in order. So a store
// needs no hold on its source: it opens the next step, before anything that could overwrite that.
//
// A request whose hit is on the host is admitted like any other. It then loads its pages in place
// of computing them, a bounded number in each step. Copies run beside a step's rows, so its first
// row comes in the step after.

#include <algorithm>
#include <ranges>

#include "runtime/scheduler/scheduler.h"

namespace shoal {
namespace {

// A checkpoint is as large as many pages, so one is loaded only to skip this many.
constexpr int64_t kLeastPagesForCheckpoint = 2;

std::vector<PageId> device_pages(const std::vector<PageCopy>& copies) {
  const auto pages = copies | std::views::transform(&PageCopy::device);
  return {pages.begin(), pages.end()};
}

}  // namespace

// Holds the pages that continue the job's path on the host, up to the first `most`.
void Scheduler::follow_host_path(ScheduledRequest& job, int64_t most) {
  std::vector<PageId>& path = job.host_path;
  const size_t held = path.size();
  follow_tree(host_.pages, job, path, most);
  for (const PageId page : std::span(path).subspan(held)) host_.pages.hold(page);
}

// Storing

int64_t Scheduler::pages_to_store(const ScheduledRequest& job) const {
  if (!shares_pages(job) || options_.host.policy == WritePolicy::kBack) return 0;
  if (options_.host.policy == WritePolicy::kThrough) return job.pages_in_tree;
  return std::min(job.pages_in_tree, job.pages_to_branch);
}

// Those before index `end`, as far as a step and the host have room. Only between steps' plans, or
// before the job has a row in the one that is being made.
void Scheduler::store_pages(ScheduledRequest& job, int64_t end) {
  const int64_t most = options_.host.step_pages + options_.max_running;
  for (follow_host_path(job, end); std::ssize(job.host_path) < end; follow_host_path(job, end)) {
    if (std::ssize(stores_.full) >= most || host_.pages.available() == 0) return;
    const int64_t index = std::ssize(job.host_path);
    const PageId copy = host_.take();
    host_.pages.remember(content_of(job, job.host_path, index), copy);
    job.host_path.push_back(copy);
    stores_.full.push_back({job.pages[index], copy});
    ++counted_.stored_pages;
  }
}

// Copies what lies beside the job's pages, if the device deems it worth keeping.
void Scheduler::store_beside(const ScheduledRequest& job, const SidePool& device, SidePool& host,
                             std::vector<PageCopy>& stores) const {
  if (host.capacity() == 0) return;
  const StepId next{steps_planned_};
  for (int64_t i = 0; i < std::min(job.pages_in_tree, std::ssize(job.host_path)); ++i) {
    const PageId page = device.beside(job.pages[i]);
    if (page == kReservedPage || device.is_written_in(page, next)) continue;
    if (const PageId there = host.beside(job.host_path[i]); there != kReservedPage) {
      host.set_worth(there, device.worth(page));
    } else if (device.worth(page) > 0 && host.held() < host.capacity()) {
      const PageId copy = host.attach(job.host_path[i], host.take());
      host.set_worth(copy, device.worth(page));
      host.note_write(copy, next);
      host.release(copy);
      stores.push_back({page, copy});
    }
  }
}

// For a job that stops running. By now it is known which of its states a hit will need.
void Scheduler::leave_host(ScheduledRequest& job) {
  if (shares_pages(job)) {
    store_pages(job, pages_to_store(job));
    store_beside(job, windows_, host_.windows, stores_.window);
    store_beside(job, checkpoints_, host_.checkpoints, stores_.checkpoints);
    if (has_disk_tier()) write_path(job);
  }
  job.pages_to_load = 0;
  host_.pages.release(std::exchange(job.host_path, {}));
}

// For a step that is fully planned.
bool Scheduler::overwrites_stores(const StepPlan& step) const {
  const PageCopies& stores = step.tiers.stores;
  if (stores.empty()) return false;
  const auto is_written = [&](const SidePool& pool, const std::vector<PageCopy>& copies) {
    return std::ranges::any_of(
        copies, [&](PageCopy copy) { return pool.is_written_in(copy.device, step.id); });
  };
  std::vector<PageId> written;
  for (const StepRow& row : step.rows) {
    const int64_t first = row.first_position / options_.page_size - row.kept_pages;
    written.insert(written.end(), row.pages.begin() + first, row.pages.end());
  }
  return have_common_page(written, device_pages(stores.full)) ||
         is_written(windows_, stores.window) || is_written(checkpoints_, stores.checkpoints);
}

// Loading

// The most of the job's pages on the host after which it would find its state there too.
int64_t Scheduler::longest_on_host(const ScheduledRequest& job) const {
  const std::span<const PageId> path = job.host_path;
  int64_t hit = std::ssize(path);
  while (hit > job.pages_matched && !job.receives() &&
         !can_resume_after(path.first(hit), host_.windows, host_.checkpoints)) {
    --hit;
  }
  return hit;
}

// For a job that has just got its pages. Moves its hit to a longer one on the host, if there is
// one, and gives the tokens that this gains.
TierTokens Scheduler::extend_hit_from_host(ScheduledRequest& job, StepPlan& step) {
  if (!shares_pages(job)) return {};
  follow_host_path(job, reusable_pages(job));
  job.pages_to_branch = std::max(job.pages_to_branch, std::ssize(job.host_path));
  const int64_t hit = longest_on_host(job);
  const int64_t gained = hit - job.pages_matched;
  if (gained <= 0) return {};
  if (!job.receives()) {
    const bool lacks_checkpoint =
        gained < kLeastPagesForCheckpoint || checkpoints_.held() == checkpoints_.capacity();
    if (prices_.host >= 1 || (options_.recurrent && lacks_checkpoint)) return {};
    if (has_windows() && !load_window(job, hit, step)) return {};
    if (options_.recurrent) load_checkpoint(job, hit, step);
  }
  const Range read = job.from_disk;
  const int64_t from_disk = std::max<int64_t>(
      std::min(read.first + read.count, hit) - std::max(read.first, job.pages_matched), 0);
  job.pages_to_load = job.pages_matched = hit;
  job.last_step = step.id;
  load_pages(job, step);
  return {(gained - from_disk) * options_.page_size, from_disk * options_.page_size};
}

// False if pins leave too few window pages for now.
bool Scheduler::load_window(ScheduledRequest& job, int64_t hit, StepPlan& step) {
  const int64_t first = window_start(hit * options_.page_size);
  if (windows_.capacity() - windows_.held() < hit - first) return false;
  windows_.release(windows_.close(job.window));
  job.window = windows_.open(window_claim(job), first, {});
  windows_.extend(job.window, hit);
  for (int64_t i = first; i < hit; ++i) {
    windows_.note_write(job.window.at(i), step.id);
    step.tiers.loads.window.push_back({job.window.at(i), host_.windows.beside(job.host_path[i])});
  }
  return true;
}

// It joins the device's cache as if the job had saved it.
void Scheduler::load_checkpoint(ScheduledRequest& job, int64_t hit, StepPlan& step) {
  HeldState& state = job.state;
  if (state.hit != kReservedPage) checkpoints_.release(state.hit);
  state.hit = checkpoints_.take();
  checkpoints_.hold(state.hit);
  checkpoints_.note_write(state.hit, step.id);
  state.unnamed[hit] = {state.hit,
                        hit < lasting_pages(job) ? SaveReason::kLatest : SaveReason::kPromptEnd};
  state.settled = hit * options_.page_size;
  state.last_branch = hit;
  step.tiers.loads.checkpoints.push_back(
      {state.hit, host_.checkpoints.beside(job.host_path[hit - 1])});
}

// Pages that the device has meanwhile are shared instead.
void Scheduler::load_pages(ScheduledRequest& job, StepPlan& step) {
  std::vector<PageCopy>& loads = step.tiers.loads.full;
  while (job.is_loading()) {
    const int64_t index = job.pages_in_tree;
    if (!pool_.find(content_of(job, job.pages, index))) {
      if (std::ssize(loads) == options_.host.step_pages) return;
      loads.push_back({job.pages[index], job.host_path[index]});
      in_flight_.back().written_pages.push_back(job.pages[index]);
      job.last_step = step.id;
      ++counted_.loaded_pages;
    }
    job.planned += options_.page_size;
    share_full_pages(job);
  }
}

// Whether the job's next row would. It may share what another job loads.
bool Scheduler::reads_loads(const ScheduledRequest& job, const StepPlan& step) const {
  const PageCopies& loads = step.tiers.loads;
  return !loads.empty() && (job.last_step == step.id ||
                            have_common_page(std::span(job.pages).first(job.pages_in_tree),
                                             device_pages(loads.full)));
}

// Faults

// The copies of the job's pages from index `first` on may be spoilt.
void Scheduler::forget_on_host(const ScheduledRequest& job, int64_t first) {
  std::vector<PageId> path;
  follow_tree(host_.pages, job, path, named_pages(job));
  for (const PageId page : path | std::views::drop(first)) host_.forget(page);
  if (has_disk_tier())
    order_disk(DiskOrder::Kind::kRemove, job, named_pages(job)).order.first = first;
}

// The steps in flight are lost. Stores that are yet to be made may read what those were to write.
void Scheduler::lose_stores() {
  for (const StepInFlight& step : in_flight_) {
    for (const PageCopy& store : step.stores) host_.forget(store.host);
  }
  for (const PageCopy& store : std::exchange(stores_, {}).full) host_.forget(store.host);
  host_.windows.detach_written_since(in_flight_.front().id);
  host_.checkpoints.detach_written_since(in_flight_.front().id);
  abandon_disk_orders();
  stop_cleaning();
  for (Requests* jobs : {&running_, &receiving_, &waiting_}) {
    for (auto& [place, job] : *jobs) host_.pages.release(std::exchange(job.host_path, {}));
  }
}

}  // namespace shoal
