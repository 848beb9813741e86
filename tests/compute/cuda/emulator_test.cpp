// The emulator is only worth its cost if broken kernels fail on it.

#include <gmock/gmock.h>

#include "base/error.h"
#include "compute/cuda/driver/cudart_runtime.h"
#include "compute/cuda/kernel/panel.cuh"
#include "compute/cuda/kernel/reduce.cuh"
#include "compute/cuda/kernel/ring.cuh"

namespace shoal::cuda {
namespace {

using testing::AllOf;
using testing::Each;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

enum class Mistake { kNone, kNoWait, kNoBarrier, kDivergentShuffle, kEarlyExit, kMisalignedCopy };

// Each thread copies a word to shared memory, and reads the one that the other warp copied.
struct SwapKernel {
  static constexpr int kThreads = 2 * kWarpSize;
  struct Shared {
    uint32_t words[kThreads];
  };

  Mistake mistake;
  const uint32_t* in;
  uint32_t* out;

  void run(Shared& shared) const {
    const int me = thread_index();
    if (mistake == Mistake::kEarlyExit && warp_index() == 1) return;
    if (mistake == Mistake::kDivergentShuffle && lane_index() == 3) shuffle(me, 0);
    const auto* from = reinterpret_cast<const std::byte*>(in + me);
    copy_async<4>(&shared.words[me], from + (mistake == Mistake::kMisalignedCopy ? 2 : 0), true);
    commit_copies();
    if (mistake != Mistake::kNoWait) wait_for_copies<0>();
    if (mistake != Mistake::kNoBarrier) sync_block();
    out[me] = shared.words[me ^ kWarpSize];
    wait_for_copies<0>();
  }
};

enum class RingMistake { kNone, kNoWait, kNoWgmmaWait, kWrongBytes, kNoFence };

// Squares two boxes of zeros, which pass through one stage.
struct SquareKernel {
  static constexpr int kThreads = 2 * kWarpgroupSize;
  struct Shared {
    Panel<kWarpgroupRows> panel;
    Ring<1> ring;
  };

  TensorMap zeros;
  RingMistake mistake;
  uint32_t* out;

  void run(Shared& shared) const {
    if (thread_index() == 0) shared.ring.init(1, 1);
    sync_block();
    Ring<1>::Turn turn;
    float sum[8] = {};
    for (int box = 0; box < 2; ++box, turn.advance()) {
      if (warp_index() == 0) load(shared, turn);
      if (warpgroup_index() == 1) multiply(shared, turn, sum);
    }
    if (warp_index() / 2 == 2) out[thread_in_warpgroup()] = bits_of(sum[0]);
  }

  void load(Shared& shared, Ring<1>::Turn turn) const {
    Barrier& filled = shared.ring.acquire(turn);
    if (lane_index() != 0) return;
    arrive_expecting(filled,
                     int{sizeof(shared.panel)} * (mistake == RingMistake::kWrongBytes ? 2 : 1));
    load_box(&shared.panel, zeros, filled, 0, 0, 0, 0);
  }

  void multiply(Shared& shared, Ring<1>::Turn turn, float (&sum)[8]) const {
    if (mistake != RingMistake::kNoWait) shared.ring.wait_until_filled(turn);
    if (mistake != RingMistake::kNoFence) begin_wgmmas();
    wgmma_bf16(sum, shared.panel.operand(), shared.panel.operand(), true);
    commit_wgmmas();
    if (mistake != RingMistake::kNoWgmmaWait) wait_for_wgmmas<0>();
    shared.ring.wait_until_filled(turn);
    shared.ring.release(turn);
  }
};

class GpuEmulator : public testing::Test {
 protected:
  static constexpr int64_t kBytes = sizeof(SwapKernel::Shared);

  void queue_swap(Mistake mistake, int64_t label = SwapKernel::kThreads) {
    queue_.begin_op("Swap ({} words)", label);
    launch(queue_, {1},
           SwapKernel{mistake, region<uint32_t>(in_.get(), 0), region<uint32_t>(out_.get(), 0)});
  }

  std::vector<uint32_t> finish() {
    std::vector<uint32_t> words(SwapKernel::kThreads, 1);
    runtime_->copy(words.data(), out_.get(), kBytes);
    const auto fence = runtime_->make_fence();
    fence->record();
    queue_.naming_faults([&] { fence->wait(); });
    return words;
  }

  std::vector<uint32_t> swap_zeros(Mistake mistake) {
    queue_swap(mistake);
    return finish();
  }

  // The array is one row of the box, and the rest lies out of bounds.
  std::vector<uint32_t> square_zeros(RingMistake mistake) {
    queue_.begin_op("Square ({} rows)", kWarpgroupRows);
    const BoxedArray array{in_.get(), kPanelBytes, {{{1, kPanelBytes, kWarpgroupRows}, {}, {}}}};
    launch(queue_, {1}, SquareKernel{queue_.map(array), mistake, region<uint32_t>(out_.get(), 0)});
    return finish();
  }

  Queue& queue() { return queue_; }
  Runtime& runtime() { return *runtime_; }

