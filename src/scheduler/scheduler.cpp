#include "scheduler/scheduler.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace shoal {

int64_t Scheduler::Job::final_length() const {
  return std::ssize(request->prompt) + request->sampling.max_new_tokens;
}

int64_t Scheduler::Job::positions_to_plan() const {
  const bool draws = request->sampling.max_new_tokens > 0;
  return std::min(length(), final_length() - (draws ? 1 : 0)) - planned;
}

Scheduler::Scheduler(const SchedulerOptions& options) : options_(options), pool_(options.pages) {
  for (int64_t seat = options.max_running - 1; seat >= 0; --seat) {
    free_seats_.push_back(static_cast<int32_t>(seat));
  }
}

SchedulerLoad Scheduler::load() const {
  return {.waiting = std::ssize(waiting_),
          .running = std::ssize(running_),
          .steps_in_flight = std::ssize(in_flight_),
          .held_pages = pool_.capacity() - pool_.available(),
          .cached_pages = pool_.cached()};
}

int64_t Scheduler::pages_for(int64_t tokens) const { return ceil_div(tokens, options_.page_size); }

// Events

void Scheduler::apply(Event event, Effects& effects) {
  std::visit([&](auto& alternative) { handle(alternative, effects); }, event);
}

void Scheduler::handle(Submit& submit, Effects& /*effects*/) {
  Job job{.id = submit.id, .request = std::move(submit.request)};
  job.tokens = job.request->prompt;
  const auto& logprobs = job.request->logprobs;
  job.next_scored = job.length();
  if (logprobs && logprobs->prompt_start) {
    job.next_scored = std::min(*logprobs->prompt_start + 1, job.length());
  }
  SHOAL_CHECK(job.length() > 0 && pages_for(job.final_length()) <= pool_.capacity(),
              "a request needs {} pages of {}", pages_for(job.final_length()), pool_.capacity());
  waiting_.emplace(submit.id, std::move(job));
}

void Scheduler::handle(const Cancel& cancel, Effects& /*effects*/) {
  waiting_.erase(cancel.id);
  if (auto node = running_.extract(cancel.id)) vacate(node.mapped());
}

void Scheduler::handle(FlushCache /*flush*/, Effects& /*effects*/) {
  SHOAL_CHECK(running_.empty() && waiting_.empty());
  pool_.forget_all();
}

void Scheduler::handle(StepResult& result, Effects& effects) {
  SHOAL_CHECK(!in_flight_.empty() && in_flight_.front().id == result.id &&
              in_flight_.front().owners.size() == result.rows.size());
  const StepInFlight step = std::move(in_flight_.front());
  in_flight_.pop_front();
  for (const std::vector<PageId>& pages : step.pages_to_release) pool_.release(pages);
  free_seats_.insert(free_seats_.end(), step.seats_to_release.begin(), step.seats_to_release.end());

  for (size_t i = 0; i < result.rows.size(); ++i) {
    const RowOwner& owner = step.owners[i];
    const auto found = running_.find(owner.id);
    if (found != running_.end() && found->second.preemptions == owner.preemptions) {
      take_row(found->second, owner, result.rows[i], effects);
    }
  }
}

void Scheduler::take_row(Job& job, const RowOwner& owner, RowResult& row, Effects& effects) {
  Output output{.cached_tokens = *job.cached_tokens, .preemptions = job.preemptions};
  job.next_scored += std::ssize(row.prompt_scores);
  std::ranges::move(row.prompt_scores, std::back_inserter(job.prompt_scores));

  if (row.non_finite) {
    output.finish = {
        .reason = Finish::Reason::kFailed,
        .text = "the model's logits are NaN or infinite; check the checkpoint's files"};
  } else if (owner.reaches_end) {
    output.prompt_scores = std::exchange(job.prompt_scores, {});
    output.tokens = std::move(row.tokens);
    output.scores = std::move(row.scores);
    job.tokens.insert(job.tokens.end(), output.tokens.begin(), output.tokens.end());
    job.unread -= std::ssize(output.tokens);
    share_full_pages(job);
    const std::vector<TokenId>& stops = job.request->sampling.stop_tokens;
    if (!output.tokens.empty() && std::ranges::count(stops, output.tokens.back()) > 0) {
      output.finish = {.reason = Finish::Reason::kStopToken, .token = output.tokens.back()};
    } else if (std::ssize(job.tokens) == job.final_length()) {
      output.finish = {.reason = Finish::Reason::kLength};
    }
  } else {
    return;
  }
  const bool finished = output.finish.has_value();
  effects.emplace_back(job.id, std::move(output));
  if (finished) handle(Cancel{job.id}, effects);
}

// Planning

std::optional<StepPlan> Scheduler::plan() {
  if (std::ssize(in_flight_) == kMaxStepsInFlight) return std::nullopt;
  StepPlan step{.id = StepId{steps_planned_}};
  in_flight_.push_back({.id = step.id});
  int64_t budget = options_.prefill_tokens;
  const auto add_prefill = [&](Job& job) {
    const int64_t count = std::min(job.positions_to_plan(), budget);
    if (count > 0) add_row(job, count, step);
    budget -= count;
  };

  // Oldest first. Growing may preempt from the other end, never a job that already has a row.
  bool starved = false;
  int64_t headroom_pages = 0;
  for (auto next = running_.begin(); next != running_.end();) {
    const RequestId id = next->first;
    Job& job = next->second;
    const bool decodes =
        job.positions_to_plan() == 1 && job.planned >= std::ssize(job.request->prompt);
    if (!decodes) {
      add_prefill(job);
    } else if (grow(job)) {
      add_row(job, 1, step);
    } else {
      starved = true;
    }
    next = running_.upper_bound(id);
  }
  for (const auto& [id, job] : running_) headroom_pages += headroom_of(job);

  while (!starved && budget > 0 && !waiting_.empty() &&
         admit(waiting_.begin()->second, headroom_pages)) {
    add_prefill(running_.insert(waiting_.extract(waiting_.begin())).position->second);
  }

  if (step.rows.empty()) {
    in_flight_.pop_back();
    return std::nullopt;
  }
  ++steps_planned_;
  return step;
}

