#pragma once

// The library's templates, made to throw where they would call exit().

#include <cuda_check.h>

#include "compute/cuda/fa3/launchers.h"

#undef CHECK_CUDA
#define CHECK_CUDA(call) ::shoal::cuda::fa3::check(call)

#include <flash_fwd_launch_template.h>

namespace shoal::cuda::fa3 {

// Pages are read with cp.async, which takes any page size and reads nothing past a sequence's end.
template <int KeyWidth, int ValueWidth, bool Paged>
void attend(Flash_fwd_params& params, cudaStream_t stream) {
  using Element = cutlass::bfloat16_t;
  cudaGetLastError();  // Or the library would take an old one for its own.
  run_flash_fwd<90, KeyWidth, ValueWidth, /*ClusterM=*/1, Element, Element, /*Is_causal=*/true,
                /*Is_local=*/false, /*Has_softcap=*/false, /*Varlen=*/Paged,
                /*PagedKVNonTMA=*/Paged, /*AppendKV=*/false, /*HasQv=*/false, /*PackGQA=*/Paged,
                /*Split=*/false, /*V_colmajor=*/false>(params, stream);
}

}  // namespace shoal::cuda::fa3
