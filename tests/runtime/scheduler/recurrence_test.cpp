#include <gtest/gtest.h>

#include "runtime/scheduler/simulation.h"

namespace shoal {
namespace {

constexpr int64_t kPageTokens = 16;

// A chunk is eight pages.
SchedulerOptions hybrid(int64_t checkpoints) {
  return {.pages = 2000,
          .page_size = kPageTokens,
          .max_running = 8,
          .prefill_tokens = 8 * kPageTokens,
          .headroom_tokens = 0,
          .recurrent = true,
          .checkpoints = checkpoints};
}

// One that shares nothing with any other.
Request stranger(int64_t length, TokenId number) { return counting(length, 1, 10'000 * number); }

TEST(RecurrentState, AHitEndsAtACheckpointAndTheBranchThenGetsOne) {
  Simulation sim(hybrid(4));
  sim.run_alone(counting(5 * kPageTokens + 9, 1));
  EXPECT_EQ(sim.run_alone(branching(5 * kPageTokens, 7 * kPageTokens, 1)).cached_tokens,
            5 * kPageTokens);
  EXPECT_EQ(sim.run_alone(counting(60 * kPageTokens, 1)).cached_tokens, 5 * kPageTokens);
  EXPECT_EQ(sim.run_alone(branching(20 * kPageTokens, 60 * kPageTokens, 1)).cached_tokens,
            5 * kPageTokens);
  EXPECT_EQ(sim.load().unsaved_tokens, 15 * kPageTokens);
  EXPECT_EQ(sim.run_alone(branching(20 * kPageTokens, 60 * kPageTokens, 2)).cached_tokens,
            20 * kPageTokens);
}

TEST(RecurrentState, AWaitingRequestFindsACheckpointWhereItHadFoundNone) {
  Simulation sim(hybrid(4));
  sim.run_alone(counting(60 * kPageTokens, 1));
  const RequestId first = sim.submit(branching(20 * kPageTokens, 60 * kPageTokens, 1));
  const RequestId second = sim.submit(branching(30 * kPageTokens, 60 * kPageTokens, 2));
  sim.run_until_idle();
  EXPECT_EQ(sim.output(first).cached_tokens, 0);
  EXPECT_EQ(sim.output(second).cached_tokens, 20 * kPageTokens);
}

TEST(RecurrentState, RequestsThatArriveTogetherComputeTheirCommonPrefixOnce) {
  // The branch is within a chunk, or at its end. The first request may be far past it by the time
  // that the others start.
  for (const int64_t common : {3 * kPageTokens, 16 * kPageTokens, 19 * kPageTokens}) {
    for (const int64_t own : {int64_t{5}, 40 * kPageTokens}) {
      for (const int64_t mtp_rows : {0, 1}) {
        SchedulerOptions options = hybrid(3);
        options.drafts = {.most = mtp_rows, .mtp_rows = mtp_rows};
        Simulation sim(options);
        for (const TokenId tail : {1, 2, 3, 4})
          sim.submit(branching(common + 1, common + own, tail));
        sim.run_until_idle();
        EXPECT_EQ(sim.computed_positions(), common + 4 * own) << common << ", " << own;
      }
    }
  }
}

// The pool is soon full of ended conversations, some of them long.
TEST(RecurrentState, EachAgentsNextTurnRecomputesLessThanTwoPages) {
  for (const bool repeats_reply : {true, false}) {
    for (const int64_t drafts : {0, 7}) {
      SchedulerOptions options = hybrid(16);
      options.drafts = {.most = drafts, .mtp_rows = drafts};
      Simulation sim(options);
      std::array turns{counting(6 * kPageTokens, 3 * kPageTokens + 5),
                       counting(3 * kPageTokens + 3, 37, 500)};
      std::array<int64_t, 2> known{};
      for (TokenId round = 1; round <= kPageTokens; ++round) {
        for (size_t agent = 0; agent < turns.size(); ++agent) {
          std::vector<TokenId>& prompt = turns[agent].prompt;
          const Output output = sim.run_alone(turns[agent]);
          EXPECT_LT(known[agent] - output.cached_tokens, 2 * kPageTokens) << round;
          if (repeats_reply)
            prompt.insert(prompt.end(), output.tokens.begin(), output.tokens.end());
          prompt.resize(prompt.size() - 3);  // As a template may rewrite them.
          known[agent] = std::ssize(prompt);
          prompt.resize(known[agent] + kPageTokens + 5, 5);
        }
        sim.run_alone(stranger((round % 2 == 0 ? 30 : 2) * kPageTokens + 9, round));
      }
    }
  }
}

TEST(RecurrentState, ALongRequestEvictsOnlyWhatItKeeps) {
  Simulation sim(hybrid(6));
  const Request other = stranger(3 * kPageTokens + 9, 1);
  sim.run_alone(other);
  sim.run_alone(counting(100 * kPageTokens, 30 * kPageTokens));
  EXPECT_EQ(sim.run_alone(other).cached_tokens, 3 * kPageTokens);
}

TEST(RecurrentState, ASharedPrefixOutlastsNewerEndsButNotForEver) {
  for (const auto& [strangers, cached] : {std::pair{12, 6 * kPageTokens}, {100, 0}}) {
    Simulation sim(hybrid(4));
    for (const TokenId tail : {1, 2, 3})
      sim.run_alone(branching(6 * kPageTokens, 7 * kPageTokens + 9, tail));
    for (TokenId i = 1; i <= strangers; ++i) sim.run_alone(stranger(2 * kPageTokens + 9, i));
    EXPECT_EQ(sim.run_alone(branching(6 * kPageTokens, 7 * kPageTokens, 4)).cached_tokens, cached);
  }
}

TEST(RecurrentState, ACheckpointThatAWaitingRequestWillHitIsNotEvicted) {
  SchedulerOptions options = hybrid(2);
  options.max_running = 1;
  Simulation sim(options);
  const Request request = counting(2 * kPageTokens + 9, 1);
  sim.run_alone(request);
  for (TokenId i = 1; i <= 20; ++i) sim.submit(stranger(9 * kPageTokens + 9, i));
  EXPECT_EQ(sim.run_alone(request).cached_tokens, 2 * kPageTokens);
}

TEST(RecurrentState, APreemptedRequestResumesFromItsLatestCheckpoint) {
  const Request request = counting(20 * kPageTokens, 4 * kPageTokens);
  for (int64_t steps = 1; steps < 3 * kPageTokens; ++steps) {
    SchedulerOptions options = hybrid(5);
    options.max_running = 1;
    options.preemption_margin = 0;
    Simulation sim(options);
    const RequestId id = sim.submit(request);
    for (int64_t step = 0; step < steps; ++step) {
      sim.launch_step();
      sim.finish_step();
    }
    sim.launch_step();
    sim.run_alone(with_priority(1, stranger(50 * kPageTokens, 1)));
    EXPECT_EQ(sim.output(id).preemptions, 1);
    EXPECT_EQ(sim.output(id).tokens, HashModel::expected(request).tokens);
    EXPECT_LE(sim.computed_positions(), (24 + 50 + 1) * kPageTokens) << steps;
  }
}

TEST(RecurrentState, CancelKeepsTheSlotUntilTheRunningStepFinishes) {
  Simulation sim(hybrid(8));
  const RequestId id = sim.submit(counting(2 * kPageTokens + 1, 2));
  sim.launch_step();
  sim.cancel(id);
  EXPECT_EQ(sim.load().held_slots, 1);
  sim.finish_step();
  EXPECT_EQ(sim.load().held_slots + sim.load().held_checkpoints, 0);
  EXPECT_EQ(sim.load().evictable_checkpoints, 2);
  sim.flush_cache();
  EXPECT_EQ(sim.load().evictable_checkpoints, 0);
}

}  // namespace
}  // namespace shoal
