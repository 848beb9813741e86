#pragma once

// FlashAttention-3's own launchers, one for each form that is built. They throw an Error. The
// emulator has stand-ins for them. This header is also compiled as C++17.

#include <cuda_runtime_api.h>
#include <flash.h>

namespace shoal::cuda::fa3 {

// Causal, for sequences of any lengths in pages, with heads of 128.
void gqa(Flash_fwd_params& params, cudaStream_t stream);
// Causal, for one sequence whose keys are 192 wide, and its values 128.
void mla_prefill(Flash_fwd_params& params, cudaStream_t stream);

void check(cudaError_t status);

}  // namespace shoal::cuda::fa3
