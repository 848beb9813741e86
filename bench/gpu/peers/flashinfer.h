#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace shoal::bench {

inline constexpr int kKeyWidth = 192;
inline constexpr int kValueWidth = 128;

// Causal attention of one prompt, in BF16.
struct PromptAttention {
  int tokens = 0;
  int heads = 0;
  float softmax_scale = 1;
  void* queries = nullptr;  // [tokens, heads, kKeyWidth]
  void* keys = nullptr;     // The same.
  void* values = nullptr;   // [tokens, heads, kValueWidth], with heads `value_stride` apart.
  int64_t value_stride = 0;
  void* out = nullptr;  // [tokens, heads, kValueWidth]
};

cudaError_t run_flashinfer(cudaStream_t stream, const PromptAttention& op);

}  // namespace shoal::bench
