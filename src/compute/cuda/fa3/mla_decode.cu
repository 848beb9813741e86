#include "compute/cuda/fa3/templates.cuh"

void shoal::cuda::fa3::mla_decode(Flash_fwd_params& params, cudaStream_t stream) {
  attend<64, 512, true, true>(params, stream);
}
