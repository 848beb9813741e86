#pragma once

#include "compute/cuda/driver/stream.h"
#include "compute/cuda/runtime.h"

namespace shoal::cuda {

// On the driver's virtual memory management. `stream` must outlive it.
std::unique_ptr<Arena> open_arena(Stream& stream);

}  // namespace shoal::cuda
