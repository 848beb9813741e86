#pragma once

// Launches DeepGEMM's sm90 kernels, whose package has no host code.

#include <cuda_runtime_api.h>

#include <vector>

#include "bench/gpu/peers/deep_gemm_kernels.h"

namespace shoal::bench::deep {

// Throws if no kernel was built for this shape or this GPU.
std::vector<Way> ways(cudaStream_t stream, const ProductShape& shape);

// scores[s, i] = the key's scale * the sum over heads of weight * relu(query . key).
struct IndexScores {
  int64_t sequences = 0;
  int64_t pages = 0;
  int64_t table_stride = 0;
  int64_t score_stride = 0;             // A multiple of kIndexSpan, since whole spans are written.
  const Fp8* queries = nullptr;         // [sequences, heads, width]
  const float* head_weights = nullptr;  // [sequences, heads]
  const Fp8* keys = nullptr;            // [pages, kIndexPage, width]
  const float* key_scales = nullptr;    // [pages, kIndexPage]
  const int32_t* lengths = nullptr;     // [sequences]
  const int32_t* page_table = nullptr;  // [sequences, table_stride]
  int32_t* schedule = nullptr;          // [kSms + 1, 2]
  float* scores = nullptr;              // [sequences, score_stride]
};

// Fills `schedule` from the lengths, once for all of a step's layers.
void plan(cudaStream_t stream, const IndexScores& op);
void run(cudaStream_t stream, const IndexScores& op);

}  // namespace shoal::bench::deep
