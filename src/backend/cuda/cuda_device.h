#pragma once

#include <memory>

#include "backend/cuda/runtime.h"
#include "ops/device.h"

namespace shoal::cuda {

// The whole back end, on the GPU that `runtime` stands for.
std::unique_ptr<Device> make_device(std::unique_ptr<Runtime> runtime);

}  // namespace shoal::cuda
