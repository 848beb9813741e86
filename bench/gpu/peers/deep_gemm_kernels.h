#pragma once

// The benchmark's own instances of DeepGEMM's templates, which have N and K compiled in.

#include <vector>

#include "bench/gpu/peers/product.h"
#include "compute/cuda/deep_gemm/launcher.h"

namespace shoal::bench::deep {

using namespace cuda::deep;

inline constexpr int kSms = 132;
inline constexpr int kIndexHeads = 64;

struct ShapedKernel {
  ProductShape shape;  // The tile was picked for these rows.
  GemmKernel kernel;
};

// For each shape, DeepGEMM's own pick comes first.
std::vector<ShapedKernel> gemm_kernels();
IndexKernels index_kernels();

}  // namespace shoal::bench::deep
