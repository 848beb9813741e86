#pragma once

// The ops that are made of GEMMs.

#include "compute/cuda/deep_gemm/deep_gemm_ops.h"
#include "compute/cuda/queue.h"
#include "compute/ops/dense_ops.h"
#include "compute/ops/moe_ops.h"

namespace shoal::cuda {

// If `library` is given, it runs each pass of rows.
void run_linear(Queue& queue, const Linear& op, deep::DeepGemmOps* library);
void run_feed_forward(Queue& queue, const FeedForward& op, deep::DeepGemmOps* library);
// `routing` tells how many rows each expert may expect.
void run_experts(Queue& queue, const RunExperts& op, const MoeWorkload& routing,
                 deep::DeepGemmOps* library);

// The QuantizedScratch at `scratch`, for rows `like` these.
RoundedRows quantized_scratch(std::byte* scratch, const ConstActivations<2>& like);
// Room in the scratch for the op before `op` to leave its input in FP8. It must be one pass.
RoundedRows rounded_input_of(const Queue& queue, const Linear& op);

}  // namespace shoal::cuda
