#include "runtime/scheduler/simulation.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"

namespace shoal {
namespace {

// The model's state after a prefix: the sum of the hashes in all of its slots.
struct Prefix {
  explicit Prefix(const Request& request) : last(std::hash<std::string>{}(request.cache_salt)) {}

  uint64_t hash_of_next(TokenId token) const { return mix_bits(last + token); }
  void add(uint64_t slot) { sum += last = slot; }
  TokenId draw(uint64_t seed) const {
    return static_cast<TokenId>(mix_bits(sum + seed) % HashModel::kVocab);
  }
  PositionScores score(TokenId token) const {
    return {.chosen = {token, -static_cast<float>(mix_bits(sum) % 100'000)}};
  }

  uint64_t last;
  uint64_t sum = 0;
};

size_t entry_of(PageId page, int64_t entries, int64_t position) {
  return static_cast<int64_t>(page) * entries + position % entries;
}

}  // namespace

StepResult HashModel::run(const StepPlan& step, std::optional<RequestId> unmasked) {
  StepResult result{.id = step.id};
  take_disk_orders(step.tiers);
  result.disk = work_on_disk(step.id);
  // Copies run beside the rows, so they may come before or after them.
  const auto make_copies = [&] {
    copy(step.tiers.stores, false);
    copy(step.tiers.loads, true);
  };
  const bool copies_first = step.tiers.stores_first || static_cast<int64_t>(step.id) % 3 == 2;
  if (copies_first) make_copies();
  const bool recurrent = !recurrences_.empty();
  std::vector<std::pair<WindowRead, StateRead>> reads;
  reads.reserve(step.rows.size());
  for (const StepRow& row : step.rows)
    reads.emplace_back(read_window(row), recurrent ? read_state(row) : StateRead{});
  for (const StepRow& row : step.rows) {
    const auto& [window, state] = reads[result.rows.size()];
    const Digest error = recurrent ? error_of(state.carried, row) : Digest{};
    RowResult& out = result.rows.emplace_back(run(row, window, error, row.owner == unmasked));
    if (recurrent) write_state(row, state);
    if (mtp_) run_mtp(row, out);
  }
  if (!copies_first) make_copies();
  return result;
}

void HashModel::spoil(const StepPlan& step) {
  const Slot garbage{.hash = 0xbad};
  spoil(step.tiers);
  for (const StepRow& row : step.rows) {
    last_sampled_[row.request_index] = kBadToken;
    for (int64_t position = row.first_position; position < row.first_position + row.token_rows();
         ++position) {
      slot_at(row, position) = garbage;
      if (window_tokens_ > 0)
        state_at(row, position) = (window_slot_at(row, position) = garbage).hash;
    }
    if (!recurrences_.empty()) recurrences_.at(static_cast<size_t>(row.state.slot)) = {};
    for (const StepRow::Save& save : row.saves)
      checkpoints_.at(static_cast<size_t>(save.checkpoint)) = {};
  }
}

void HashModel::copy_page(HashModel& source, PageId from, PageId into) {
  for (int64_t i = 0; i < page_size_; ++i)
    slots_.at(entry_of(into, page_size_, i)) = source.slots_.at(entry_of(from, page_size_, i));
}

void HashModel::copy_window_page(HashModel& source, PageId from, PageId into) {
  for (int64_t i = 0; i < page_size_; ++i)
    window_slots_.at(entry_of(into, page_size_, i)) =
        source.window_slots_.at(entry_of(from, page_size_, i));
  for (int64_t i = 0; i < kKeptStates; ++i)
    states_.at(entry_of(into, kKeptStates, i)) = source.states_.at(entry_of(from, kKeptStates, i));
}

void HashModel::copy_recurrence(const HashModel& source, PageId from, PageId into) {
  recurrences_.at(static_cast<size_t>(into)) = source.recurrences_.at(static_cast<size_t>(from));
}

HashModel::Slot& HashModel::slot_at(const StepRow& row, int64_t position) {
  return slots_.at(entry_of(row.pages.at(position / page_size_), page_size_, position));
}

HashModel::Slot& HashModel::window_slot_at(const StepRow& row, int64_t position) {
  return window_slots_.at(
      entry_of(row.window_pages.at(position / page_size_), page_size_, position));
}

uint64_t& HashModel::state_at(const StepRow& row, int64_t position) {
  return states_.at(entry_of(row.window_pages.at(position / page_size_), kKeptStates, position));
}

HashModel::StateRead HashModel::read_state(const StepRow& row) const {
  const StateSpan& span = row.state;
  if (span.checkpoint != kReservedPage) {
    EXPECT_EQ(span.from, row.first_position);
    const Carried& saved = checkpoints_.at(static_cast<size_t>(span.checkpoint));
    return {saved, saved.state};
  }
  EXPECT_LE(span.from, row.first_position);
  const Recurrence& own = recurrences_.at(static_cast<size_t>(span.slot));
  StateRead read{.settled = span.from > 0 ? own.settled : Digest{}};
  read.carried.state = read.settled;
  for (int64_t position = span.from; position < row.first_position; ++position) {
    read.carried.state.add(own.log[position % kLoggedPositions]);
    if (position + 1 == span.to) read.settled = read.carried.state;
  }
  for (int64_t back = std::min(kConvTaps - 1, row.first_position); back > 0; --back)
    *(read.carried.inputs.end() - back) = own.inputs[(row.first_position - back) % kRecentInputs];
  return read;
}

// Its hash is 0 if the row has the state that its pages imply.
HashModel::Digest HashModel::error_of(const Carried& carried, const StepRow& row) {
  Digest read = carried.state;
  Digest implied;
  for (int64_t position = 0; position < row.first_position; ++position)
    implied.add(slot_at(row, position));
  for (int64_t back = std::min(kConvTaps - 1, row.first_position); back > 0; --back) {
    read.add(*(carried.inputs.end() - back));
    implied.add(slot_at(row, row.first_position - back));
  }
  return {read.hash - implied.hash, read.is_nan};
}

// Once the row's pages are written.
void HashModel::write_state(const StepRow& row, StateRead read) {
  const StateSpan& span = row.state;
  Recurrence& own = recurrences_.at(static_cast<size_t>(span.slot));
  auto& [state, inputs] = read.carried;
  for (int64_t back = std::min(kConvTaps - 1, row.first_position); back > 0; --back)
    own.inputs[(row.first_position - back) % kRecentInputs] = *(inputs.end() - back);
  for (int64_t position = row.first_position; position < row.first_position + row.token_rows();
       ++position) {
    const Slot& slot = slot_at(row, position);
    state.add(slot);
    std::ranges::rotate(inputs, inputs.begin() + 1);
    own.inputs[position % kRecentInputs] = inputs.back() = slot;
    if (position >= span.to) own.log[position % kLoggedPositions] = slot;
    if (position + 1 == span.to) read.settled = state;
    for (const StepRow::Save& save : row.saves) {
      if ((save.page + 1) * page_size_ == position + 1)
        checkpoints_.at(static_cast<size_t>(save.checkpoint)) = read.carried;
    }
  }
  if (span.to > 0) own.settled = read.settled;
}

HashModel::WindowRead HashModel::read_window(const StepRow& row) {
  WindowRead read;
  for (int64_t back = std::min(window_tokens_, row.first_position); back > 0; --back)
    read.slots.push_back(window_slot_at(row, row.first_position - back));
  if (!read.slots.empty()) read.state = state_at(row, row.first_position - 1);
  return read;
}

RowResult HashModel::run(const StepRow& row, const WindowRead& window, Digest error,
                         bool is_unmasked) {
  RowResult out;
  std::vector<TokenId> fed;
  std::vector<TokenId> by_index(row.request_index + 1, -1);
  by_index.back() = last_sampled_[row.request_index];
  fed.reserve(row.token_rows());
  for (const TokenRef token : row.tokens) fed.push_back(token.resolve(by_index.data()));
  fed.insert(fed.end(), row.drafts.begin(), row.drafts.end());

  Prefix prefix(*row.request);
  prefix.sum = error.hash;
  bool keeps = row.samples;
  bool is_nan = error.is_nan || std::ranges::count(fed, kBadToken) > 0;
  for (int64_t position = 0; position < row.first_position + row.token_rows(); ++position) {
    Slot& slot = slot_at(row, position);
    const int64_t back = row.first_position - position;
    if (back == 0) prefix.last = window.state.value_or(prefix.last);
    if (back <= 0) {
      const TokenId token = fed[-back];
      slot = {is_nan ? 0 : prefix.hash_of_next(token), token, -1, is_nan};
      if (window_tokens_ > 0) state_at(row, position) = (window_slot_at(row, position) = slot).hash;
    } else if (back <= std::ssize(window.slots)) {
      const Slot& recent = *(window.slots.end() - back);
      prefix.sum += recent.hash - slot.hash;
      is_nan |= recent.is_nan;
    }
    is_nan |= slot.is_nan;
    prefix.add(slot.hash);
    const int64_t next = position + 1;
    if (position >= row.first_position && next >= row.first_scored &&
        next < row.first_scored + row.scored) {
      out.prompt_scores.push_back(prefix.score(row.request->prompt.at(next)));
    }
    keeps = keeps && (next <= row.length() || slot.token == out.tokens.back());
    if (keeps && next >= row.length())
      out.tokens.push_back(prefix.draw(row.request->sampling.seed + (is_unmasked ? 7 : 0)));
  }
  out.non_finite = is_nan && (row.samples || row.scored > 0);
  if (row.samples) last_sampled_[row.request_index] = out.tokens.front();
  return out;
}

void HashModel::run_mtp(const StepRow& row, RowResult& out) {
  const int64_t kept_length = row.length() + std::max<int64_t>(std::ssize(out.tokens) - 1, 0);
  Prefix prefix(*row.request);
  TokenId next = 0;
  for (int64_t position = 0; position < kept_length; ++position) {
    Slot& slot = slot_at(row, position);
    prefix.add(slot.hash);
    next = position + 1 < kept_length ? slot_at(row, position + 1).token
           : row.samples              ? out.tokens.back()
                                      : row.following;
    if (position >= row.first_position) slot.next_token = next;
    EXPECT_EQ(slot.next_token, next) << "at position " << position;
    if (window_tokens_ == 0 || position < row.first_position - window_tokens_) continue;
    Slot& recent = window_slot_at(row, position);
    if (position >= row.first_position) recent.next_token = next;
    EXPECT_EQ(recent.next_token, next) << "in the window, at position " << position;
  }
  EXPECT_TRUE(row.block == 0 || row.block >= row.next_drafts);
  for (int64_t ahead = 0; ahead < std::max(row.next_drafts - 1, row.block); ++ahead) {
    slot_at(row, kept_length + ahead).next_token = -1;
    if (window_tokens_ > 0) window_slot_at(row, kept_length + ahead).next_token = -1;
  }
  for (int64_t pass = 0; pass < row.next_drafts; ++pass) {
    prefix.add(prefix.hash_of_next(next));
    next = prefix.draw(row.request->sampling.seed);
    out.next_drafts.push_back(mix_bits(prefix.last) % 4 == 0 ? (next + 1) % kVocab : next);
    if (drafts_bad_tokens_ && mix_bits(prefix.last) % 16 == 0) out.next_drafts.back() = kBadToken;
  }
}

Output HashModel::expected(const Request& request) {
  Output output{.finish = Finish{.reason = Finish::Reason::kLength}};
  if (request.sampling.max_new_tokens > 0 && std::ranges::count(request.prompt, kBadToken) > 0) {
    output.finish->reason = Finish::Reason::kFailed;
    return output;
  }
  Prefix prefix(request);
  for (int64_t i = 0; i < std::ssize(request.prompt); ++i) {
    if (request.logprobs && i > *request.logprobs->prompt_start) {
      output.prompt_scores.push_back(prefix.score(request.prompt[i]));
    }
    prefix.add(prefix.hash_of_next(request.prompt[i]));
  }
  while (std::ssize(output.tokens) < request.sampling.max_new_tokens) {
    const TokenId token = output.tokens.emplace_back(prefix.draw(request.sampling.seed));
    if (std::ranges::count(request.sampling.stop_tokens, token) > 0) {
      output.finish->reason = Finish::Reason::kStopToken;
      break;
    }
    prefix.add(prefix.hash_of_next(token));
  }
  return output;
}

Request counting(int64_t length, int64_t max_new_tokens, TokenId first) {
  Request request{.prompt = std::vector<TokenId>(length), .sampling = {max_new_tokens}};
  std::iota(request.prompt.begin(), request.prompt.end(), first);
  return request;
}

Request branching(int64_t common, int64_t length, TokenId tail) {
  Request request = counting(length, 1);
  std::fill(request.prompt.begin() + common, request.prompt.end(), tail);
  return request;
}

Request with_priority(int64_t priority, Request request) {
  request.priority = priority;
  return request;
}

Simulation::Simulation(const SchedulerOptions& options)
    : options_(options), scheduler_(options), model_(options) {}

RequestId Simulation::submit(Request request, DisaggregationRole role) {
  const RequestId id{next_id_++};
  apply(Submit{id, std::make_shared<const Request>(std::move(request)), role});
  return id;
}

void Simulation::cancel(RequestId id) {
  apply(Cancel{id});
  cancelled_.insert(id);
}

void Simulation::flush_cache() { apply(FlushCache{}); }

const StepPlan* Simulation::launch_step(const DraftBudget& terms) {
  std::optional<StepPlan> step = scheduler_.plan(terms);
  if (!step) return nullptr;
  for (StepRow& row : step->rows) {
    listed_pages_ += std::ssize(row.pages);
    const std::span<const PageId> pages = page_tables_.update(row);
    row.pages.assign(pages.begin(), pages.end());
    if (options_.window_tokens > 0)
      row.window_pages.insert(row.window_pages.begin(), row.kept_pages, kReservedPage);
    EXPECT_LE(std::exchange(row.kept_pages, 0), row.first_position / options_.page_size);
  }
  check(*step);
  for (const StepRow& row : step->rows) computed_positions_ += std::ssize(row.tokens);
  start_order_.insert(start_order_.end(), step->started.begin(), step->started.end());
  if (is_first_stage_) early_results_.push_back(model_.run(*step));
  return &in_flight_.emplace_back(std::move(*step));
}

void Simulation::limit_output(RequestId id, std::optional<int64_t> tokens) {
  limits_[id] = tokens;
  apply(LimitOutput{id, tokens});
}

void Simulation::finish_step(std::optional<RequestId> late) {
  if (!is_first_stage_) early_results_.push_back(model_.run(in_flight_.front(), late));
  StepResult result = std::move(early_results_.front());
  early_results_.pop_front();
  in_flight_.pop_front();
  if (late) apply(DiscardDraws{*late});
  apply(std::move(result));
}

void Simulation::lose_steps() {
  if (!in_flight_.empty()) page_tables_ = {};  // A rank may or may not have seen their rows.
  for (StepPlan& step : std::exchange(in_flight_, {})) {
    if (is_first_stage_) step.tiers.disk.clear();  // It has them already.
    model_.spoil(step);
  }
  early_results_.clear();
  model_.lose_reports();
  apply(LoseSteps{});
}

void Simulation::run_until_idle() {
  for (int steps = 0; steps < 100'000; ++steps) {
    while (launch_step() != nullptr) {
    }
    if (in_flight_.empty()) return;
    finish_step();
  }
  FAIL() << "the scheduler never ran out of steps";
}

Output Simulation::run_alone(const Request& request) {
  const RequestId id = submit(request);
  run_until_idle();
  EXPECT_EQ(output(id).tokens, HashModel::expected(request).tokens);
  return output(id);
}

void Simulation::apply(Event event) {
  Effects effects;
  scheduler_.apply(std::move(event), effects);
  for (const auto& [id, more] : effects) {
    Output& total = outputs_[id];
    EXPECT_FALSE(total.finish || cancelled_.contains(id)) << "output after the end";
    total.tokens.insert(total.tokens.end(), more.tokens.begin(), more.tokens.end());
    total.prompt_scores.insert(total.prompt_scores.end(), more.prompt_scores.begin(),
                               more.prompt_scores.end());
    total.cached_tokens = more.cached_tokens;
    total.tier_tokens = more.tier_tokens;
    total.preemptions = more.preemptions;
    total.drafts = more.drafts;
    total.finish = more.finish;
    total.pages_void = more.pages_void;
  }
}

void Simulation::check(const StepPlan& step) const {
  EXPECT_LT(std::ssize(in_flight_), options_.steps_in_flight());
  std::set<int32_t> request_indices;
  int64_t prefill_tokens = 0;
  for (const StepRow& row : step.rows) {
    EXPECT_TRUE(row.request_index < options_.max_running &&
                request_indices.insert(row.request_index).second);
    if (row.tokens.size() > 1 || row.length() <= std::ssize(row.request->prompt)) {
      prefill_tokens += std::ssize(row.tokens);
    }
    const std::vector<TokenId> unread(options_.max_running, -1);
    EXPECT_TRUE(options_.stages == 1 || row.tokens.back().resolve(unread.data()) >= 0);
    const int64_t least = std::ssize(row.request->prompt) + row.request->sampling.min_new_tokens;
    EXPECT_TRUE(row.length() >= least || row.length() + row.draws() <= least);
    EXPECT_LE(std::max(std::ssize(row.drafts), row.next_drafts), options_.drafts.most);
    EXPECT_LE(row.reach(), std::ssize(row.request->prompt) + row.request->sampling.max_new_tokens);
    const auto limit = limits_.find(row.owner);
    if (row.samples && limit != limits_.end() && limit->second) {
      EXPECT_LE(row.length() + row.draws(), std::ssize(row.request->prompt) + *limit->second);
    }
    for (const PageId page : row.pages) {
      EXPECT_TRUE(page > kReservedPage && static_cast<int64_t>(page) <= options_.pages);
    }
    EXPECT_EQ(row.window_pages.size(), options_.window_tokens > 0 ? row.pages.size() : 0);
    if (!row.window_pages.empty()) check_window(step, row);
    if (options_.recurrent) check_saves(step, row);
    const auto written = std::span(row.pages).subspan(row.first_position / options_.page_size);
    for (const StepPlan& earlier : in_flight_) {
      for (const StepRow& other : earlier.rows) {
        if (other.request == row.request) continue;
        EXPECT_NE(other.request_index, row.request_index);
        EXPECT_EQ(std::ranges::find_first_of(written, other.pages), written.end());
      }
    }
  }
  EXPECT_LE(std::ssize(step.tiers.loads.full), options_.host.step_pages);
  EXPECT_LE(std::ssize(step.tiers.stores.full), options_.host.step_pages + options_.max_running);
  EXPECT_LE(prefill_tokens, options_.prefill_tokens);
  EXPECT_LE(step.size().drafting_rows, options_.drafts.mtp_rows);
}

void Simulation::check_window(const StepPlan& step, const StepRow& row) const {
  const auto from = [&](int64_t position) {
    return std::span(row.window_pages).subspan(std::max<int64_t>(position, 0) / options_.page_size);
  };
  for (const PageId page : from(row.first_position - options_.window_tokens)) {
    EXPECT_TRUE(page > kReservedPage && static_cast<int64_t>(page) <= options_.window_pages);
  }
  const auto written = from(row.first_position);
  const auto expect_no_stranger_in = [&](const StepPlan& plan) {
    for (const StepRow& other : plan.rows) {
      if (other.request == row.request) continue;
      EXPECT_EQ(std::ranges::find_first_of(written, other.window_pages), written.end());
    }
  };
  expect_no_stranger_in(step);
  std::ranges::for_each(in_flight_, expect_no_stranger_in);
}

void Simulation::check_saves(const StepPlan& step, const StepRow& row) const {
  EXPECT_EQ(row.state.slot, slot_of_request(row.request_index));
  const int64_t end = row.first_position + row.token_rows();
  EXPECT_LE(end - row.state.to, kLoggedPositions);
  for (const auto& [page, checkpoint] : row.saves) {
    EXPECT_TRUE(page >= row.first_position / options_.page_size && page < end / options_.page_size);
    EXPECT_NE(checkpoint, kReservedPage);
    int64_t users = 0;
    for (const StepRow& other : step.rows) {
      users += std::ranges::count(other.saves, checkpoint, &StepRow::Save::checkpoint) +
               (other.state.checkpoint == checkpoint ? 1 : 0);
    }
    EXPECT_EQ(users, 1);
  }
}

}  // namespace shoal
