#include <gtest/gtest.h>

#include "base/window_pages.h"
#include "runtime/scheduler/simulation.h"

namespace shoal {
namespace {

constexpr int64_t kPage = 16;

// As DeepSeek-V4's, its window is one token short of a page. A chunk is four pages.
SchedulerOptions windowed(int64_t window_pages) {
  return {.pages = 1000,
          .page_size = kPage,
          .max_running = 8,
          .prefill_tokens = 4 * kPage,
          .headroom_tokens = 0,
          .window_tokens = kPage - 1,
          .window_pages = window_pages};
}

TEST(WindowPages, ThoseHeldDoNotGrowWithTheContext) {
  for (const int64_t length : {20 * kPage, 100 * kPage}) {
    Simulation sim(windowed(500));
    const RequestId id = sim.submit(counting(length, 5 * kPage));
    std::array<int64_t, 2> most{};  // While it prefills, and while it decodes.
    while (!sim.output(id).finish) {
      while (sim.launch_step() != nullptr) {
      }
      int64_t& seen = most[sim.output(id).tokens.empty() ? 0 : 1];
      seen = std::max(seen, sim.load().held_window_pages);
      sim.finish_step();
    }
    EXPECT_EQ(most[0], 1 + 2 * 4);  // Two chunks are in flight.
    EXPECT_EQ(most[1], 2);
  }
}

TEST(WindowPages, TheLeastPoolServesAnyRequestInShorterChunks) {
  for (const int64_t window_tokens : {1, 15, 16, 17, 40}) {
    SchedulerOptions options = windowed(least_window_pages(window_tokens, kPage));
    options.window_tokens = window_tokens;
    options.drafts = {.most = 3, .mtp_rows = 1};
    Simulation sim(options);
    const Output output = sim.run_alone(counting(10 * kPage + 3, 3 * kPage));
    EXPECT_EQ(output.preemptions, 0);
    EXPECT_GT(output.drafts.kept, 0);
  }
}

TEST(WindowPages, ThoseOfRejectedDraftsReturnWithTheirStep) {
  SchedulerOptions options = windowed(100);
  options.drafts = {.most = 6, .mtp_rows = 1};
  Simulation sim(options);
  sim.submit(counting(3, 20 * kPage));
  int64_t most = 0;
  while (sim.launch_step() != nullptr) {
    most = std::max(most, sim.load().held_window_pages);
    sim.finish_step();
    EXPECT_LE(sim.load().held_window_pages, 2);
  }
  EXPECT_EQ(most, 3);
}

TEST(WindowPages, RequestsWaitForTheirClaimAndAShortOneClaimsLess) {
  for (const auto& [new_tokens, running] : {std::pair{5 * kPage, 2}, {5, 5}}) {
    Simulation sim(windowed(5));
    for (TokenId first = 0; first < 6; ++first) sim.submit(counting(3, new_tokens, first));
    sim.launch_step();
    EXPECT_EQ(sim.load().running, running);
    sim.run_until_idle();
    EXPECT_EQ(sim.load().generated_tokens, 6 * new_tokens);
    EXPECT_EQ(sim.load().preemptions, 0);
  }
}

TEST(WindowPages, AnUrgentRequestTakesTheClaimOfOneOther) {
  SchedulerOptions options = windowed(4);
  options.preemption_margin = 0;
  Simulation sim(options);
  for (const TokenId first : {100, 200}) sim.submit(counting(3, 9 * kPage, first));
  sim.launch_step();
  const RequestId urgent = sim.submit(with_priority(1, counting(3, 2 * kPage)));
  sim.run_until_idle();
  EXPECT_EQ(sim.load().preemptions, 1);
  EXPECT_EQ(sim.start_order().back(), urgent);
}

TEST(WindowPages, CancelKeepsThemUntilTheRunningStepFinishes) {
  Simulation sim(windowed(8));
  const RequestId id = sim.submit(counting(2 * kPage + 1, 2));
  sim.launch_step();
  sim.cancel(id);
  EXPECT_EQ(sim.load().held_window_pages, 3);
  sim.finish_step();
  EXPECT_EQ(sim.load().held_window_pages, 0);
  EXPECT_EQ(sim.load().evictable_window_pages, 2);
  sim.flush_cache();
  EXPECT_EQ(sim.load().evictable_window_pages, 0);
}

TEST(WindowPages, RequestsThatArriveTogetherComputeTheirCommonPrefixOnce) {
  // The first may be far past the branch, with few pages to spare, before the second starts.
  for (const int64_t length : {3 * kPage, 40 * kPage}) {
    for (const int64_t window_pages : {3, 4, 6, 100}) {
      Simulation sim(windowed(window_pages));
      sim.submit(counting(length, 1));
      const RequestId second = sim.submit(branching(2 * kPage + 1, 2 * kPage + 5, 7));
      sim.run_until_idle();
      EXPECT_EQ(sim.output(second).cached_tokens, 2 * kPage) << window_pages;
      EXPECT_EQ(sim.computed_positions(), length + 5);
    }
  }
}

TEST(WindowPages, AHitEndsWhereAWindowIsCachedAndTheBranchIsThenKept) {
  Simulation sim(windowed(16));
  sim.run_alone(counting(5 * kPage + 9, 1));
  EXPECT_EQ(sim.run_alone(counting(60 * kPage, 1)).cached_tokens, 5 * kPage);
  EXPECT_EQ(sim.run_alone(branching(20 * kPage, 60 * kPage, 1)).cached_tokens, 5 * kPage);
  EXPECT_EQ(sim.run_alone(branching(20 * kPage, 60 * kPage, 2)).cached_tokens, 20 * kPage);
}

TEST(WindowPages, AnAgentsNextTurnRecomputesAtMostAPageAfterAnotherLongPrompt) {
  for (const int64_t window_tokens : {int64_t{1}, kPage - 1}) {
    for (const bool repeats_reply : {true, false}) {
      SchedulerOptions options = windowed(16);
      options.window_tokens = window_tokens;
      Simulation sim(options);
      Request turn = counting(10 * kPage, 3 * kPage + 5);
      int64_t known = 0;
      for (TokenId round = 1; round <= 2 * kPage; ++round) {
        const Output output = sim.run_alone(turn);
        EXPECT_LE(known - output.cached_tokens, kPage);
        sim.run_alone(counting(30 * kPage, 1, 10'000 * round));
        if (repeats_reply) {
          turn.prompt.insert(turn.prompt.end(), output.tokens.begin(), output.tokens.end());
        } else {
          turn.prompt.pop_back();  // As a template does that drops the reasoning.
        }
        known = std::ssize(turn.prompt);
        turn.prompt.resize(known + 2 * kPage + 2, 5);
      }
    }
  }
}

TEST(WindowPages, LookaheadCountsOnlyWhatCanBeReused) {
  SchedulerOptions options = windowed(16);
  options.lookahead = 2;
  Simulation sim(options);
  sim.run_alone(counting(2 * kPage + 9, 1, 1000));
  sim.run_alone(counting(60 * kPage, 1));
  sim.submit(counting(20 * kPage, 1));
  const RequestId reusing = sim.submit(counting(3 * kPage, 1, 1000));
  EXPECT_EQ(sim.launch_step()->rows.at(0).owner, reusing);
}

}  // namespace
}  // namespace shoal
