#pragma once

// A kernel is a struct that holds its arguments and has
//   kThreads               the threads of a block;
//   run() or run(Shared&)  what each thread does, with `Shared` as the block's shared memory;
//   prefetch()             optionally, hints to L2, given while the kernel before may still run;
//   prepare(Shared&)       optionally, work at that time which reads only weights;
//   kBlocksPerSm           optionally, the blocks that must fit an SM, which caps its registers.

#include <span>
#include <type_traits>

#include "compute/cuda/queue.h"
#include "simt.h"

namespace shoal::cuda {

template <class Kernel>
concept UsesSharedMemory = requires { typename Kernel::Shared; };

template <class Kernel>
inline constexpr int kBlocksPerSmOf = 1;
template <class Kernel>
  requires(Kernel::kBlocksPerSm > 0)
inline constexpr int kBlocksPerSmOf<Kernel> = Kernel::kBlocksPerSm;

template <class Kernel>
struct KernelCall {
  static constexpr int kThreads = Kernel::kThreads;
  static constexpr int kBlocksPerSm = kBlocksPerSmOf<Kernel>;

  Kernel kernel;
  Breadcrumb breadcrumb;

  SHOAL_DEVICE void run([[maybe_unused]] void* shared) const {
    // The next kernel's blocks take their places while this one runs, and wait here in turn.
    if constexpr (requires { kernel.prefetch(); }) kernel.prefetch();
    if constexpr (requires { &Kernel::prepare; }) {
      kernel.prepare(*static_cast<Kernel::Shared*>(shared));
    }
    wait_for_earlier_kernels();
    let_next_kernel_launch();
    const Grid block = block_index();
    if (breadcrumb.last_started != nullptr && (thread_index() | block.x | block.y | block.z) == 0) {
      *breadcrumb.last_started = breadcrumb.stretch;
    }
    if constexpr (UsesSharedMemory<Kernel>) {
      kernel.run(*static_cast<Kernel::Shared*>(shared));
    } else {
      kernel.run();
    }
  }
};

template <class Kernel>
void launch(Queue& queue, const Grid& grid, const Kernel& kernel) {
  static_assert(std::is_trivially_copyable_v<Kernel> && Kernel::kThreads % kWarpSize == 0);
  int shared_bytes = 0;
  if constexpr (UsesSharedMemory<Kernel>) {
    static_assert(sizeof(typename Kernel::Shared) <= kMaxSharedBytes);
    shared_bytes = sizeof(typename Kernel::Shared);
  }
  static_assert(sizeof(KernelCall<Kernel>) <= kMaxArgumentBytes);
  const KernelCall<Kernel> call{kernel, queue.take_breadcrumb()};
  queue.launch({entry_point<KernelCall<Kernel>>(), grid, Kernel::kThreads, shared_bytes,
                std::as_bytes(std::span(&call, 1))});
}

// For kernels with one thread an item. Those past the last item must do nothing.
template <class Kernel>
void launch_threads(Queue& queue, int64_t items, const Kernel& kernel) {
  launch(queue, {ceil_div(items, Kernel::kThreads)}, kernel);
}

template <int Threads>
SHOAL_DEVICE int64_t item_index() {
  return block_index().x * Threads + thread_index();
}

SHOAL_DEVICE int lane_index() { return thread_index() % kWarpSize; }
SHOAL_DEVICE int warp_index() { return thread_index() / kWarpSize; }

}  // namespace shoal::cuda