// Finds a page for the job's next position. If it fails, the job may have been preempted.
bool Scheduler::grow(Job& job) {
  if (std::ssize(job.pages) >= pages_for(job.planned + 1)) return true;
  while (pool_.available() == 0) {
    const bool pages_are_coming = std::ranges::any_of(
        in_flight_, [](const StepInFlight& step) { return !step.pages_to_release.empty(); });
    if (pages_are_coming) return false;
    const bool is_newest = job.id == running_.rbegin()->first;
    preempt_newest();
    if (is_newest) return false;
  }
  job.pages.push_back(pool_.take());
  return true;
}

int64_t Scheduler::headroom_of(const Job& job) const {
  const int64_t length = std::min(job.final_length(), job.length() + options_.headroom_tokens);
  return pages_for(length) - std::max(std::ssize(job.pages), pages_for(std::ssize(job.tokens)));
}

// Gives the job a seat and pages for all of its tokens, or nothing.
bool Scheduler::admit(Job& job, int64_t& headroom_pages) {
  if (free_seats_.empty()) return false;
  // A token's logits come from the position before it, so that position must be computed.
  const bool scores_more = job.next_scored < std::ssize(job.request->prompt);
  const int64_t reusable = (scores_more ? job.next_scored : job.length()) - 1;
  std::vector<PageId> pages;
  int64_t needed = pages_for(job.length());
  while (options_.prefix_cache && std::ssize(pages) < reusable / options_.page_size) {
    const std::optional<PageId> hit = pool_.find(content_of(job, pages, std::ssize(pages)));
    if (!hit) break;
    pages.push_back(*hit);
    if (pool_.is_held(*hit)) --needed;
  }
  const int64_t headroom = headroom_pages + headroom_of(job);
  if (needed + (running_.empty() ? 0 : headroom) > pool_.available()) return false;

  headroom_pages = headroom;
  for (const PageId page : pages) pool_.hold(page);
  job.pages_in_tree = std::ssize(pages);
  job.planned = job.pages_in_tree * options_.page_size;
  if (!job.cached_tokens) job.cached_tokens = job.planned;
  while (std::ssize(pages) < pages_for(job.length())) pages.push_back(pool_.take());
  job.pages = std::move(pages);
  job.seat = free_seats_.back();
  free_seats_.pop_back();
  return true;
}

void Scheduler::add_row(Job& job, int64_t count, StepPlan& step) {
  const int64_t end = job.planned + count;
  const int64_t prompt_length = std::ssize(job.request->prompt);
  StepRow row{.request = job.request,
              .seat = job.seat,
              .first_position = job.planned,
              .pages = {job.pages.begin(), job.pages.begin() + pages_for(end)},
              .samples = end == job.length() && end < job.final_length()};
  for (int64_t position = job.planned; position < end; ++position) {
    row.tokens.push_back(position < std::ssize(job.tokens) ? TokenRef::known(job.tokens[position])
                                                           : TokenRef::last_sampled(job.seat));
  }
  row.first_scored = std::min(std::max(job.next_scored, job.planned + 1), prompt_length);
  row.scored = std::max<int64_t>(0, std::min(end + 1, prompt_length) - row.first_scored);

  in_flight_.back().owners.push_back({job.id, job.preemptions, end == job.length()});
  job.planned = end;
  job.unread += row.samples ? 1 : 0;
  job.last_step = step.id;
  step.rows.push_back(std::move(row));
  share_full_pages(job);
}

// Pages

PageContent Scheduler::content_of(const Job& job, std::span<const PageId> pages,
                                  int64_t index) const {
  return {.parent = index == 0 ? kReservedPage : pages[index - 1],
          .tokens = std::span(job.tokens).subspan(index * options_.page_size, options_.page_size),
          .salt = job.request->cache_salt};
}

void Scheduler::share_full_pages(Job& job) {
  if (!options_.prefix_cache) return;
  const int64_t full = std::min(job.planned, std::ssize(job.tokens)) / options_.page_size;
  for (; job.pages_in_tree < full; ++job.pages_in_tree) {
    PageId& page = job.pages[job.pages_in_tree];
    const PageId twin = pool_.remember(content_of(job, job.pages, job.pages_in_tree), page);
    if (twin == page) continue;
    pool_.hold(twin);
    release_after_last_step(job, {std::exchange(page, twin)}, std::nullopt);
  }
}

// Any token still unread is dropped. Draws are keyed by position, so it will be drawn again.
void Scheduler::preempt_newest() {
  auto node = running_.extract(std::prev(running_.end()));
  Job& job = node.mapped();
  vacate(job);
  job.unread = 0;
  ++job.preemptions;
  waiting_.insert(std::move(node));
}

void Scheduler::vacate(Job& job) {
  release_after_last_step(job, std::exchange(job.pages, {}), job.seat);
}

void Scheduler::release_after_last_step(const Job& job, std::vector<PageId> pages,
                                        std::optional<int32_t> seat) {
  const auto step = std::ranges::find(in_flight_, job.last_step, &StepInFlight::id);
  const bool in_use = step != in_flight_.end();
  if (seat) (in_use ? step->seats_to_release : free_seats_).push_back(*seat);
  if (in_use) {
    step->pages_to_release.push_back(std::move(pages));
  } else {
    pool_.release(pages);
  }
}

}  // namespace shoal
