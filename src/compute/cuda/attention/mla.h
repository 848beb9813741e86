#pragma once

// The MLA ops that take several kernels. If kv_b_proj is FP8, it is widened to BF16 on its way into
// shared memory, so neither form of attention rounds its queries or the cache to FP8.

#include "compute/cuda/fa3/fa3_attention.h"
#include "compute/cuda/queue.h"
#include "compute/ops/attention_ops.h"
#include "compute/ops/dense_ops.h"

namespace shoal::cuda {

void run_mla_absorb(Queue& queue, const MlaAbsorb& op);
void run_mla_decode(Queue& queue, const MlaDecode& op, const AttentionScratch& layout);
void run_mla_values(Queue& queue, const MlaValues& op, const RoundedRows& rounded);  // As in Gemm.
// `library` attends, unless it is null.
void run_mla_prefill(Queue& queue, const MlaPrefill& op, const AttentionScratch& layout,
                     Fa3Attention* library);

}  // namespace shoal::cuda
