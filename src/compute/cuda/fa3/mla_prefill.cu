#include "compute/cuda/fa3/templates.cuh"

void shoal::cuda::fa3::mla_prefill(Flash_fwd_params& params, cudaStream_t stream) {
  attend<192, 128, false>(params, stream);
}
