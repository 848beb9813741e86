#include "compute/cuda/fa3/templates.cuh"

void shoal::cuda::fa3::gqa(Flash_fwd_params& params, cudaStream_t stream) {
  attend<128, 128, true>(params, stream);
}
