#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "base/window_pages.h"
#include "runtime/scheduler/simulation.h"

namespace shoal {
namespace {

using testing::ElementsAre;

SchedulerOptions small(int64_t pages) {
  return {
      .pages = pages, .page_size = 4, .max_running = 4, .prefill_tokens = 64, .headroom_tokens = 0};
}

std::vector<float> logprobs_of(const Output& output) {
  std::vector<float> values;
  values.reserve(output.prompt_scores.size());
  for (const PositionScores& scores : output.prompt_scores) values.push_back(scores.chosen.logprob);
  return values;
}

TEST(Scheduler, CancelKeepsPagesUntilTheRunningStepFinishes) {
  Simulation sim(small(2));
  const RequestId id = sim.submit(counting(5, 2));
  sim.launch_step();

  sim.cancel(id);
  EXPECT_EQ(sim.free_pages(), 0);

  sim.finish_step();
  EXPECT_EQ(sim.free_pages(), 2);
}

TEST(Scheduler, AStepReportsTheExpertsOfOneVeryLongCachedPrompt) {
  Simulation sim({.pages = 170, .page_size = 256, .max_running = 4, .prefill_tokens = 16384});
  Request request = counting(40'000, 1, HashModel::kBadToken + 1);
  sim.run_alone(request);
  request.experts_from = 0;
  for (int twin = 0; twin < 2; ++twin) sim.submit(request);
  request.experts_from = 39'000;
  sim.submit(request);

  EXPECT_EQ(sim.launch_step()->rows.size(), 2);
  EXPECT_EQ(sim.launch_step()->rows.size(), 1);
  sim.run_until_idle();
}

TEST(Scheduler, RowsListOnlyThePagesThatTheyWrite) {
  Simulation sim(small(1100));
  sim.run_alone(counting(4000, 100));
  EXPECT_EQ(sim.listed_pages(), 1000 + 99);  // The last token is not fed back.
}

TEST(Scheduler, LostStepsCostADecodingRequestOnlyTheirOwnPositions) {
  Simulation sim(
      {.pages = 8, .page_size = 4, .max_running = 2, .prefill_tokens = 16, .prefix_cache = false});
  const Request request = counting(10, 6);
  const RequestId id = sim.submit(request);
  sim.launch_step();
  sim.finish_step();
  sim.launch_step();
  sim.launch_step();
  sim.lose_steps();
  sim.run_until_idle();
  EXPECT_EQ(sim.output(id).tokens, HashModel::expected(request).tokens);
  EXPECT_EQ(sim.computed_positions(), 15 + 2);
}

TEST(Scheduler, ARequestWhoseMaskIsLateSitsStepsOutAndKeepsItsPages) {
  Simulation sim(small(8));
  const RequestId late = sim.submit(counting(5, 6));
  const RequestId other = sim.submit(counting(5, 6, 1));
  sim.launch_step();
  sim.launch_step();
  sim.finish_step(late);
  sim.limit_output(late, 0);
  sim.run_until_idle();
  EXPECT_TRUE(sim.output(other).finish);
  EXPECT_TRUE(sim.output(late).tokens.empty());

  sim.limit_output(late, 1);
  sim.run_until_idle();
  EXPECT_EQ(sim.output(late).tokens.size(), 1);

  sim.limit_output(late, std::nullopt);
  sim.run_until_idle();
  EXPECT_EQ(sim.output(late).tokens, HashModel::expected(counting(5, 6)).tokens);
  EXPECT_EQ(sim.output(late).preemptions, 0);
}

TEST(Scheduler, ARequestThatSitsStepsOutReservesNoRoomToGrow) {
  SchedulerOptions options = small(8);
  options.headroom_tokens = 24;
  Simulation sim(options);
  const RequestId late = sim.submit(counting(3, 24));
  const RequestId other = sim.submit(counting(3, 12, 1));
  sim.launch_step();
  EXPECT_EQ(sim.load().waiting, 1);
  sim.limit_output(late, 1);
  sim.run_until_idle();
  EXPECT_TRUE(sim.output(other).finish);
}

TEST(Scheduler, PlansTheNextStepBeforeTheLastOnesTokensAreRead) {
  Simulation sim(small(8));
  sim.submit(counting(3, 5));
  ASSERT_NE(sim.launch_step(), nullptr);
  const StepPlan* second = sim.launch_step();
  ASSERT_NE(second, nullptr);
  EXPECT_EQ(second->rows.at(0).first_position, 3);
  EXPECT_EQ(sim.launch_step(), nullptr);
}

TEST(Scheduler, DecodesAlongsideTheChunksOfALongPrompt) {
  Simulation sim(small(100));
  sim.submit(counting(2, 20));
  sim.launch_step();
  sim.submit(counting(150, 1, 1000));
  for (const size_t chunk : {64, 64, 22}) {
    const StepPlan* step = sim.launch_step();
    ASSERT_EQ(step->rows.size(), 2);
    EXPECT_EQ(step->rows[0].tokens.size(), 1);
    EXPECT_EQ(step->rows[1].tokens.size(), chunk);
    sim.finish_step();
  }
}

TEST(Scheduler, RequestsThatArriveTogetherComputeTheirCommonPrefixOnce) {
  Simulation sim(small(100));
  sim.submit(counting(21, 1));
  const RequestId second = sim.submit(counting(23, 1));
  sim.run_until_idle();
  EXPECT_EQ(sim.output(second).cached_tokens, 20);
  EXPECT_EQ(sim.computed_positions(), 21 + 3);
}

TEST(Scheduler, AnotherSaltOrAFlushGetsNoCachedPages) {
  Simulation sim(small(100));
  const auto cached_tokens = [&](const std::string& salt) {
    Request request = counting(9, 1);
    request.cache_salt = salt;
    const RequestId id = sim.submit(request);
    sim.run_until_idle();
    return sim.output(id).cached_tokens;
  };
  EXPECT_EQ(cached_tokens("a"), 0);
  EXPECT_EQ(cached_tokens("b"), 0);
  EXPECT_EQ(cached_tokens("a"), 8);
  sim.flush_cache();
  EXPECT_EQ(cached_tokens("a"), 0);
}

TEST(Scheduler, EvictsTheTailOfTheLeastRecentlyUsedPrefix) {
  Simulation sim(small(7));
  const auto cached_tokens = [&](TokenId first) {
    const RequestId id = sim.submit(counting(9, 1, first));
    sim.run_until_idle();
    return sim.output(id).cached_tokens;
  };
  for (const TokenId first : {100, 200, 300}) cached_tokens(first);
  EXPECT_EQ(cached_tokens(100), 8);
  EXPECT_EQ(cached_tokens(400), 0);  // Takes the one free page, and both of 200's.
  EXPECT_EQ(cached_tokens(100), 8);
  EXPECT_EQ(cached_tokens(300), 8);
  EXPECT_EQ(cached_tokens(200), 0);
}

TEST(Scheduler, PreemptsTheNewestRequestWhenPagesRunOut) {
  Simulation sim(small(6));
  const RequestId older = sim.submit(counting(4, 18));
  const RequestId newer = sim.submit(counting(4, 18, 50));
  sim.run_until_idle();
  EXPECT_EQ(sim.output(older).preemptions, 0);
  EXPECT_GT(sim.output(newer).preemptions, 0);
  EXPECT_EQ(sim.output(newer).tokens, HashModel::expected(counting(4, 18, 50)).tokens);
}

TEST(Scheduler, StartsRequestsByPriorityAndThenByArrival) {
  Simulation sim(small(100));
  std::vector<RequestId> ids;
  for (const int64_t priority : {INT64_MIN, int64_t{5}, INT64_MAX, int64_t{5}}) {
    ids.push_back(sim.submit(with_priority(priority, counting(3, 1))));
  }
  sim.run_until_idle();
  EXPECT_THAT(sim.start_order(), ElementsAre(ids[2], ids[1], ids[3], ids[0]));
}

TEST(Scheduler, AnUrgentPromptGoesBeforeTheRestOfALongOne) {
  Simulation sim(small(100));
  sim.submit(counting(300, 1));
  sim.launch_step();
  sim.submit(with_priority(1, counting(10, 1, 1000)));
  const StepPlan* step = sim.launch_step();
  ASSERT_EQ(step->rows.size(), 2);
  EXPECT_EQ(step->rows[0].tokens.size(), 10);
  EXPECT_EQ(step->rows[1].tokens.size(), 54);
}

TEST(Scheduler, PreemptsTheLeastUrgentRequestWhenPagesRunOut) {
  Simulation sim(small(6));
  const RequestId older = sim.submit(counting(4, 18));
  const RequestId urgent = sim.submit(with_priority(1, counting(4, 18, 50)));
  sim.run_until_idle();
  EXPECT_GT(sim.output(older).preemptions, 0);
  EXPECT_EQ(sim.output(urgent).preemptions, 0);
}

// Fills the four request indices with requests of priority 0, each on 3 pages that it will not
// outgrow.
Simulation crowded(int64_t pages) {
  SchedulerOptions options = small(pages);
  options.preemption_margin = 10;
  Simulation sim(options);
  for (const TokenId first : {100, 200, 300, 400}) sim.submit(counting(9, 3, first));
  sim.launch_step();
  return sim;
}

TEST(Scheduler, OnlyAPriorityPastTheMarginPreemptsAndItPreemptsOne) {
  for (const auto& [priority, preemptions] : {std::pair{10, 0}, {11, 1}}) {
    Simulation sim = crowded(100);
    sim.submit(with_priority(priority, counting(4, 1)));
    sim.run_until_idle();
    EXPECT_EQ(sim.load().preemptions, preemptions);
    EXPECT_EQ(sim.output(RequestId{3}).preemptions, preemptions);
  }
}

TEST(Scheduler, AnUrgentRequestTakesThePagesOfAsFewAsItNeeds) {
  Simulation sim = crowded(12);
  sim.submit(with_priority(11, counting(20, 1)));
  sim.run_until_idle();
  EXPECT_EQ(sim.load().preemptions, 2);
}

TEST(Scheduler, PreemptsNoOneForARequestThatStillWouldNotFit) {
  SchedulerOptions options = small(12);
  options.preemption_margin = 10;
  Simulation sim(options);
  sim.submit(with_priority(20, counting(29, 3, 100)));
  sim.submit(counting(9, 3, 200));
  sim.launch_step();
  sim.submit(with_priority(20, counting(20, 1)));
  sim.run_until_idle();
  EXPECT_EQ(sim.load().preemptions, 0);
}

TEST(Scheduler, LookaheadPrefersTheLongestCachedPrefixAndStarvesNoOne) {
  SchedulerOptions options = small(100);
  options.lookahead = 3;
  Simulation sim(options);
  const RequestId warm_up = sim.submit(counting(13, 1));
  sim.run_until_idle();
  const RequestId stranger = sim.submit(counting(13, 1, 500));
  std::vector<RequestId> kin;
  for (const int64_t length : {5, 13, 9, 13}) kin.push_back(sim.submit(counting(length, 1)));
  sim.run_until_idle();
  EXPECT_THAT(sim.start_order(), ElementsAre(warm_up, kin[1], kin[2], kin[3], stranger, kin[0]));
}

Request spoilt(Request request) {
  request.prompt.push_back(HashModel::kBadToken);
  return request;
}

TEST(Scheduler, ANanFailsNoRequestThatSharesItsPagesNowOrLater) {
  const Request sound = counting(10, 3);
  for (const int steps_between : {0, 1, 2}) {
    Simulation sim(small(16));
    const RequestId bad = sim.submit(spoilt(counting(9, 3)));
    if (steps_between > 0) sim.launch_step();
    if (steps_between > 1) sim.finish_step();
    const RequestId beside = sim.submit(sound);
    sim.run_until_idle();
    const RequestId later = sim.submit(sound);
    sim.run_until_idle();
    EXPECT_EQ(sim.output(bad).finish->reason, Finish::Reason::kFailed);
    EXPECT_EQ(sim.output(beside).tokens, HashModel::expected(sound).tokens);
    EXPECT_EQ(sim.output(later).tokens, HashModel::expected(sound).tokens);
    EXPECT_EQ(sim.load().recovered, steps_between < 2 ? 1 : 0);
  }
}

TEST(Scheduler, PagesSpoiltUnnoticedCostOneRequestASecondTry) {
  Simulation sim(small(16));
  sim.submit(spoilt(counting(9, 0)));
  sim.run_until_idle();
  const Request sound = counting(10, 3);
  for (int i = 0; i < 3; ++i) {
    const RequestId id = sim.submit(sound);
    sim.run_until_idle();
    EXPECT_EQ(sim.output(id).tokens, HashModel::expected(sound).tokens);
    EXPECT_EQ(sim.output(id).cached_tokens, i == 1 ? 0 : 8);
  }
  EXPECT_EQ(sim.load().recovered, 1);
}

TEST(Scheduler, ANanLeavesTheSoundPrefixThatItFoundInTheCache) {
  Simulation sim(small(16));
  for (const Request& request : {counting(9, 1), spoilt(counting(13, 1))}) {
    sim.submit(request);
    sim.run_until_idle();
  }
  const RequestId id = sim.submit(counting(14, 1));
  sim.run_until_idle();
  EXPECT_EQ(sim.output(id).cached_tokens, 8);
  EXPECT_EQ(sim.load().recovered, 0);
}

// One seed picks the limits, the requests, and when each arrives, runs and is cancelled.
class RandomRun {
 public:
  static constexpr uint64_t kModels = 3;  // Plain, with window pages, and with recurrent state.

  struct Features {
    bool nans = false, tiers = false, stages = false;
  };

  RandomRun(uint64_t seed, Features with)
      : random_(seed),
        options_(pick_options(seed % kModels, with)),
        with_nans_(with.nans),
        sim_(options_) {
    if (with.stages && between(0, 1) == 0) sim_.be_first_stage();
    if (with.nans) sim_.model().draft_bad_tokens();
    sim_.model().slow_disk_down(1 + seed % 4);
  }

  struct Coverage {
    int64_t finished = 0, cancelled = 0, preempted = 0, reused = 0, overtaken = 0;
    int64_t failed = 0, recovered = 0, from_host = 0, from_disk = 0;
    std::array<DraftCounts, 2> drafts;  // From repeats, and from the MTP layer.
  };

  void run(Coverage& seen) {
    for (int64_t actions = between(20, 200); actions > 0; --actions) act();
    if (options_.disk.ranks > 0) {  // Few requests so far have found the disk ahead of the host.
      for (const auto& [id, request] : requests_) sim_.limit_output(id, std::nullopt);
      sim_.run_until_idle();
      sim_.flush_cache();
      sim_.apply(LoadPrices{});
      sim_.model().damage_file(random_());
      for (int again = 0; again < 3 && !requests_.empty(); ++again)
        submit(requests_[RequestId{between(0, std::ssize(requests_) - 1)}]);
      for (int64_t actions = between(20, 100); actions > 0; --actions) act();
    }
    for (const auto& [id, request] : requests_) sim_.limit_output(id, std::nullopt);
    sim_.run_until_idle();
    EXPECT_EQ(sim_.load().waiting + sim_.load().running, 0);
    EXPECT_EQ(sim_.load().waiting_tokens, 0);
    EXPECT_EQ(sim_.free_pages(), options_.pages);
    EXPECT_EQ(sim_.load().held_window_pages, 0);
    EXPECT_EQ(sim_.load().held_slots + sim_.load().held_checkpoints, 0);
    EXPECT_EQ(sim_.load().held_host_pages, 0);
    seen.recovered += sim_.load().recovered;
    for (const auto& [id, request] : requests_) check(id, request, seen);
  }

 private:
  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }

  DraftOptions pick_drafts() {
    if (between(0, 1) == 0) return {};
    return {.most = between(1, 7),
            .mtp_rows = between(0, 1) * between(1, 8),
            .in_blocks = between(0, 1) == 1};
  }

  SchedulerOptions pick_options(uint64_t model) {
    const SchedulerOptions plain{
        .pages = between(2, 24),
        .page_size = between(1, 6),
        .max_running = between(1, 8),
        .prefill_tokens = between(1, 24),
        .prefix_cache = between(0, 3) > 0,
        .headroom_tokens = between(0, 2) == 0 ? between(1, 16) : 0,
        .lookahead = between(0, 1) == 0 ? between(2, 6) : 1,
        .preemption_margin = between(0, 1) == 0 ? std::optional<uint64_t>(1) : std::nullopt,
        .drafts = pick_drafts()};
    if (model == 0) return plain;
    if (model == 1) return with_window(plain);
    return with_recurrence(between(0, 5) == 0 ? with_window(plain) : plain);
  }

  // Some pages are longer than their ring of states, and most pools are scarce.
  SchedulerOptions with_window(SchedulerOptions options) {
    if (between(0, 2) == 0) {
      options.page_size = between(9, 16);
      options.pages = between(2, 10);
    }
    options.window_tokens = between(1, between(1, 3) * options.page_size);
    const int64_t least = least_window_pages(options.window_tokens, options.page_size);
    options.window_pages = least + between(0, between(0, 6) * least);
    options.drafts.most = std::min(options.drafts.most, HashModel::kMostDraftsWithWindow);
    return options;
  }

  SchedulerOptions with_recurrence(SchedulerOptions options) {
    options.recurrent = true;
    options.page_size = kStateBlock * between(1, between(1, 2));
    options.pages = between(2, 8);
    options.prefill_tokens = between(1, between(1, 5) * kStateBlock);
    options.lookahead = between(1, 6);
    options.checkpoints = between(0, between(1, 12));
    options.window_pages = std::max(options.window_pages,
                                    least_window_pages(options.window_tokens, options.page_size));
    return options;
  }

  // It may be smaller than the device's pools.
  SchedulerOptions with_host(SchedulerOptions options) {
    options.prefix_cache = true;
    options.host = {.pages = between(1, 8 * options.pages),
                    .window_pages = between(0, 8 * options.window_pages),
                    .checkpoints = between(0, 8 * options.checkpoints),
                    .step_pages = between(1, between(1, 12)),
                    .policy = static_cast<WritePolicy>(std::max<int64_t>(between(-3, 2), 0))};
    if (between(0, 2) > 0) {
      options.disk = {.ranks = between(1, 3), .least_pages = between(1, 2)};
      options.host.pages = between(1, 2 * options.pages);
    }
    return options;
  }

  SchedulerOptions pick_options(uint64_t model, Features with) {
    SchedulerOptions options = with.tiers ? with_host(pick_options(model)) : pick_options(model);
    if (with.stages) options.stages = between(2, 5);
    return options;
  }

  Request pick_request() {
    const int64_t capacity = options_.pages * options_.page_size;
    Request request{.cache_salt = between(0, 7) == 0 ? "other" : ""};
    if (!requests_.empty() && between(0, 1) == 0) {  // A later turn of an earlier conversation.
      const RequestId earlier{between(0, std::ssize(requests_) - 1)};
      request.prompt = requests_[earlier].prompt;
      const std::vector<TokenId>& reply = sim_.output(earlier).tokens;
      request.prompt.insert(request.prompt.end(), reply.begin(), reply.end());
    }
    const int64_t length = between(1, options_.recurrent ? capacity : between(1, capacity));
    while (std::ssize(request.prompt) < length) {
      request.prompt.push_back(static_cast<TokenId>(between(0, 1)));
    }
    request.prompt.resize(length);
    request.sampling = {.max_new_tokens = between(0, std::min<int64_t>(capacity - length, 40)),
                        .min_new_tokens = between(0, 1) * between(0, 9),
                        .seed = static_cast<uint64_t>(between(0, 1))};
    if (between(0, 3) == 0) request.sampling.stop_tokens = {0};
    if (between(0, 3) == 0) request.logprobs = {.prompt_start = between(0, length)};
    if (with_nans_ && between(0, 5) == 0) request.prompt.back() = HashModel::kBadToken;
    // Whether the scores before a NaN are finite depends on the chunks.
    if (std::ranges::count(request.prompt, HashModel::kBadToken) > 0 &&
        request.sampling.max_new_tokens == 0) {
      request.logprobs.reset();
    }
    if (uses_priorities_) request.priority = between(-2, 2);
    return request;
  }

  void submit(const Request& request) {
    const RequestId id = sim_.submit(request);
    requests_[id] = request;
    starts_before_[id] = std::ssize(sim_.start_order());
  }

  void act() {
    const SchedulerLoad load = sim_.load();
    const int64_t roll = between(0, 99);
    if (roll < 15) {
      submit(pick_request());
    } else if (roll < 19 && !requests_.empty()) {
      const RequestId id{between(0, std::ssize(requests_) - 1)};
      if (!sim_.output(id).finish) cancelled_.insert(id);
      sim_.cancel(id);
    } else if (roll < 22 && load.running + load.waiting == 0) {
      sim_.flush_cache();
    } else if (roll < 26 && !sim_.start_order().empty()) {
      const RequestId id = pick_started();
      const int64_t tokens = std::ssize(sim_.output(id).tokens) + between(0, 1);
      sim_.limit_output(id, between(0, 1) == 0 ? std::optional(tokens) : std::nullopt);
    } else if (roll == 26 && options_.host.pages > 0) {
      sim_.apply(LoadPrices{0.3 * static_cast<double>(between(0, 4)), 0.2});
    } else if (load.steps_in_flight == 0 ? roll == 27 : roll > 96) {
      sim_.lose_steps();
    } else if (roll < 65 || load.steps_in_flight == 0) {
      const double price = 0.25 * static_cast<double>(between(0, 4));
      sim_.launch_step(between(0, 1) == 0 ? DraftBudget{} : DraftBudget{price, between(0, 3)});
    } else {
      const bool is_late = roll < 75 && !sim_.start_order().empty();
      sim_.finish_step(is_late ? std::optional(pick_started()) : std::nullopt);
    }
  }

  // One of the last few, which are likely to be running still.
  RequestId pick_started() {
    const std::vector<RequestId>& order = sim_.start_order();
    return order[std::max<int64_t>(std::ssize(order) - between(1, 3), 0)];
  }

  // Whoever started while this request waited was more urgent, or older, or used the lookahead.
  void check_order(RequestId id, Coverage& seen) {
    const std::vector<RequestId>& order = sim_.start_order();
    const auto own_start = std::ranges::find(order, id);
    if (own_start == order.end()) return;
    int64_t overtakers = 0;
    for (const RequestId other : std::span(order.begin() + starts_before_[id], own_start)) {
      EXPECT_GE(requests_[other].priority, requests_[id].priority);
      overtakers += other > id && requests_[other].priority == requests_[id].priority ? 1 : 0;
    }
    EXPECT_LE(overtakers, options_.lookahead > 1 ? options_.lookahead : 0);
    seen.overtaken += overtakers;
  }

  void check(RequestId id, const Request& request, Coverage& seen) {
    const Output& output = sim_.output(id);
    Output expected = HashModel::expected(request);
    if (options_.disk.ranks == 0) check_order(id, seen);
    DraftCounts& drafts = seen.drafts[options_.drafts.mtp() ? 1 : 0];
    drafts = drafts + output.drafts;
    if (options_.drafts.most > 0 && !output.tokens.empty()) {
      EXPECT_EQ(1 + output.drafts.steps + output.drafts.kept, std::ssize(output.tokens));
    }
    seen.preempted += output.preemptions > 0 ? 1 : 0;
    seen.reused += output.cached_tokens > 0 ? 1 : 0;
    seen.from_host += output.tier_tokens.host > 0 ? 1 : 0;
    seen.from_disk += output.tier_tokens.disk > 0 ? 1 : 0;
    EXPECT_LE(output.tier_tokens.host + output.tier_tokens.disk, output.cached_tokens);
    if (cancelled_.contains(id)) {
      ++seen.cancelled;
      expected.tokens.resize(std::min(expected.tokens.size(), output.tokens.size()));
    } else {
      ++seen.finished;
      ASSERT_TRUE(output.finish);
      seen.failed += output.finish->reason == Finish::Reason::kFailed ? 1 : 0;
      EXPECT_EQ(output.finish->reason, expected.finish->reason);
      EXPECT_EQ(logprobs_of(output), logprobs_of(expected));
    }
    EXPECT_EQ(output.tokens, expected.tokens);
  }

  std::mt19937_64 random_;
  SchedulerOptions options_;
  bool with_nans_;
  bool uses_priorities_ = between(0, 1) == 0;
  Simulation sim_;
  std::map<RequestId, int64_t> starts_before_;
  std::map<RequestId, Request> requests_;
  std::set<RequestId> cancelled_;
};

std::array<RandomRun::Coverage, RandomRun::kModels> run_seeds(RandomRun::Features with) {
  std::array<RandomRun::Coverage, RandomRun::kModels> seen;
  for (uint64_t seed = 0; seed < 6600 && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    RandomRun(seed, with).run(seen[seed % RandomRun::kModels]);
  }
  return seen;
}

TEST(Scheduler, GivesEveryRequestItsOwnTokensAndGetsEveryPageBack) {
  for (const RandomRun::Coverage& seen : run_seeds({})) {
    EXPECT_GT(
        std::min({seen.finished, seen.cancelled, seen.preempted, seen.reused, seen.overtaken}),
        1000);
    for (const DraftCounts& drafts : seen.drafts) {
      EXPECT_GT(std::min(drafts.kept, drafts.checked - drafts.kept), 1000);
    }
    EXPECT_EQ(seen.recovered, 0);
  }
}

TEST(Scheduler, GivesEveryRequestItsOwnTokensThroughTheTiers) {
  for (const bool with_nans : {false, true}) {
    for (const RandomRun::Coverage& seen : run_seeds({.nans = with_nans, .tiers = true})) {
      EXPECT_GT(std::min(seen.from_host, seen.from_disk), 100);
      EXPECT_EQ(seen.recovered > 0, with_nans);
    }
  }
}

TEST(Scheduler, GivesEveryRequestItsOwnTokensThroughStages) {
  for (const RandomRun::Coverage& seen : run_seeds({.stages = true})) {
    EXPECT_GT(std::min({seen.cancelled, seen.preempted, seen.reused, seen.drafts[1].kept}), 1000);
  }
  for (const RandomRun::Coverage& seen : run_seeds({.nans = true, .tiers = true, .stages = true}))
    EXPECT_GT(std::min({seen.from_host, seen.from_disk, seen.recovered}), 100);
}

TEST(Scheduler, FailsOnlyTheRequestsThatHoldANanThemselves) {
  for (const RandomRun::Coverage& seen : run_seeds({.nans = true})) {
    EXPECT_GT(std::min({seen.failed, seen.recovered, seen.reused}), 1000);
  }
}

}  // namespace
}  // namespace shoal
