// What FlashAttention-3's launchers call.

#include <cuda.h>

#include "compute/cuda/driver/driver.h"
#include "compute/cuda/fa3/launchers.h"

void shoal::cuda::fa3::check(cudaError_t status) {
  check_cuda(status, "launching FlashAttention-3");
}

// The module does not link to the driver, and does not export these.
// NOLINTBEGIN(readability-identifier-naming): the driver's names.
extern "C" CUresult cuTensorMapEncodeTiled(
    CUtensorMap* tensorMap, CUtensorMapDataType tensorDataType, cuuint32_t tensorRank,
    void* globalAddress, const cuuint64_t* globalDim, const cuuint64_t* globalStrides,
    const cuuint32_t* boxDim, const cuuint32_t* elementStrides, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion l2Promotion,
    CUtensorMapFloatOOBfill oobFill) {
  static const auto kEncode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      shoal::cuda::driver_function("cuTensorMapEncodeTiled"));
  return kEncode(tensorMap, tensorDataType, tensorRank, globalAddress, globalDim, globalStrides,
                 boxDim, elementStrides, interleave, swizzle, l2Promotion, oobFill);
}

extern "C" CUresult cuDriverGetVersion(int* driverVersion) {
  *driverVersion = shoal::cuda::driver_version();
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-identifier-naming)
