#include <gtest/gtest.h>

#include "runtime/scheduler/simulation.h"

namespace shoal {
namespace {

SchedulerOptions pipeline(int64_t stages) {
  return {.pages = 600, .page_size = 4, .max_running = 16, .prefill_tokens = 64, .stages = stages};
}

// The tokens of each step that can be launched now.
std::vector<int64_t> launch_all(Simulation& sim) {
  std::vector<int64_t> tokens;
  while (const StepPlan* step = sim.launch_step()) tokens.push_back(step->size().tokens);
  return tokens;
}

TEST(Stages, EachHoldsAChunkOfOnePrompt) {
  Simulation sim(pipeline(3));
  sim.submit(counting(1280, 1));
  EXPECT_EQ(launch_all(sim), (std::vector<int64_t>{32, 32, 32}));
}

TEST(Stages, ChunksAreWholeOnceThereAreEnoughOfThem) {
  Simulation sim(pipeline(2));
  sim.submit(counting(2000, 1));
  EXPECT_EQ(launch_all(sim), (std::vector<int64_t>{64, 64}));
}

TEST(Stages, EachKeepsAnEqualBatchOfTheDecodingRequests) {
  Simulation sim(pipeline(4));
  for (TokenId first = 0; first < 12; ++first) sim.submit(counting(1, 20, first));
  EXPECT_EQ(launch_all(sim), std::vector<int64_t>{12});
  sim.finish_step();
  EXPECT_EQ(launch_all(sim), std::vector<int64_t>(4, 3));
  for (int step = 0; step < 20; ++step) {
    sim.finish_step();
    EXPECT_EQ(launch_all(sim), std::vector<int64_t>{3});
  }
}

TEST(Stages, AStepWithDraftsHoldsUpNoOther) {
  SchedulerOptions options = pipeline(2);
  options.drafts = {.most = 2, .mtp_rows = 2};
  Simulation sim(options);
  for (TokenId first = 0; first < 2; ++first) sim.submit(counting(1, 20, first));
  launch_all(sim);
  sim.finish_step();
  EXPECT_EQ(launch_all(sim), (std::vector<int64_t>{3, 3}));
}

}  // namespace
}  // namespace shoal
