#include <gtest/gtest.h>

#include "runtime/scheduler/simulation.h"

namespace shoal {
namespace {

constexpr int64_t kTierPage = 16;

// The device holds 12 pages, and the host 48. Bit 0 of `kinds` adds a window, and bit 1 a
// recurrence.
SchedulerOptions tiered(int kinds = 0) {
  return {.pages = 12,
          .page_size = kTierPage,
          .max_running = 4,
          .prefill_tokens = 2 * kTierPage,
          .headroom_tokens = 0,
          .window_tokens = kinds % 2 == 1 ? 20 : 0,
          .window_pages = kinds % 2 == 1 ? 8 : 0,
          .recurrent = kinds >= 2,
          .checkpoints = kinds >= 2 ? 3 : 0,
          .host = {.pages = 48, .window_pages = 16, .checkpoints = 16, .step_pages = 2}};
}

Request conversation(TokenId first = 0) { return counting(8 * kTierPage + 10, 2, first); }

void push_off_the_device(Simulation& sim) { sim.run_alone(counting(12 * kTierPage - 1, 1, 5000)); }

TEST(HostTier, AnEvictedPrefixIsLoadedAndNotComputedWithEveryKindOfState) {
  for (const int kinds : {0, 1, 2, 3}) {
    SCOPED_TRACE(kinds);
    Simulation sim(tiered(kinds));
    sim.run_alone(conversation());
    push_off_the_device(sim);
    const int64_t before = sim.computed_positions();
    const Output again = sim.run_alone(conversation());
    EXPECT_EQ(again.cached_tokens, 8 * kTierPage);
    EXPECT_EQ(again.tier_tokens.host, 8 * kTierPage);
    EXPECT_EQ(sim.computed_positions() - before, 11);
    const Output third = sim.run_alone(conversation());
    EXPECT_EQ(third.cached_tokens, 8 * kTierPage);
    EXPECT_EQ(third.tier_tokens.host, 0);
  }
}

TEST(HostTier, OnlyWhatTheDeviceLacksIsLoaded) {
  Simulation sim(tiered());
  sim.run_alone(conversation());
  sim.run_alone(counting(7 * kTierPage - 1, 1, 5000));
  const Output again = sim.run_alone(conversation());
  EXPECT_EQ(again.cached_tokens, 8 * kTierPage);
  EXPECT_EQ(again.tier_tokens.host, 3 * kTierPage);
  EXPECT_EQ(sim.load().loaded_pages, 3);
  EXPECT_EQ(sim.load().stored_pages, 8 + 6);
}

TEST(HostTier, OthersDecodeInEveryStepOfALongLoad) {
  Simulation sim(tiered());
  sim.run_alone(conversation());
  push_off_the_device(sim);
  const RequestId decoder = sim.submit(counting(2, 20, 900));
  sim.submit(conversation());
  for (int steps = 0; steps < 5; ++steps) {
    const StepPlan* step = sim.launch_step();
    ASSERT_NE(step, nullptr);
    EXPECT_EQ(step->tiers.loads.full.size(), steps < 4 ? 2 : 0);
    EXPECT_FALSE(step->tiers.stores_first);
    EXPECT_EQ(step->rows.at(0).owner, decoder);
    EXPECT_EQ(step->rows.size(), steps < 4 ? 1 : 2);
    sim.finish_step();
  }
}

TEST(HostTier, WritingBackStoresNothingUntilItIsAboutToBeEvicted) {
  for (const int kinds : {0, 1, 2, 3}) {
    SCOPED_TRACE(kinds);
    SchedulerOptions options = tiered(kinds);
    options.host.policy = WritePolicy::kBack;
    options.window_pages *= 3;
    options.checkpoints *= 3;
    Simulation sim(options);
    sim.run_alone(conversation());
    EXPECT_EQ(sim.load().stored_pages, 0);
    push_off_the_device(sim);
    EXPECT_EQ(sim.load().stored_pages, 8);
    EXPECT_EQ(sim.run_alone(conversation()).tier_tokens.host, 8 * kTierPage);
  }
}

TEST(HostTier, WritingBackHoldsUpNoRow) {
  SchedulerOptions options = tiered();
  options.host.policy = WritePolicy::kBack;
  Simulation sim(options);
  sim.run_alone(conversation());
  const RequestId decoder = sim.submit(counting(2, 12, 900));
  const RequestId evictor = sim.submit(counting(10 * kTierPage, 1, 5000));
  while (!sim.output(evictor).finish) {
    const StepPlan* step = sim.launch_step();
    ASSERT_NE(step, nullptr);
    EXPECT_FALSE(step->tiers.stores_first);
    EXPECT_EQ(step->rows.at(0).owner, decoder);
    sim.finish_step();
  }
  sim.run_until_idle();
  const Output again = sim.run_alone(conversation());
  EXPECT_EQ(again.cached_tokens, 8 * kTierPage);
  EXPECT_EQ(again.tier_tokens.host, 7 * kTierPage);
}

TEST(HostTier, WritingBackKeepsAStateThatIsEvictedLongBeforeItsPages) {
  SchedulerOptions options = tiered(2);
  options.host.policy = WritePolicy::kBack;
  options.pages = 60;
  Simulation sim(options);
  for (const TokenId first : {0, 1000, 2000, 3000, 4000}) sim.run_alone(conversation(first));
  EXPECT_EQ(sim.load().evicted_pages, 0);
  EXPECT_EQ(sim.run_alone(conversation()).tier_tokens.host, 8 * kTierPage);
}

TEST(HostTier, NothingIsLoadedWhileComputingIsFaster) {
  Simulation sim(tiered());
  sim.run_alone(conversation());
  for (const auto& [price, loaded] : {std::pair{1.1, 0}, {0.9, 8}}) {
    push_off_the_device(sim);
    sim.apply(LoadPrices{.host = price});
    EXPECT_EQ(sim.run_alone(conversation()).cached_tokens, loaded * kTierPage);
  }
}

TEST(HostTier, TheSelectivePolicyStoresOnlyWhatASecondRequestHasUsed) {
  SchedulerOptions options = tiered();
  options.host.policy = WritePolicy::kSelective;
  Simulation sim(options);
  sim.run_alone(conversation());
  EXPECT_EQ(sim.load().stored_pages, 0);
  sim.run_alone(branching(3 * kTierPage, 5 * kTierPage, 7));
  EXPECT_EQ(sim.load().stored_pages, 3);
  push_off_the_device(sim);
  EXPECT_EQ(sim.run_alone(conversation()).tier_tokens.host, 3 * kTierPage);
}

TEST(HostTier, AFlushEmptiesIt) {
  Simulation sim(tiered());
  sim.run_alone(conversation());
  EXPECT_EQ(sim.load().cached_host_pages, 8);
  sim.flush_cache();
  EXPECT_EQ(sim.load().cached_host_pages, 0);
  EXPECT_EQ(sim.run_alone(conversation()).cached_tokens, 0);
}

TEST(HostTier, ALostLoadIsMadeAgain) {
  Simulation sim(tiered());
  sim.run_alone(conversation());
  push_off_the_device(sim);
  const int64_t before = sim.computed_positions();
  const RequestId id = sim.submit(conversation());
  ASSERT_NE(sim.launch_step(), nullptr);
  sim.lose_steps();
  sim.run_until_idle();
  EXPECT_EQ(sim.output(id).tokens, HashModel::expected(conversation()).tokens);
  EXPECT_EQ(sim.computed_positions() - before, 11);
}

TEST(HostTier, ACopyThatHoldsANanIsDropped) {
  Simulation sim(tiered());
  Request bad = counting(kTierPage + 2, 0);
  bad.prompt.back() = HashModel::kBadToken;
  sim.run_alone(bad);
  push_off_the_device(sim);
  EXPECT_EQ(sim.run_alone(conversation()).tier_tokens.host, kTierPage);
  EXPECT_EQ(sim.load().recovered, 1);
  EXPECT_EQ(sim.run_alone(conversation()).cached_tokens, 0);
  EXPECT_EQ(sim.load().recovered, 1);
}

SchedulerOptions with_disk(SchedulerOptions options) {
  options.disk = {.ranks = 2, .least_pages = 2};
  return options;
}

TEST(DiskTier, AnotherServerReadsAPrefixWithEveryKindOfState) {
  for (const int kinds : {0, 1, 2, 3}) {
    SCOPED_TRACE(kinds);
    const SchedulerOptions options = with_disk(tiered(kinds));
    Simulation first(options);
    first.run_alone(conversation());
    Simulation second(options);
    second.model().take_files_of(first.model());
    EXPECT_EQ(second.run_alone(conversation()).tier_tokens.disk, 8 * kTierPage);
    EXPECT_EQ(second.computed_positions(), 11);
    EXPECT_EQ(second.load().written_pages, 0);
  }
}

TEST(DiskTier, NothingIsReadWhileComputingIsFasterThanReadingAndLoading) {
  Simulation sim(with_disk(tiered()));
  sim.run_alone(conversation());
  for (const auto& [price, read] : {std::pair{0.8, 0}, {0.6, 8}}) {
    sim.flush_cache();
    sim.apply(LoadPrices{.host = 0.3, .disk = price});
    EXPECT_EQ(sim.run_alone(conversation()).cached_tokens, read * kTierPage);
  }
}

TEST(DiskTier, ReportsThatAreLostBetweenStepsHoldNoRequestAndNoPage) {
  Simulation sim(with_disk(tiered()));
  sim.run_alone(conversation());
  sim.flush_cache();
  const RequestId id = sim.submit(conversation());
  while (sim.load().held_host_pages == 0) {
    ASSERT_NE(sim.launch_step(), nullptr);
    sim.finish_step();
  }
  sim.launch_step();
  sim.finish_step();  // One of two ranks has reported its read.
  sim.lose_steps();
  sim.run_until_idle();
  EXPECT_EQ(sim.output(id).tokens, HashModel::expected(conversation()).tokens);
  EXPECT_EQ(sim.load().held_host_pages, 0);
}

TEST(DiskTier, ADamagedFileEndsTheHitAndIsWrittenAgain) {
  Simulation sim(with_disk(tiered()));
  sim.run_alone(conversation());
  sim.flush_cache();
  sim.model().damage_file(5);
  EXPECT_EQ(sim.run_alone(conversation()).cached_tokens, 5 * kTierPage);
  EXPECT_EQ(sim.load().disk_failures, 1);
  sim.flush_cache();
  EXPECT_EQ(sim.run_alone(conversation()).cached_tokens, 8 * kTierPage);
}

TEST(DiskTier, ADiskThatNeverAnswersHoldsUpNoOtherRequestAndNoneForEver) {
  Simulation sim(with_disk(tiered()));
  sim.run_alone(counting(2, 1));
  sim.model().slow_disk_down(UINT64_MAX);
  const RequestId fetcher = sim.submit(conversation());
  const RequestId other = sim.submit(counting(5, 1, 900));
  ASSERT_NE(sim.launch_step(), nullptr);
  sim.finish_step();
  EXPECT_TRUE(sim.output(other).finish);
  EXPECT_EQ(sim.load().waiting, 1);
  sim.run_until_idle();
  EXPECT_EQ(sim.output(fetcher).tokens, HashModel::expected(conversation()).tokens);
  sim.submit(conversation(300));
  EXPECT_EQ(sim.launch_step()->rows.size(), 1);
}

TEST(DiskTier, FilesThatHoldANanAreRemoved) {
  Simulation sim(with_disk(tiered()));
  Request bad = counting(2 * kTierPage, 0);
  bad.prompt.push_back(HashModel::kBadToken);
  SchedulerOptions in_one_chunk = with_disk(tiered());
  in_one_chunk.prefill_tokens = 3 * kTierPage;
  Simulation spoiler(in_one_chunk);
  spoiler.run_alone(bad);
  sim.model().take_files_of(spoiler.model());
  EXPECT_EQ(sim.run_alone(conversation()).tier_tokens.disk, 2 * kTierPage);
  EXPECT_EQ(sim.load().recovered, 1);
  EXPECT_EQ(sim.model().files(), 0);
}

}  // namespace
}  // namespace shoal
