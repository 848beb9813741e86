#include <flashinfer/attention/hopper/default_params.cuh>
#include <flashinfer/attention/hopper/prefill_sm90.cuh>
#include <flashinfer/attention/hopper/variants.cuh>

#include "bench/gpu/peers/flashinfer.h"

namespace shoal::bench {

cudaError_t run_flashinfer(cudaStream_t stream, const PromptAttention& op) {
  using Value = cutlass::bfloat16_t;
  flashinfer::SinglePrefillParams<Value, Value, Value> params{};
  params.q_ptr = static_cast<Value*>(op.queries);
  params.k_ptr = static_cast<Value*>(op.keys);
  params.v_ptr = static_cast<Value*>(op.values);
  params.o_ptr = static_cast<Value*>(op.out);
  params.additional_params.sm_scale = op.softmax_scale;
  params.q_stride_h = params.k_stride_h = kKeyWidth;
  params.v_stride_h = op.value_stride;
  params.o_stride_h = kValueWidth;
  params.q_stride_n = params.k_stride_n = op.heads * params.q_stride_h;
  params.v_stride_n = op.heads * params.v_stride_h;
  params.o_stride_n = op.heads * params.o_stride_h;
  params.qo_len = params.kv_len = op.tokens;
  params.num_qo_heads = params.num_kv_heads = op.heads;
  params.group_size = 1;
  params.window_left = -1;
  params.causal = true;
  return flashinfer::SinglePrefillWithKVCacheDispatched<
      kKeyWidth, kValueWidth, flashinfer::MaskMode::kCausal, false, flashinfer::StandardAttention>(
      params, stream);
}

}  // namespace shoal::bench
