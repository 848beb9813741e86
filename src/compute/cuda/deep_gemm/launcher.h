#pragma once

// Launches DeepGEMM's sm90 kernels, whose package has no host code. The benchmark uses it too.

#include <cuda.h>

#include <functional>

#include "compute/cuda/deep_gemm/tiling.h"

namespace shoal::cuda::deep {

struct GemmKernel {
  GemmBuild build;
  const void* entry = nullptr;
};

// out[row, :] = weights[the row's group] * in[row, :]. Rows start at multiples of 16 bytes.
struct GemmCall {
  int64_t groups = 1;
  int64_t rows = 0;  // Of all groups, with the gaps between them.
  int64_t n = 0;
  int64_t k = 0;
  const void* in = nullptr;
  int64_t in_stride = 0;
  const float* in_scales = nullptr;      // [k / 128, scale_stride(rows)], or one such for each slab
  const std::byte* weights = nullptr;    // [groups, n, k]
  const float* weight_scales = nullptr;  // [groups, n / 128, k / 128]
  const int32_t* layout = nullptr;       // The form's list.
  BF16* out = nullptr;
  int64_t out_stride = 0;
};

struct IndexKernels {
  int sms = 0;
  int heads = 0;
  const void* schedule = nullptr;
  const void* scores = nullptr;
};

// scores[q, i] = the key's scale * the sum over heads of weight * relu(query . key).
struct IndexCall {
  int64_t queries = 0;  // At most kMostQueries.
  int64_t pages = 0;
  int64_t weight_stride = 0;
  int64_t table_stride = 0;
  int64_t score_stride = 0;             // A multiple of kKeySpan, since whole spans are written.
  const Fp8* query_codes = nullptr;     // [queries, heads, width]
  const float* head_weights = nullptr;  // [queries, weight_stride]
  const Fp8* keys = nullptr;            // [pages, kPageKeys, width]
  const float* key_scales = nullptr;    // [pages, kPageKeys]
  const int32_t* lengths = nullptr;     // [queries], none of them 0
  const int32_t* page_table = nullptr;  // [queries, table_stride]
  int32_t* schedule = nullptr;          // [sms + 1, 2]
  float* scores = nullptr;              // [queries, score_stride]
};

// Each kernel waits for the one before it, so it may be a dependent launch.
struct KernelLaunch {
  const void* entry = nullptr;
  int blocks = 1;
  int threads = 0;
  int shared_bytes = 0;  // The same in every launch of an entry.
  int cluster = 1;
  void** parameters = nullptr;
};

// Failures throw an Error.
struct Launcher {
  decltype(&cuTensorMapEncodeTiled) encode = nullptr;
  std::function<void(const KernelLaunch&)> launch;

  void multiply(const GemmKernel& kernel, const GemmCall& call) const;
  // Fills the call's schedule from its lengths.
  void schedule(const IndexKernels& kernels, const IndexCall& call) const;
  void score(const IndexKernels& kernels, const IndexCall& call) const;
};

}  // namespace shoal::cuda::deep
