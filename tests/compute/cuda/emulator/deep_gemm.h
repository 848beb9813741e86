#pragma once

#include <cuda.h>

#include "compute/cuda/emulator/gpu.h"

namespace shoal::cuda::deep {

// cuTensorMapEncodeTiled, for the maps that only DeepGEMM's stand-ins read.
CUresult encode_for_stand_ins(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                              void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                              const cuuint32_t* box, CUtensorMapSwizzle swizzle);

// What a launch does, or nothing if `entry` is not DeepGEMM's.
Work stand_in_for(const void* entry, const cudaLaunchConfig_t& config, int cluster,
                  void** parameters);

}  // namespace shoal::cuda::deep
