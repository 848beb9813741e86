#pragma once

// DeepGEMM as a peer, through the product's launcher.

#include <cuda_runtime_api.h>

#include <vector>

#include "bench/gpu/peers/deep_gemm_kernels.h"

namespace shoal::bench::deep {

// Throws if no kernel was built for this shape or this GPU.
std::vector<Way> ways(cudaStream_t stream, const ProductShape& shape);

// Fills `schedule` from the lengths, once for all of a step's layers.
void plan(cudaStream_t stream, const IndexCall& op);
void run(cudaStream_t stream, const IndexCall& op);

}  // namespace shoal::bench::deep
