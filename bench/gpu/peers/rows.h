#pragma once

// The small kernels that the libraries need around them.

#include <cuda_runtime_api.h>

#include "bench/gpu/peers/product.h"

namespace shoal::bench {

struct Spread {
  float least = -1;
  float most = 1;
  // Each 128 values are also multiplied by 0.5 to 1.5, so that a misplaced scale shows.
  bool uneven = false;
};

// Evenly spread values, which differ from one call to the next.
void fill_randomly(cudaStream_t stream, void* array, DType type, int64_t count, Spread spread = {});

// in: [rows, columns]. The columns are a multiple of 512.
void round_rows(cudaStream_t stream, const BF16* in, const RoundedInput& out);
// in: [rows, 2, columns], the gates and then the values.
void round_swiglu(cudaStream_t stream, const BF16* in, const RoundedInput& out);

// keys[token, head] = the first 128 of expanded[token, head, 256], and then rope[token, 64].
void join_keys(cudaStream_t stream, const BF16* expanded, const BF16* rope, int64_t tokens,
               int64_t heads, BF16* keys);

}  // namespace shoal::bench
