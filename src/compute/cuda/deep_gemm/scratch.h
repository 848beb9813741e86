#pragma once

// Which shapes DeepGEMM takes, and the scratch that they need. The memory plan calls these too.

#include "compute/cuda/cuda_sizing.h"

namespace shoal::cuda::deep {

bool is_built_for(int multiprocessors);

bool suits(const MatrixLayout& weights, int64_t rows);
bool suits(const FfnShape& ffn, int64_t rows);
// `routing` tells how many of `rows` rows an expert may expect. They are tokens with `top_k`
// choices each, or if `dispatched` the room in an inbox.
bool suits(const FfnShape& experts, const MoeWorkload& routing, int64_t rows, int64_t top_k,
           bool dispatched);
bool suits_index(int64_t heads);
bool suits_index_call(int64_t page_keys, int64_t sequence_tokens);

// FP8 rows, with their scales transposed.
struct OperandScratch : ScratchLayout {
  OperandScratch(int64_t rows, int64_t columns);
  int64_t codes = 0;   // Fp8 [rows, columns]
  int64_t scales = 0;  // float [columns / 128, scale_stride(rows)]
};

// The op before may have left the input in our own form, at the start.
struct LinearScratch : ScratchLayout {
  LinearScratch(int64_t rows, int64_t columns);
  QuantizedScratch input;
  int64_t scales = 0;  // As in OperandScratch.
};

struct GatedScratch : ScratchLayout {
  GatedScratch(const FfnShape& shape, int64_t rows);
  int64_t activated = 0;  // An OperandScratch. It comes first, as all the rest is then free.
  int64_t input = 0;      // An OperandScratch
  int64_t gate_up = 0;    // BF16 [rows, 2 * width]
};

// One pass of `tokens` tokens. Each expert's rows start at a multiple of a tile's.
struct ExpertScratch : ScratchLayout {
  ExpertScratch(const FfnShape& shape, int64_t tokens, int64_t top_k, bool input_is_fp8);
  int64_t rows = 0;
  int64_t quantized = 0;  // These two are as in FfnScratch.
  int64_t sort = 0;
  int64_t ends = 0;   // int32 [kMostGroups]
  int64_t gated = 0;  // A GatedScratch
  int64_t out = 0;    // BF16 [rows, hidden], over that one's `input` and `gate_up`
};

// One pass of tokens.
struct ScoreScratch : ScratchLayout {
  explicit ScoreScratch(const Workload& workload);
  int64_t rows = 0;
  int64_t keys = 0;
  int64_t scores = 0;    // float [rows, keys]
  int64_t table = 0;     // int32 [rows, keys / 64]
  int64_t lengths = 0;   // int32 [rows]
  int64_t schedule = 0;  // int32 [SMs + 1, 2]
};

// It is 0 if the library would get none of these calls.
int64_t scratch_bytes(const Workload& workload, const DeepGemmUse& use);

}  // namespace shoal::cuda::deep
