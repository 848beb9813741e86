#include "runtime/scheduler/scheduler.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/window_pages.h"

namespace shoal {
namespace {

// A cached prompt costs a step nothing to compute, but its routed experts fill the step's result.
constexpr int64_t kMostReportedPositions = 1 << 16;

// False if a row that ends at `end` must wait for a step with room. The first always has room.
bool take_room_for_experts(const Request& request, int64_t end, int64_t& reported) {
  if (!request.experts_from || end != std::ssize(request.prompt)) return true;
  const int64_t more = std::max<int64_t>(end - *request.experts_from, 0);
  if (reported > 0 && reported + more > kMostReportedPositions) return false;
  reported += more;
  return true;
}

double held_share(int64_t held, int64_t all) {
  return all > 0 ? static_cast<double>(held) / static_cast<double>(all) : 0;
}

}  // namespace

double SchedulerLoad::full_usage() const { return held_share(held_pages, pages); }
double SchedulerLoad::window_usage() const { return held_share(held_window_pages, window_pages); }
double SchedulerLoad::slot_usage() const { return held_share(held_slots, slots); }

int64_t Scheduler::ScheduledRequest::final_length() const {
  return std::ssize(request->prompt) + request->sampling.max_new_tokens;
}

int64_t Scheduler::ScheduledRequest::allowed_length() const {
  if (!output_limit) return final_length();
  return std::min(final_length(), std::ssize(request->prompt) + *output_limit);
}

int64_t Scheduler::ScheduledRequest::positions_to_plan() const {
  if (is_loading()) return 0;
  const bool draws = request->sampling.max_new_tokens > 0;
  return std::min(length(), allowed_length() - (draws ? 1 : 0)) - planned;
}

Scheduler::Scheduler(const SchedulerOptions& options)
    : options_(options),
      pool_(options.pages),
      windows_(options.window_pages),
      checkpoints_(options.checkpoints),
      host_(options.host),
      index_holders_(options.max_running) {
  SHOAL_CHECK(!options.recurrent ||
              (options.page_size % kStateBlock == 0 && options.drafts.most < kMostOpenTokens));
  SHOAL_CHECK(options.window_pages >= least_window_pages(options.window_tokens, options.page_size),
              "{} window pages are too few", options.window_pages);
  for (int64_t request_index = options.max_running - 1; request_index >= 0; --request_index) {
    free_indices_.push_back(static_cast<int32_t>(request_index));
  }
}

SchedulerLoad Scheduler::load() const {
  SchedulerLoad load = counted_;
  load.waiting = std::ssize(waiting_) + std::ssize(fetching_);
  load.running = std::ssize(running_) + std::ssize(receiving_);
  load.steps_in_flight = std::ssize(in_flight_);
  load.pages = pool_.capacity();
  load.held_pages = pool_.capacity() - pool_.available();
  load.cached_pages = pool_.cached();
  load.evicted_pages = pool_.evictions();
  load.host_pages = host_.pages.capacity();
  load.held_host_pages = load.host_pages - host_.pages.available();
  load.cached_host_pages = host_.pages.cached();
  load.window_pages = windows_.capacity();
  load.held_window_pages = windows_.held();
  load.evictable_window_pages = windows_.evictable();
  if (!options_.recurrent) return load;
  load.slots = options_.max_running;
  load.held_slots = load.slots - std::ssize(free_indices_);
  load.checkpoints = checkpoints_.capacity();
  load.held_checkpoints = checkpoints_.held();
  load.evictable_checkpoints = checkpoints_.evictable();
  return load;
}

int64_t Scheduler::pages_for(int64_t tokens) const { return ceil_div(tokens, options_.page_size); }

int64_t Scheduler::lasting_pages(const ScheduledRequest& job) const {
  return std::max<int64_t>(std::ssize(job.request->prompt) - kRewrittenTokens, 0) /
         options_.page_size;
}

// Events

void Scheduler::apply(Event event, Effects& effects) {
  std::visit([&](auto& alternative) { handle(alternative, effects); }, event);
}

void Scheduler::handle(Submit& submit, Effects& /*effects*/) {
  ScheduledRequest job{.id = submit.id, .request = std::move(submit.request), .role = submit.role};
  job.tokens = job.request->prompt;
  job.proposer = DraftProposer(options_.drafts, acceptance_);
  const auto& logprobs = job.request->logprobs;
  job.next_scored = job.length();
  if (logprobs && logprobs->prompt_start) {
    job.next_scored = std::min(*logprobs->prompt_start + 1, job.length());
  }
  SHOAL_CHECK(job.length() > 0 && pages_for(job.final_length()) <= pool_.capacity(),
              "a request needs {} pages of {}", pages_for(job.final_length()), pool_.capacity());
  const Place place = places_[job.id] = job.place();
  const bool fetches = has_disk_tier() && begin_fetch(job);
  enqueue(std::move(job));
  if (fetches) fetching_.insert(waiting_.extract(place));
}

void Scheduler::handle(const Cancel& cancel, Effects& /*effects*/) {
  const auto known = places_.extract(cancel.id);
  if (!known) return;
  if (auto node = running_.extract(known.mapped())) {
    vacate(node.mapped());
  } else if (auto receiver = receiving_.extract(known.mapped())) {
    vacate(receiver.mapped());
  } else {
    waiting_.insert(fetching_.extract(known.mapped()));
    host_.pages.release(dequeue(waiting_.find(known.mapped())).host_path);
  }
}

void Scheduler::handle(FlushCache /*flush*/, Effects& /*effects*/) {
  SHOAL_CHECK(places_.empty());
  // A request that comes again must not take what was read for it before.
  for (auto& [number, work] : disk_work_) work.owner.id = RequestId{-1};
  pool_.forget_all();
  windows_.detach_all();
  checkpoints_.detach_all();
  drop_unsent_writes();
  stop_cleaning();
  host_.forget_all();
  stores_ = {};
}

void Scheduler::handle(StepResult& result, Effects& effects) {
  SHOAL_CHECK(!in_flight_.empty() && in_flight_.front().id == result.id &&
              in_flight_.front().owners.size() == result.rows.size());
  const StepInFlight step = std::move(in_flight_.front());
  in_flight_.pop_front();
  release_held(step);
  take_disk_reports(result.disk);

  for (size_t i = 0; i < result.rows.size(); ++i) {
    const RowOwner& owner = step.owners[i];
    if (ScheduledRequest* job = still_running(owner); job != nullptr && !owner.is_void)
      take_row(*job, owner, result.rows[i], effects);
    if (!has_windows()) continue;
    if (ScheduledRequest* job = still_running(owner)) slide_window(*job, owner, step.id);
  }
}

void Scheduler::release_held(const StepInFlight& step) {
  for (const std::vector<PageId>& pages : step.pages_to_release) pool_.release(pages);
  windows_.release(step.window_pages_to_release);
  for (const int32_t request_index : step.indices_to_release) release_index(request_index);
}

// Null if it has ended or been preempted since the row was planned.
Scheduler::ScheduledRequest* Scheduler::still_running(const RowOwner& owner) {
  const auto found = running_.find(owner.place);
  const bool runs = found != running_.end() && found->second.preemptions == owner.preemptions;
  return runs ? &found->second : nullptr;
}

void Scheduler::take_row(ScheduledRequest& job, const RowOwner& owner, RowResult& row,
                         Effects& effects) {
  if (row.non_finite && !job.isolated) {
    isolate(job);
    return;
  }
  Output output{.cached_tokens = *job.cached_tokens, .preemptions = job.preemptions};
  output.tier_tokens = job.tier_tokens;
  job.next_scored += std::ssize(row.prompt_scores);
  std::ranges::move(row.prompt_scores, std::back_inserter(job.prompt_scores));
  if (owner.discards_draws && !row.tokens.empty() && !row.non_finite) {
    rewind(job);
    return;
  }

  if (job.role == DisaggregationRole::kSends && !row.non_finite) {
    pin(job, owner.reaches_end ? pages_for(owner.end) : owner.end / options_.page_size);
  }
  if (row.non_finite) {
    output.finish = {
        .reason = Finish::Reason::kFailed,
        .text = "the model's logits are NaN or infinite; check the checkpoint's files"};
  } else if (owner.reaches_end) {
    if (job.on_trial) end_trial(job);
    const bool speculates = options_.drafts.most > 0 && !row.tokens.empty();
    if (speculates) keep_drafts(job, owner, row);
    output.prompt_scores = std::exchange(job.prompt_scores, {});
    output.tokens = std::move(row.tokens);
    output.scores = std::move(row.scores);
    output.experts = std::move(row.experts);
    job.tokens.insert(job.tokens.end(), output.tokens.begin(), output.tokens.end());
    job.unread -= std::ssize(output.tokens);
    counted_.generated_tokens += std::ssize(output.tokens);
    share_full_pages(job);
    if (speculates) job.proposer.advance(job.tokens, std::move(row.next_drafts), acceptance_);
    const std::vector<TokenId>& stops = job.request->sampling.stop_tokens;
    if (!output.tokens.empty() && std::ranges::count(stops, output.tokens.back()) > 0) {
      output.finish = {.reason = Finish::Reason::kStopToken, .token = output.tokens.back()};
    } else if (std::ssize(job.tokens) == job.final_length()) {
      output.finish = {.reason = Finish::Reason::kLength};
    }
  } else {
    return;
  }
  output.drafts = job.draft_counts;
  output.pages_void = job.pages_void;
  const bool finished = output.finish.has_value();
  effects.emplace_back(job.id, std::move(output));
  if (finished) handle(Cancel{job.id}, effects);
}

// Planning

std::optional<StepPlan> Scheduler::plan(const DraftBudget& terms) {
  if (std::ssize(in_flight_) == options_.steps_in_flight() || awaits_results(terms))
    return std::nullopt;
  make_room_for_urgent_jobs();
  if (has_windows() || options_.checkpoints > 0) protect_coming_hits();
  if (has_host_tier()) {
    for (auto& [place, job] : running_) store_pages(job, pages_to_store(job));
  }
  if (writes_back()) write_back();
  StepPlan step{.id = StepId{steps_planned_}};
  in_flight_.push_back({.id = step.id});

  // Decodes, in order. Growing may preempt from the other end, never a job already passed.
  bool admitting = true;
  std::vector<ScheduledRequest*> prefilling;
  const int64_t most_decodes = decode_budget();
  for (auto next = running_.begin(); next != running_.end();) {
    const Place place = next->first;
    ScheduledRequest& job = next->second;
    if (job.positions_to_plan() != 1 || !job.is_past_prompt()) {
      if (job.unread == 0 || !has_stages()) prefilling.push_back(&job);
    } else if (std::ssize(step.rows) < most_decodes && (job.unread == 0 || !has_stages())) {
      if (grow(job)) {
        add_row(job, 1, step);
      } else {
        admitting = false;
      }
    }
    next = running_.upper_bound(place);
  }

  step.tiers.stores = std::exchange(stores_, {});
  in_flight_.back().stores = step.tiers.stores.full;
  for (ScheduledRequest* job : prefilling) load_pages(*job, step);

  // Prompts share the budget. Those that have begun go before new ones of their priority.
  int64_t budget = prefill_budget();
  int64_t reported = 0;
  int64_t headroom_pages = headroom_of_running();
  for (auto begun = prefilling.begin(); budget > 0;) {
    const bool has_begun = begun != prefilling.end();
    const bool takes_new =
        admitting && !waiting_.empty() &&
        (!has_begun || waiting_.begin()->first.priority > (*begun)->request->priority);
    if (!takes_new && !has_begun) break;
    ScheduledRequest* job = takes_new ? admit_next(headroom_pages, step) : *begun++;
    if (job == nullptr) {
      admitting = false;
    } else if (job->receives()) {
      await_pages(*job);
    } else if (const int64_t count =
                   std::min({job->positions_to_plan(), budget, window_reach(*job) - job->planned});
               count > 0 && !reads_loads(*job, step) &&
               take_room_for_experts(*job->request, job->planned + count, reported)) {
      add_row(*job, count, step);
      budget -= count;
    }
  }

  if (has_disk_tier()) send_disk_orders(step);
  if (step.is_idle()) {
    in_flight_.pop_back();
    return std::nullopt;
  }
  if (options_.drafts.most > 0) add_drafts(step, terms);
  step.tiers.stores_first = overwrites_stores(step);
  // Only steps touch a checkpoint, and they run in order, so the next may already overwrite these.
  checkpoints_.release(std::exchange(checkpoints_in_step_, {}));
  ++steps_planned_;
  return step;
}

void Scheduler::protect_coming_hits() {
  std::vector<PageId> window_pages;
  std::vector<PageId> checkpoints;
  for (auto& [place, job] : waiting_ | std::views::take(kWatchedRequests)) {
    if (job.receives() || match_prefix(job) == 0) continue;
    if (has_windows()) std::ranges::copy(window_of_hit(job), std::back_inserter(window_pages));
    if (options_.recurrent) checkpoints.push_back(checkpoint_of_hit(job));
  }
  windows_.want(window_pages);
  checkpoints_.want(checkpoints);
}

// Preempts for the jobs that one step could start, unless even that would not let them in. It
// counts shared pages as if they would come free, so it may need another round and never takes too
// many.
void Scheduler::make_room_for_urgent_jobs() {
  const auto displaces = [&](const Place& waiting, const Place& running) {
    return waiting.priority > running.priority &&
           static_cast<uint64_t>(waiting.priority) - static_cast<uint64_t>(running.priority) >
               *options_.preemption_margin;
  };
  if (!options_.preemption_margin) return;
  int64_t request_indices = std::ssize(free_indices_);
  int64_t pages = pool_.available() - headroom_of_running();
  int64_t window_pages = windows_.unclaimed();
  for (const StepInFlight& step : in_flight_) {
    request_indices += std::ssize(step.indices_to_release);
    for (const std::vector<PageId>& coming : step.pages_to_release) pages += std::ssize(coming);
  }

  int64_t budget = options_.prefill_tokens;
  for (auto& [place, job] : waiting_) {
    if (budget <= 0 || running_.empty() || !displaces(place, running_.rbegin()->first)) return;
    request_indices -= 1;
    pages -= pages_to_admit(job) + headroom_of(job);
    window_pages -= window_claim(job);
    budget -= job.length() - job.pages_matched * options_.page_size;
    int64_t victims = 0;
    for (auto last = running_.rbegin(); std::min({request_indices, pages, window_pages}) < 0;
         ++last, ++victims) {
      if (last == running_.rend() || !displaces(place, last->first)) return;
      request_indices += 1;
      pages += std::ssize(last->second.pages) + headroom_of(last->second);
      window_pages += last->second.window.claim;
    }
    while (victims-- > 0) preempt_last();
  }
}

// Finds a page for the job's next position. If it fails, the job may have been preempted.
bool Scheduler::grow(ScheduledRequest& job) {
  if (has_windows() && window_reach(job) == job.planned) return false;
  if (std::ssize(job.pages) >= pages_for(job.planned + 1)) return true;
  while (pool_.available() == 0) {
    const bool pages_are_coming = std::ranges::any_of(
        in_flight_, [](const StepInFlight& step) { return !step.pages_to_release.empty(); });
    if (pages_are_coming) return false;
    const bool is_last = job.id == running_.rbegin()->first.id;
    preempt_last();
    if (is_last) return false;
  }
  job.pages.push_back(take_page());
  return true;
}

// One that sits steps out grows slowly, and must not keep others waiting for room meanwhile.
int64_t Scheduler::headroom_of(const ScheduledRequest& job) const {
  const int64_t length = std::min(job.allowed_length(), job.length() + options_.headroom_tokens);
  const int64_t held = std::max(std::ssize(job.pages), pages_for(std::ssize(job.tokens)));
  return std::max<int64_t>(pages_for(length) - held, 0);  // Drafts may have taken more.
}

int64_t Scheduler::headroom_of_running() const {
  int64_t pages = 0;
  for (const Requests* jobs : {&running_, &receiving_}) {
    for (const auto& [place, job] : *jobs) pages += headroom_of(job);
  }
  return pages;
}

Scheduler::Requests::iterator Scheduler::choose_next() {
  auto best = waiting_.begin();
  int64_t longest = -1;
  auto next = best;
  for (int64_t seen = 0; seen < options_.lookahead && next != waiting_.end(); ++seen, ++next) {
    if (next->first.priority != best->first.priority) break;
    if (const int64_t matched = match_prefix(next->second); matched > longest) {
      longest = matched;
      best = next;
    }
    if (next->second.overtaken >= options_.lookahead) break;
  }
  return best;
}

// Gives the next job a request index and pages for all of its tokens. Null if it has to wait.
Scheduler::ScheduledRequest* Scheduler::admit_next(int64_t& headroom_pages, StepPlan& step) {
  if (free_indices_.empty()) return nullptr;
  const auto chosen = choose_next();
  const int64_t headroom = headroom_pages + headroom_of(chosen->second);
  const bool alone = running_.empty() && receiving_.empty();
  while (pages_to_admit(chosen->second) + (alone ? 0 : headroom) > pool_.available()) {
    if (!alone || !void_pins_that_block()) return nullptr;
  }
  // It waits for what it would evict to be written back, if another plan is sure to follow.
  if (dirty_pages_ > 0 && !step.is_idle() &&
      pages_to_admit(chosen->second) > pool_.available() - dirty_pages_) {
    return nullptr;
  }
  if (checkpoints_.is_written_in(checkpoint_of_hit(chosen->second), step.id)) return nullptr;
  if (has_windows() && !open_window(chosen->second, step.id)) return nullptr;
  headroom_pages = headroom;
  for (auto ahead = waiting_.begin(); ahead != chosen; ++ahead) ++ahead->second.overtaken;

  ScheduledRequest job = dequeue(chosen);
  if (options_.recurrent && !job.receives()) open_state(job);
  job.pages_to_branch = std::ssize(job.match.pages);
  job.pages = std::exchange(job.match, {}).pages;
  job.pages.resize(job.pages_matched);
  for (const PageId page : job.pages) pool_.hold(page);
  job.pages_in_tree = job.pages_matched;
  job.pages_listed = 0;
  job.planned = job.pages_in_tree * options_.page_size;
  while (std::ssize(job.pages) < pages_for(job.length())) job.pages.push_back(take_page());
  job.first_step = step.id;
  job.request_index = free_indices_.back();
  free_indices_.pop_back();
  index_holders_[job.request_index] = 1;
  const TierTokens loaded = has_host_tier() ? extend_hit_from_host(job, step) : TierTokens{};
  if (job.receives()) prepare_to_receive(job, step);
  if (!job.cached_tokens) {
    job.cached_tokens = job.pages_matched * options_.page_size;
    job.tier_tokens = loaded;
    counted_.cached_tokens += *job.cached_tokens;
    counted_.unsaved_tokens += job.pages_to_branch * options_.page_size - *job.cached_tokens;
    counted_.prompt_tokens += job.length();
    // A receiver's pin says so instead, since there may be no step.
    if (!job.receives()) step.started.push_back(job.id);
  }
  const Place place = job.place();
  return &running_.emplace(place, std::move(job)).first->second;
}

int64_t Scheduler::reusable_pages(const ScheduledRequest& job) const {
  // A token's logits come from the position before it, so that position must be computed.
  const bool scores_more = !job.receives() && job.next_scored < std::ssize(job.request->prompt);
  int64_t reusable = (scores_more ? job.next_scored : job.length()) - 1;
  // The receiver takes the slot to be settled where the prompt's length alone puts it.
  if (options_.recurrent && job.role == DisaggregationRole::kSends)
    reusable = std::min(reusable, settled_position(job.length() - 1));
  return reusable / options_.page_size;
}

// Brings a waiting job's match up to date, at the cost of what has changed. Returns pages_matched.
int64_t Scheduler::match_prefix(ScheduledRequest& job) {
  const int64_t reusable = reusable_pages(job);
  pool_.recheck(job.match);
  std::vector<PageId>& pages = job.match.pages;
  last_match_ = job.match.as_of;
  const bool was_refilled = std::exchange(job.refills_seen, refills_) != refills_;
  const int64_t searched = was_refilled ? 0 : std::min(job.pages_searched, std::ssize(pages));
  if (shares_pages(job)) follow_tree(pool_, job, pages, reusable);
  int64_t hit = job.pages_searched = std::ssize(pages);
  while (hit > 0 && !job.receives() &&
         !can_resume_after(std::span(pages).first(hit), windows_, checkpoints_)) {
    hit = hit <= searched ? std::min(hit - 1, job.pages_matched) : hit - 1;
  }
  return job.pages_matched = hit;
}

// Adds the pages of this tier's tree that continue the job's `path`, until that has `most`.
void Scheduler::follow_tree(const PagePool& tree, const ScheduledRequest& job,
                            std::vector<PageId>& path, int64_t most) const {
  while (std::ssize(path) < most) {
    const std::optional<PageId> page = tree.find(content_of(job, path, std::ssize(path)));
    if (!page) return;
    path.push_back(*page);
  }
}

// Whether a tier has all the state that a row needs at the end of these pages of its tree.
bool Scheduler::can_resume_after(std::span<const PageId> pages, const SidePool& windows,
                                 const SidePool& checkpoints) const {
  return (!options_.recurrent || checkpoints.beside(pages.back()) != kReservedPage) &&
         (!has_windows() || has_window_after(pages, windows));
}

PageId Scheduler::attach(SidePool& side, PageId full, PageId page) {
  if (side.beside(full) == kReservedPage && pool_.was_cached_by(full, last_match_)) ++refills_;
  return side.attach(full, page);
}

// What it would take from the available pages. Those that another job holds cost nothing, and they
// come first.
int64_t Scheduler::pages_to_admit(ScheduledRequest& job) {
  const int64_t matched = match_prefix(job);
  const auto hit = std::span(job.match.pages).first(matched);
  const auto is_held = [&](PageId page) { return pool_.is_held(page); };
  return pages_for(job.length()) - (std::ranges::partition_point(hit, is_held) - hit.begin());
}

void Scheduler::add_row(ScheduledRequest& job, int64_t count, StepPlan& step) {
  const int64_t end = job.planned + count;
  const int64_t prompt_length = std::ssize(job.request->prompt);
  const int64_t kept = std::min(job.pages_listed, has_windows() ? window_start(job.planned)
                                                                : job.planned / options_.page_size);
  job.pages_listed = pages_for(end);
  StepRow row{.request = job.request,
              .request_index = job.request_index,
              .first_position = job.planned,
              .pages = {job.pages.begin() + kept, job.pages.begin() + job.pages_listed},
              .samples = end == job.length() && end < job.final_length(),
              .owner = job.id,
              .kept_pages = kept};
  for (int64_t position = job.planned; position < end; ++position) {
    row.tokens.push_back(position < std::ssize(job.tokens)
                             ? TokenRef::known(job.tokens[position])
                             : TokenRef::last_sampled(job.request_index));
  }
  if (has_windows()) add_window_pages(job, row, step.id);
  if (options_.recurrent) add_state(job, row, step.id);
  row.first_scored = std::min(std::max(job.next_scored, job.planned + 1), prompt_length);
  row.scored = std::max<int64_t>(0, std::min(end + 1, prompt_length) - row.first_scored);

  StepInFlight& flight = in_flight_.back();
  flight.owners.push_back({job.place(), job.preemptions, end == job.length(), job.planned, end});
  flight.written_pages.insert(flight.written_pages.end(),
                              row.pages.begin() + (job.planned / options_.page_size - kept),
                              row.pages.end());
  job.planned = end;
  job.unread += row.samples ? 1 : 0;
  job.last_step = step.id;
  step.rows.push_back(std::move(row));
  share_full_pages(job);
}

// Pages

PageId Scheduler::take_page() {
  const PageId page = pool_.take();
  windows_.detach(page);
  checkpoints_.detach(page);
  return page;
}

void Scheduler::forget_page(PageId page) {
  pool_.forget(page);
  windows_.detach(page);
  checkpoints_.detach(page);
}

PageContent Scheduler::content_of(const ScheduledRequest& job, std::span<const PageId> pages,
                                  int64_t index) const {
  return {
      .parent = index == 0 ? kReservedPage : pages[index - 1],
      .tokens = std::span(job.tokens)
                    .subspan(index * options_.page_size, options_.page_size + tokens_past_page()),
      .salt = job.request->cache_salt};
}

bool Scheduler::have_common_page(std::span<const PageId> many, std::vector<PageId> few) {
  std::ranges::sort(few);
  return !few.empty() && std::ranges::any_of(many, [&](PageId page) {
    return std::ranges::binary_search(few, page);
  });
}

int64_t Scheduler::shareable_pages(const ScheduledRequest& job) const {
  if (!shares_pages(job)) return 0;
  return options_.caches_only_received ? std::max(job.pages_received, job.pages_to_load)
                                       : INT64_MAX;
}

void Scheduler::share_full_pages(ScheduledRequest& job) {
  if (!shares_pages(job)) return;
  const int64_t named = std::ssize(job.tokens) - tokens_past_page();
  const int64_t full =
      std::min(std::min(job.planned, named) / options_.page_size, shareable_pages(job));
  for (; job.pages_in_tree < full; ++job.pages_in_tree) {
    PageId& page = job.pages[job.pages_in_tree];
    const PageId twin = pool_.remember(content_of(job, job.pages, job.pages_in_tree), page);
    if (has_windows() && !job.receives() && job.pages_in_tree >= job.window.first)
      attach(windows_, twin, job.window.at(job.pages_in_tree));
    if (twin == page) continue;
    pool_.hold(twin);
    job.pages_listed = std::min(job.pages_listed, job.pages_in_tree);
    release_after_last_step(job, {std::exchange(page, twin)}, std::nullopt);
  }
  if (options_.recurrent) cache_checkpoints(job);
}

void Scheduler::preempt_last() {
  ++counted_.preemptions;
  requeue(running_.rbegin()->first);
}

// Any token still unread is dropped. Draws are keyed by position, so it will be drawn again.
void Scheduler::requeue(Place place) {
  auto node = running_.extract(place);
  ScheduledRequest& job = node.mapped();
  vacate(job);
  if (!shares_pages(job)) void_pinned(job);
  job.unread = 0;
  ++job.preemptions;
  enqueue(std::move(job));
}

void Scheduler::enqueue(ScheduledRequest job) {
  counted_.waiting_tokens += job.length();
  const Place place = job.place();
  waiting_.emplace(place, std::move(job));
}

Scheduler::ScheduledRequest Scheduler::dequeue(Requests::iterator waiting) {
  counted_.waiting_tokens -= waiting->second.length();
  return std::move(waiting_.extract(waiting).mapped());
}

void Scheduler::vacate(ScheduledRequest& job) {
  if (has_windows()) close_window(job);
  if (options_.recurrent) close_state(job);
  if (has_host_tier()) leave_host(job);
  job.pages_received = 0;
  release_after_last_step(job, std::exchange(job.pages, {}), job.request_index);
}

void Scheduler::release_after_last_step(const ScheduledRequest& job, std::vector<PageId> pages,
                                        std::optional<int32_t> request_index) {
  const auto step = std::ranges::find(in_flight_, job.last_step, &StepInFlight::id);
  if (step != in_flight_.end()) {
    step->pages_to_release.push_back(std::move(pages));
    if (request_index) step->indices_to_release.push_back(*request_index);
  } else {
    pool_.release(pages);
    if (request_index) release_index(*request_index);
  }
}

void Scheduler::release_index(int32_t request_index) {
  if (--index_holders_[request_index] == 0) free_indices_.push_back(request_index);
}

}  // namespace shoal
