// The emulator is only worth its cost if broken kernels fail on it.

#include <gmock/gmock.h>

#include "backend/cuda/kernel/reduce.cuh"
#include "backend/cuda/kernel/vectors.cuh"
#include "base/error.h"
#include "cuda/emulator/emulated_gpu.h"

namespace shoal::cuda {
namespace {

using testing::AllOf;
using testing::Each;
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

class GpuEmulator : public testing::Test {
 protected:
  static constexpr int64_t kBytes = sizeof(SwapKernel::Shared);

  void queue_swap(Mistake mistake) {
    queue_.begin_op("Swap ({} words)", SwapKernel::kThreads);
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

  Runtime& runtime() { return *runtime_; }

 private:
  std::unique_ptr<Runtime> runtime_ = make_emulated_runtime();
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
  const auto graph = runtime().capture([&] { queue_swap(Mistake::kMisalignedCopy); });
  EXPECT_THAT(swap_zeros(Mistake::kNone), Each(0U));
  graph();
  EXPECT_THAT([&] { finish(); },
              ThrowsMessage<Error>(AllOf(HasSubstr("misaligned"), HasSubstr("Swap (64 words)"))));
}

TEST_F(GpuEmulator, TheHostCannotReadDeviceMemory) {
  const Buffer memory = runtime().allocate(kBytes);
  const volatile std::byte* first = memory.get();
  EXPECT_DEATH(std::exit(static_cast<int>(*first)), "");  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace
}  // namespace shoal::cuda