 private:
  std::unique_ptr<Runtime> runtime_ = open_runtime(0);
  Queue queue_{*runtime_};
  Buffer in_ = runtime_->allocate(kBytes);
  Buffer out_ = runtime_->allocate(kBytes);
};

TEST_F(GpuEmulator, AMissingWaitOrBarrierSpoilsTheResult) {
  EXPECT_THAT(swap_zeros(Mistake::kNone), Each(0U));
  EXPECT_THAT(swap_zeros(Mistake::kNoWait), Not(Each(0U)));
  EXPECT_THAT(swap_zeros(Mistake::kNoBarrier), Not(Each(0U)));
}

TEST_F(GpuEmulator, AShuffleThatLanesSkipIsAFault) {
  EXPECT_THAT([&] { swap_zeros(Mistake::kDivergentShuffle); },
              ThrowsMessage<Error>(HasSubstr("different instructions")));
}

TEST_F(GpuEmulator, ABarrierThatAWarpSkipsIsAFault) {
  EXPECT_THAT([&] { swap_zeros(Mistake::kEarlyExit); },
              ThrowsMessage<Error>(HasSubstr("waits at a barrier")));
}

TEST_F(GpuEmulator, AFaultInsideAGraphNamesItsOp) {
  const auto graph = queue().capture([&] { queue_swap(Mistake::kMisalignedCopy); });
  EXPECT_THAT(swap_zeros(Mistake::kNone), Each(0U));
  graph();
  EXPECT_THAT([&] { finish(); },
              ThrowsMessage<Error>(AllOf(HasSubstr("misaligned"), HasSubstr("Swap (64 words)"))));
}

TEST_F(GpuEmulator, AFaultNamesTheLayerByTheOrderOfItsCache) {
  const int caches[3] = {};
  EXPECT_THAT(swap_zeros(Mistake::kNone), Each(0U));
  for (const int layer : {0, 1, 2, 0, 1}) queue().enter_layer(&caches[layer]);
  EXPECT_THAT([&] { swap_zeros(Mistake::kMisalignedCopy); },
              ThrowsMessage<Error>(HasSubstr("Swap (64 words), at or after layer 1's")));
}

TEST_F(GpuEmulator, AFaultNamesTheOpsOfItsLayerAndNoOthers) {
  const int caches[3] = {};
  queue().capture([&] {
    for (const int64_t layer : {0, 1, 2}) {
      queue().enter_layer(&caches[layer]);
      queue_swap(Mistake::kNone, 10 * layer);
      queue_swap(layer == 1 ? Mistake::kMisalignedCopy : Mistake::kNone, 10 * layer + 1);
    }
  })();
  EXPECT_THAT([&] { finish(); },
              ThrowsMessage<Error>(AllOf(HasSubstr("layer 1's cache write, was one of these"),
                                         EndsWith(": Swap (10 words), Swap (11 words)"))));
}

TEST(GpuBreadcrumbs, OneOpOfALayerWritesToTheHostUnlessDependentLaunchesAreOff) {
  const int caches[3] = {};
  for (const auto& [dependent_launch, expected] : {std::pair{true, 3}, {false, 60}}) {
    const std::unique_ptr<Runtime> runtime = open_runtime(0, dependent_launch);
    Queue queue(*runtime);
    int writes = 0;
    for (int op = 0; op < 60; ++op) {
      if (op % 20 == 0) queue.enter_layer(&caches[op / 20]);
      queue.begin_op("Op {}", op);
      for (int kernel = 0; kernel < 2; ++kernel) {
        writes += queue.take_breadcrumb().last_started != nullptr ? 1 : 0;
      }
    }
    EXPECT_EQ(writes, expected);
  }
}

TEST_F(GpuEmulator, AWgmmaThatDoesNotWaitForItsBoxReadsNan) {
  EXPECT_THAT(square_zeros(RingMistake::kNone), Each(0U));
  EXPECT_THAT(square_zeros(RingMistake::kNoWait), Not(Each(0U)));
}

TEST_F(GpuEmulator, AWgmmaThatIsNeverAwaitedIsAFault) {
  EXPECT_THAT([&] { square_zeros(RingMistake::kNoWgmmaWait); },
              ThrowsMessage<Error>(HasSubstr("wgmma is still in flight")));
}

TEST_F(GpuEmulator, AWgmmaWithoutItsFenceIsAFault) {
  EXPECT_THAT([&] { square_zeros(RingMistake::kNoFence); },
              ThrowsMessage<Error>(HasSubstr("lacks its fence")));
}

TEST_F(GpuEmulator, ExpectingTooManyBytesIsAFaultAndNotAHang) {
  EXPECT_THAT([&] { square_zeros(RingMistake::kWrongBytes); },
              ThrowsMessage<Error>(HasSubstr("a phase that cannot end")));
}

TEST_F(GpuEmulator, TheHostCannotReadDeviceMemory) {
  const Buffer memory = runtime().allocate(kBytes);
  const volatile std::byte* first = memory.get();
  EXPECT_DEATH(std::exit(static_cast<int>(*first)), "");  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace
}  // namespace shoal::cuda
