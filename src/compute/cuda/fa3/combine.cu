#include "compute/cuda/fa3/templates.cuh"

void shoal::cuda::fa3::combine(Flash_fwd_params& params, cudaStream_t stream) {
  run_flash_fwd_combine<90, /*kBlockM=*/8, /*kBlockK=*/128, /*kLogMaxSplits=*/7, /*IsEvenK=*/false,
                        /*Varlen=*/true, cutlass::bfloat16_t, float>(params, stream,
                                                                     /*enable_pdl=*/false);
}
