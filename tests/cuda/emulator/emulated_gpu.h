#pragma once

// A Runtime that runs kernels on the host.

#include <memory>

#include "backend/cuda/runtime.h"

namespace shoal::cuda {

inline constexpr int kH100Multiprocessors = 132;

// Work waits in its queue until a fence needs it, as it may on a GPU. Each allocation ends at an
// unmapped page, and the host cannot touch device memory. `multiprocessors` steers the choice of
// tiles and key splits: with 1, small problems get the tiles of large ones.
std::unique_ptr<Runtime> make_emulated_runtime(int multiprocessors = kH100Multiprocessors);

}  // namespace shoal::cuda
