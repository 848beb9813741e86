#include "scheduler/simulation.h"

#include <gtest/gtest.h>

#include <algorithm>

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

}  // namespace

StepResult HashModel::run(const StepPlan& step) {
  StepResult result{.id = step.id};
  for (const StepRow& row : step.rows) {
    RowResult& out = result.rows.emplace_back();
    std::vector<TokenId> by_seat(row.seat + 1, -1);
    by_seat.back() = sampled_by_seat_[row.seat];
    Prefix prefix(*row.request);
    for (int64_t position = 0; position < row.length(); ++position) {
      uint64_t& slot = slots_[{row.pages.at(position / page_size_), position % page_size_}];
      if (position >= row.first_position) {
        slot =
            prefix.hash_of_next(row.tokens[position - row.first_position].resolve(by_seat.data()));
      }
      prefix.add(slot);
      const int64_t next = position + 1;
      if (position >= row.first_position && next >= row.first_scored &&
          next < row.first_scored + row.scored) {
        out.prompt_scores.push_back(prefix.score(row.request->prompt.at(next)));
      }
    }
    if (row.samples) {
      out.tokens = {sampled_by_seat_[row.seat] = prefix.draw(row.request->sampling.seed)};
    }
  }
  return result;
}

Output HashModel::expected(const Request& request) {
  Output output{.finish = Finish{.reason = Finish::Reason::kLength}};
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

Simulation::Simulation(const SchedulerOptions& options)
    : options_(options), scheduler_(options), model_(options.page_size) {}

RequestId Simulation::submit(Request request) {
  const RequestId id{next_id_++};
  apply(Submit{id, std::make_shared<const Request>(std::move(request))});
  return id;
}

void Simulation::cancel(RequestId id) {
  apply(Cancel{id});
  cancelled_.insert(id);
}

void Simulation::flush_cache() { apply(FlushCache{}); }

const StepPlan* Simulation::launch_step() {
  std::optional<StepPlan> step = scheduler_.plan();
  if (!step) return nullptr;
  check(*step);
  for (const StepRow& row : step->rows) computed_positions_ += std::ssize(row.tokens);
  start_order_.insert(start_order_.end(), step->started.begin(), step->started.end());
  return &in_flight_.emplace_back(std::move(*step));
}

void Simulation::finish_step() {
  StepResult result = model_.run(in_flight_.front());
  in_flight_.pop_front();
  apply(std::move(result));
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
    total.preemptions = more.preemptions;
    total.finish = more.finish;
  }
}

void Simulation::check(const StepPlan& step) const {
  EXPECT_LT(std::ssize(in_flight_), kMaxStepsInFlight);
  std::set<int32_t> seats;
  int64_t prefill_tokens = 0;
  for (const StepRow& row : step.rows) {
    EXPECT_TRUE(row.seat < options_.max_running && seats.insert(row.seat).second);
    if (row.tokens.size() > 1 || row.length() <= std::ssize(row.request->prompt)) {
      prefill_tokens += std::ssize(row.tokens);
    }
    for (const PageId page : row.pages) {
      EXPECT_TRUE(page > kReservedPage && static_cast<int64_t>(page) <= options_.pages);
    }
    const auto written = std::span(row.pages).subspan(row.first_position / options_.page_size);
    for (const StepPlan& earlier : in_flight_) {
      for (const StepRow& other : earlier.rows) {
        if (other.request == row.request) continue;
        EXPECT_NE(other.seat, row.seat);
        EXPECT_EQ(std::ranges::find_first_of(written, other.pages), written.end());
      }
    }
  }
  EXPECT_LE(prefill_tokens, options_.prefill_tokens);
}

}  // namespace shoal
