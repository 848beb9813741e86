#pragma once

#include <cuda_runtime_api.h>

#include <exception>
#include <functional>
#include <list>
#include <utility>

namespace shoal::cuda {

// A GPU's main stream, as the runtime and the fabric share it.
struct Stream {
  int ordinal = 0;
  cudaStream_t handle = nullptr;
  // The last thing queued was one of our kernels. Only then may the next be a dependent launch.
  bool follows_kernel = false;
  // One for each fabric. They are called during long waits, and throw once its network has failed.
  std::list<std::function<void()>> network_checks;
  std::function<void()> before_other_work;  // See Runtime.
  std::exception_ptr unreported;            // From that call, where a destructor made it.

  // The handle, to queue anything but one of our kernels.
  cudaStream_t for_other_work() {
    if (unreported) std::rethrow_exception(std::exchange(unreported, nullptr));
    if (before_other_work) before_other_work();
    follows_kernel = false;
    return handle;
  }
};

}  // namespace shoal::cuda
