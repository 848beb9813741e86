// The emulator in the CUDA module's place: an 80 GiB GPU with EMULATED_MULTIPROCESSORS SMs.

#include "backend/cuda/cuda_device.h"
#include "backend/cuda/cuda_module.h"
#include "backend/cuda/sm90/requirements.h"
#include "base/arithmetic.h"
#include "cuda/emulator/emulated_gpu.h"

namespace shoal::cuda {
namespace {

std::unique_ptr<Device> open(int ordinal) {
  require_ordinal(ordinal, 1);
  return make_device(make_emulated_runtime(EMULATED_MULTIPROCESSORS));
}

CudaMemory memory(int ordinal) {
  require_ordinal(ordinal, 1);
  return {80 * kGiB, 80 * kGiB};
}

}  // namespace
}  // namespace shoal::cuda

extern "C" const shoal::CudaModule shoal_cuda_module{shoal::cuda::open, shoal::cuda::memory,
                                                     shoal::cuda::connect_devices};
