// The small all-reduce's kernel, on one rank whose peer's part is planted. Whole servers run it in
// test_emulated_serving.py.

#include "compute/cuda/comm/node_sum.h"

#include <gmock/gmock.h>

#include "compute/cuda/driver/cudart_runtime.h"

namespace shoal::cuda {
namespace {

TEST(GpuNodeSum, AGraphAddsEachRoundsPartsAndGivesUpOnAPeerThatStops) {
  const std::unique_ptr<Runtime> runtime = open_runtime(0);
  Queue queue(*runtime);
  constexpr int64_t kWidth = 4104;  // More than one turn of the block's threads.
  const Buffer memory = runtime->allocate_pinned(2 * sizeof(NodeSumWindow));
  const Buffer row = runtime->allocate_pinned(2 * kWidth);
  auto* windows = reinterpret_cast<NodeSumWindow*>(memory.get());
  const std::span values(reinterpret_cast<BF16*>(row.get()), kWidth);
  const NodeTeam team{{&windows[0], &windows[1]}, 0, 2, 0.05F};
  const auto graph = queue.capture(
      [&] { EXPECT_TRUE(sum_in_node(queue, team, {row.get(), DType::kBF16, {1, kWidth}})); });
  const auto replay = [&] {
    graph();
    const std::unique_ptr<Fence> done = runtime->make_fence();
    done->record();
    queue.await(*done);
  };
  for (int round = 0; round < 3; ++round) {
    const auto number = static_cast<float>(round + 1);
    std::ranges::fill(values, to_bf16(number));
    std::ranges::fill(windows[0].parts[round % 2][1][0], to_bf16(10 * number));
    ++windows[0].arrivals[round % 2][0];
    replay();
    EXPECT_THAT(values, testing::Each(to_bf16(11 * number)));
    EXPECT_EQ(windows[1].parts[round % 2][0][0][kWidth - 1], to_bf16(number));
    EXPECT_EQ(windows[1].arrivals[round % 2][0], round / 2 + 1);
  }
  EXPECT_THAT(replay, testing::ThrowsMessage<PeerLost>(testing::HasSubstr("in 0.05 s")));
  EXPECT_FALSE(sum_in_node(queue, team, {row.get(), DType::kBF16, {NodeSumWindow::kRows + 1, 8}}));
}

}  // namespace
}  // namespace shoal::cuda
