#pragma once

// FlashAttention-3's own launchers, one for each form that is built. They throw an Error. The
// emulator has stand-ins for them. This header is also compiled as C++17.

#include <cuda_runtime_api.h>
#include <flash.h>

namespace shoal::cuda::fa3 {

// These two are causal, take sequences of any lengths from pages, and may split their keys.
void mla_decode(Flash_fwd_params& params, cudaStream_t stream);  // Widths 64 and 512, with `qv`.
void gqa(Flash_fwd_params& params, cudaStream_t stream);         // Width 128.
// Merges those splits, of which there are at most 128.
void combine(Flash_fwd_params& params, cudaStream_t stream);
// Causal, for one sequence whose keys are 192 wide, and its values 128.
void mla_prefill(Flash_fwd_params& params, cudaStream_t stream);

void check(cudaError_t status);

}  // namespace shoal::cuda::fa3
