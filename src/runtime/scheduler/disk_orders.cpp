// The scheduler's part in the disk tier. It keeps no list of files, since other servers add and
// remove them. A new request asks the ranks how much of its prompt they have, has that read into
// the host tier, and only then joins the queue. A request that stops has its path on the host
// written.
//
// The ranks work on an order beside their steps, so it holds its host pages until all have
// reported.

#include <algorithm>

#include "runtime/scheduler/scheduler.h"

namespace shoal {
namespace {

// After this many steps a request stops waiting for the disk, and no step is made to hear of it.
constexpr int64_t kPatienceSteps = 5000;
constexpr int64_t kMostUnfinishedOrders = 256;  // Past this, writes are dropped.
constexpr int64_t kWorthOfReadState = 8;        // About that of a conversation's own.

}  // namespace

// For the job's first `pages`. It is sent once all copies so far have been made.
Scheduler::DiskWork& Scheduler::order_disk(DiskOrder::Kind kind, const ScheduledRequest& job,
                                           int64_t pages) {
  const auto tokens = std::span(job.tokens).first(pages * options_.page_size + tokens_past_page());
  DiskWork& work = disk_work_[++disk_orders_made_];
  work.order = {.number = disk_orders_made_,
                .kind = kind,
                .salt = job.request->cache_salt,
                .tokens = {tokens.begin(), tokens.end()}};
  work.owner = job.place();
  work.after_steps = steps_planned_ + (stores_.empty() ? 0 : 1);
  work.reports_owed = options_.disk.ranks;
  return work;
}

void Scheduler::send_disk_orders(StepPlan& step) {
  step.tiers.resets_disk = std::exchange(resets_disk_, false);
  const auto finished = static_cast<int64_t>(in_flight_.front().id);
  for (auto& [number, work] : disk_work_) {
    if (work.is_sent) continue;
    if (work.after_steps > finished) break;
    work.is_sent = true;
    DiskOrder& sent = step.tiers.disk.emplace_back();
    sent = std::move(work.order);
    work.order = {.kind = sent.kind,
                  .first = sent.first,
                  .pages = sent.pages,
                  .window = sent.window,
                  .checkpoints = sent.checkpoints};
  }
  // Only steps bring reports.
  step.tiers.awaits_disk =
      in_flight_.size() == 1 && !disk_work_.empty() &&
      steps_planned_ - disk_work_.rbegin()->second.after_steps <= kPatienceSteps;
}

void Scheduler::take_disk_reports(std::span<const DiskReport> reports) {
  for (const DiskReport& report : reports) {
    const auto found = disk_work_.find(report.number);
    if (found == disk_work_.end()) continue;
    DiskWork& work = found->second;
    work.pages = std::min(work.pages, report.pages);
    if (work.order.kind == DiskOrder::Kind::kWrite)
      work.written[report.share] = std::max(work.written[report.share], report.pages);
    work.is_whole &= report.is_whole;
    if (--work.reports_owed > 0) continue;
    const DiskWork done = std::move(disk_work_.extract(found).mapped());
    counted_.disk_failures += done.is_whole ? 0 : 1;
    int64_t written = 0;
    for (const auto [share, pages] : done.written) written += pages;
    // A pipeline's stages may share pages out in different ways.
    counted_.written_pages += std::min(written, std::ssize(done.order.pages));
    if (const auto job = fetching_.find(done.owner); job != fetching_.end()) {
      if (done.order.kind == DiskOrder::Kind::kRead) take_read(job->second, done);
      if (done.order.kind == DiskOrder::Kind::kRead || !begin_read(job->second, done.pages))
        end_fetch(job);
    }
    release_disk_pages(done.order);
  }
  for (const auto& [number, work] : disk_work_) {
    if (steps_planned_ - work.after_steps < kPatienceSteps) break;
    if (const auto job = fetching_.find(work.owner); job != fetching_.end()) end_fetch(job);
  }
}

void Scheduler::release_disk_pages(const DiskOrder& order) {
  host_.pages.release(order.pages);
  for (const PageBeside& side : order.window) host_.windows.release(side.page);
  for (const PageBeside& side : order.checkpoints) host_.checkpoints.release(side.page);
}

// For when orders, reports or stores may have been lost. The next step has the ranks leave the host
// tier alone before it does anything else.
void Scheduler::abandon_disk_orders() {
  for (const auto& [number, work] : std::exchange(disk_work_, {})) release_disk_pages(work.order);
  resets_disk_ = has_disk_tier();  // A lost step may have been the one to say so.
  while (!fetching_.empty()) end_fetch(fetching_.begin());
}

// For a flush, which drops the stores that they wait for. Other orders keep their pages and end in
// their own time, so that no step waits for the disk.
void Scheduler::drop_unsent_writes() {
  std::erase_if(disk_work_, [&](const auto& entry) {
    const DiskWork& work = entry.second;
    if (work.is_sent || work.order.kind != DiskOrder::Kind::kWrite) return false;
    release_disk_pages(work.order);
    return true;
  });
}

// Reading

// For a new job. False if the disk could not add enough to what the other tiers have, is
// slower than computing, or has stopped answering.
bool Scheduler::begin_fetch(ScheduledRequest& job) {
  if (!shares_pages(job) || prices_.disk + prices_.host >= 1) return false;
  for (const auto& [number, work] : disk_work_) {
    if (steps_planned_ - work.after_steps < kPatienceSteps) break;
    if (work.order.only_reads_files()) return false;
  }
  const int64_t reusable = reusable_pages(job);
  match_prefix(job);
  follow_host_path(job, reusable);
  if (reusable < least_disk_hit(job)) {
    host_.pages.release(std::exchange(job.host_path, {}));
    return false;
  }
  DiskWork& work = order_disk(DiskOrder::Kind::kLookUp, job, reusable);
  work.order.first = std::ssize(job.host_path);
  return true;
}

int64_t Scheduler::least_disk_hit(const ScheduledRequest& job) const {
  return std::max(job.pages_matched, longest_on_host(job)) + options_.disk.least_pages;
}

// The files reach to `hit` pages. False if too little of that is new, or has room on the host. The
// host needs the whole path, so pages that the device has may be read too.
bool Scheduler::begin_read(ScheduledRequest& job, int64_t hit) {
  follow_host_path(job, hit);
  const int64_t first = std::ssize(job.host_path);
  if (!has_windows() && !options_.recurrent) hit = std::min(hit, first + host_.pages.available());
  const int64_t window = hit - window_start(hit * options_.page_size);
  const auto has_room = [](const SidePool& pool, int64_t pages) {
    return pool.held() + pages <= pool.capacity();
  };
  const auto gained = static_cast<double>(hit - std::max(job.pages_matched, longest_on_host(job)));
  if (hit < least_disk_hit(job) || hit - first > host_.pages.available() ||
      prices_.disk * static_cast<double>(hit - first) + prices_.host * gained >= gained ||
      !has_room(host_.windows, window) ||
      !has_room(host_.checkpoints, options_.recurrent ? 1 : 0)) {
    return false;
  }
  DiskOrder& order = order_disk(DiskOrder::Kind::kRead, job, hit).order;
  order.first = first;
  for (int64_t i = first; i < hit; ++i) order.pages.push_back(host_.take());
  for (int64_t i = hit - window; i < hit; ++i) order.window.push_back({i, host_.windows.take()});
  if (options_.recurrent) order.checkpoints.push_back({hit - 1, host_.checkpoints.take()});
  return true;
}

// The job holds what was read until it has run.
void Scheduler::take_read(ScheduledRequest& job, const DiskWork& read) {
  std::vector<PageId>& path = job.host_path;
  for (const PageId page : std::span(read.order.pages).first(read.pages)) {
    const PageId copy = host_.pages.remember(content_of(job, path, std::ssize(path)), page);
    host_.pages.hold(path.emplace_back(copy));
  }
  job.from_disk = {read.order.first, read.pages};
  counted_.read_pages += read.pages;
  if (!read.is_whole) return;
  const auto attach = [&](SidePool& pool, const std::vector<PageBeside>& sides) {
    for (const auto [index, page] : sides)
      pool.set_worth(pool.attach(path[index], page), kWorthOfReadState);
  };
  attach(host_.windows, read.order.window);
  attach(host_.checkpoints, read.order.checkpoints);
}

void Scheduler::end_fetch(Requests::iterator fetching) {
  ScheduledRequest& job = fetching->second;
  if (job.from_disk.count == 0) host_.pages.release(std::exchange(job.host_path, {}));
  waiting_.insert(fetching_.extract(fetching));
}

// Writing

// A slow disk loses writes before it takes the host tier from requests.
void Scheduler::write_path(const ScheduledRequest& job) {
  const std::vector<PageId>& path = job.host_path;
  const bool is_behind = std::ssize(disk_work_) >= kMostUnfinishedOrders ||
                         (!disk_work_.empty() && host_.pages.available() == 0);
  if (std::ssize(path) < options_.disk.least_pages || is_behind) return;
  DiskOrder& order = order_disk(DiskOrder::Kind::kWrite, job, std::ssize(path)).order;
  order.pages = path;
  for (int64_t i = 0; i < std::ssize(path); ++i) {
    host_.pages.hold(path[i]);
    const auto add = [&](SidePool& pool, std::vector<PageBeside>& sides) {
      const PageId page = pool.beside(path[i]);
      if (page == kReservedPage || pool.worth(page) == 0) return;
      pool.hold(page);
      sides.push_back({i, page});
    };
    add(host_.windows, order.window);
    add(host_.checkpoints, order.checkpoints);
  }
}

}  // namespace shoal
