// The scheduler's part in disaggregation. A pin is one more holder of a page, so it outlasts a
// cancellation, a preemption or the request's end with no case of its own.

#include <algorithm>

#include "base/error.h"
#include "runtime/scheduler/scheduler.h"

namespace shoal {
namespace {

int32_t request_of_slot(PageId slot) {
  return static_cast<int32_t>(slot) - static_cast<int32_t>(slot_of_request(0));
}

}  // namespace

// Brings the job's pin up to its first `pages`. With the prompt's last go the window pages and the
// slot that decoding starts from.
void Scheduler::pin(ScheduledRequest& job, int64_t pages) {
  PageLists& held = pinned_[job.id];
  if (job.pages_pinned >= pages) return;
  PageLists more{.full = {job.pages.begin() + job.pages_pinned, job.pages.begin() + pages}};
  if (job.receives()) more.cached = job.pages_in_tree;
  for (const PageId page : more.full) pool_.hold(held.full.emplace_back(page));
  const int64_t prompt = std::ssize(job.request->prompt);
  if (has_windows() && pages == pages_for(prompt)) {
    for (int64_t i = window_start(prompt); i < pages; ++i) more.window.push_back(job.window.at(i));
    windows_.pin(held.window = more.window);
  }
  if (options_.recurrent && pages == pages_for(prompt)) {
    more.slots = held.slots = {slot_of_request(job.request_index)};
    ++index_holders_[job.request_index];
  }
  job.pages_pinned = pages;
  newly_pinned_.push_back({job.id, std::move(more)});
}

// For a job that starts again in new pages. The pool may lack room for both sets, and the old may
// be spoilt. So they return at once, and its Output tells the receiver to discard whatever it has
// read.
void Scheduler::void_pinned(ScheduledRequest& job) {
  if (job.role != DisaggregationRole::kSends || job.pages_pinned == 0) return;
  pool_.release(std::exchange(pinned_[job.id].full, {}));
  job.pages_void = true;
}

// For when nothing runs and the next job does not fit. A preempted job's pin lasts until that job
// has run, so if no other pages are coming, one such job gives its pin up. Returns whether one did.
bool Scheduler::void_pins_that_block() {
  if (in_flight_.size() > 1) return false;
  std::optional<Place> last;
  for (const auto& [id, pages] : pinned_) {
    if (pages.full.empty()) continue;
    const auto known = places_.find(id);
    if (known == places_.end() || waiting_.at(known->second).role != DisaggregationRole::kSends)
      return false;
    if (!last || *last < known->second) last = known->second;
  }
  if (!last) return false;
  ScheduledRequest& job = waiting_.at(*last);
  void_pinned(job);
  job.isolated = true;  // Its next pins would hold pages of the tree without their ancestors.
  job.match = {};
  return true;
}

// For a job that is being admitted. A transfer writes out of turn with the steps, and a rank may
// yet have to store what the job's pages held.
void Scheduler::prepare_to_receive(ScheduledRequest& job, StepPlan& step) {
  if (has_windows()) windows_.extend(job.window, std::ssize(job.pages));
  if (!has_host_tier()) return;
  step.tiers.confirms = true;
  job.last_step = step.id;
}

// Its transfer begins once it depends on no step in flight. Until then it can start again.
void Scheduler::await_pages(ScheduledRequest& job) {
  const auto is_needed = [&](const StepInFlight& step) {
    return step.id == job.last_step ||
           have_common_page(std::span(job.pages).first(job.pages_in_tree), step.written_pages);
  };
  if (job.is_loading() || std::ranges::any_of(in_flight_, is_needed)) return;
  pin(job, std::ssize(job.pages));
  receiving_.insert(running_.extract(job.place()));
}

// From here on it is like any other. If it is preempted or its pages are void, it computes its own
// prompt.
void Scheduler::handle(Received& received, Effects& effects) {
  const auto known = places_.find(received.id);
  if (known == places_.end()) return;
  auto node = receiving_.extract(known->second);
  SHOAL_CHECK(!node.empty());
  ScheduledRequest& job = running_.insert(std::move(node)).position->second;
  Output& first = received.first;
  handle(Unpinned{job.id}, effects);  // Some of its pages may now give way to twins.
  job.role = DisaggregationRole::kNone;
  job.planned = job.length();
  job.pages_received = job.planned / options_.page_size;
  job.state.settled = settled_position(job.planned - 1);
  job.unread = std::ssize(first.tokens);
  job.cached_tokens = first.cached_tokens;
  job.tier_tokens = first.tier_tokens;
  RowResult row{std::move(first.tokens), std::move(first.scores), std::move(first.prompt_scores)};
  row.experts = std::move(first.experts);
  job.isolated = first.pages_void;
  const Place place = job.place();
  take_row(job, {.reaches_end = true}, row, effects);
  if (first.pages_void && running_.contains(place)) requeue(place);
}

void Scheduler::handle(const Unpinned& unpinned, Effects& /*effects*/) {
  const auto held = pinned_.extract(unpinned.id);
  if (!held) return;
  pool_.release(held.mapped().full);
  windows_.unpin(held.mapped().window);
  for (const PageId slot : held.mapped().slots) release_index(request_of_slot(slot));
}

}  // namespace shoal
