#pragma once

// Where the CPU back end keeps its weights and scratch. The memory plan and the device both read
// it, so they cannot disagree. Sizes are the same for every instruction set.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "compute/ops/sizing.h"
#include "compute/ops/view.h"

namespace shoal::cpu {

inline constexpr std::array kKernelFormats{
    WeightFormat::kBF16,  WeightFormat::kBlockFp8, WeightFormat::kInt8,   WeightFormat::kInt4,
    WeightFormat::kMxfp4, WeightFormat::kNvfp4,    WeightFormat::kRowFp8, WeightFormat::kTileFp8};
inline constexpr FormatList kFormatList{"CPU", kKernelFormats,
                                        "add --quantization w8a8_int8, or use --device reference"};

// A matrix is stored as panels of 64 rows, and a GEMM reads a panel in blocks of 128 columns.
// So an FP8 block has one scale.
inline constexpr int64_t kPanelRows = 64;
inline constexpr int64_t kBlockColumns = kFp8Block;

inline constexpr int64_t kBatchRows = 256;  // Input rows that share one pass over a panel.
inline constexpr int64_t kWaveRows = 1024;  // Input rows that are staged at once.

inline constexpr int64_t kTileKeys = kBlockColumns;  // Keys that one softmax piece covers.
inline constexpr int64_t kQueryRows = 128;           // Queries that share one pass over a tile.
inline constexpr int64_t kWindowTiles = 16;          // Tiles that MlaPrefill expands at once.
inline constexpr int64_t kIndexRows = 32;            // Tokens whose index scores are held at once.

constexpr int64_t panel_elements(int64_t columns) { return kPanelRows * round_up(columns, 2); }

constexpr int64_t matrix_elements(int64_t rows, int64_t columns) {
  return ceil_div(rows, kPanelRows) * panel_elements(columns);
}

// An integer or FP4 panel is a run of groups. Each has its rows' scales, and then their codes.
constexpr int64_t group_bytes(WeightFormat format) {
  return kPanelRows * (bytes_per_scale(format) + group_columns(format) * bits_of(format) / 8);
}

constexpr int64_t panel_bytes(int64_t columns, WeightFormat format) {
  return has_short_groups(format) ? ceil_div(columns, group_columns(format)) * group_bytes(format)
                                  : panel_elements(columns) * bits_of(format) / 8;
}

// The columns that a GEMM sums before it scales them, and the rows that then share a scale.
constexpr GroupShape block_shape(WeightFormat format) {
  if (!has_fp8_codes(format)) return {kPanelRows, kBlockColumns};
  const GroupShape group = format_row(format).group;
  return {has_row_scales(format) ? kPanelRows : std::min(group.rows, kPanelRows),
          std::min(group.columns, kBlockColumns)};
}

// A panel's FP32 scales. FP8 has one for each row, or else for each block's top and then, if they
// differ, its bottom. NVFP4 has its factor.
constexpr int64_t panel_scale_count(int64_t columns, WeightFormat format) {
  if (!has_fp8_codes(format)) return has_factor(format) ? 1 : 0;
  if (has_row_scales(format)) return kPanelRows;
  const GroupShape block = block_shape(format);
  return ceil_div(columns, block.columns) * (kPanelRows / block.rows);
}

// Its panels, and then their FP32 scales. Throws an Error for a format with no kernels.
int64_t matrix_bytes(int64_t rows, int64_t columns, WeightFormat format);

// Each head is a matrix of its own, and W_UK is also transposed. So heads become BF16 unless they
// are whole blocks of FP8.
// Integer heads have 8 bits, since W_UK must be rounded again when it is transposed.
WeightFormat head_format(const MlaUpShape& shape);

// A softmax over some keys: the largest score, and the sum of exp(score - max).
struct SoftmaxState {
  float max;
  float sum;
};

// Attention of up to kQueryRows queries over one tile.
struct TileResult {
  std::span<SoftmaxState> states;  // [queries]
  std::span<float> values;         // [queries, value width in whole panels], not yet normalised
};

// Up to kTileKeys cache entries, as matrices.
struct TilePanels {
  std::span<BF16> keys;    // [keys, key width]
  std::span<BF16> values;  // [value width, keys]
};

// For one head of DeltaRule.
struct DeltaScratch {
  std::span<float> state;    // [key width, value width]
  std::span<float> entries;  // [kStateBlock, log width]
  std::span<float> factors;  // [kStateBlock + 1, key width]
};

struct WorkerScratch {
  std::span<float> sums;           // [kBatchRows, 2 * kPanelRows], or [index heads, kPanelRows]
  std::span<float> operands;       // Up to kQueryRows queries, latents or rows of one head.
  std::span<float> probabilities;  // [kQueryRows, kTileKeys]
  std::span<float> row;      // One cache entry, or one token's routing scores or merged residual.
  std::span<BF16> expanded;  // [kTileKeys, nope + rope + value]
  std::span<BF16> widened;   // Up to kTileKeys FP8 entries of one head, or index keys.
  TilePanels tile;           // Only one panel of each.
  TileResult result;
  DeltaScratch delta;
};

// Each is [vocab].
struct SamplerScratch {
  std::span<float> logits;
  std::span<float> weights;
  std::span<float> scores;
  std::span<int32_t> counts;  // Zero between rows.
};

struct Scratch {
  // With null memory only `bytes` is of use.
  static Scratch lay_out(const Workload& workload, int threads, std::byte* memory);

  int64_t bytes = 0;
  std::span<float> inputs;            // A wave's operands.
  std::span<float> gated;             // A wave's silu(gate) * up, as operands.
  std::span<int64_t> expert_ends;     // [experts]
  std::span<int64_t> expert_choices;  // [tokens * top_k], sorted by expert
  std::span<SoftmaxState> states;     // [tokens, heads]
  std::vector<TileResult> results;    // For the tiles of a sequence that threads share.
  std::vector<TilePanels> window;     // [some heads, kWindowTiles]
  std::span<float> index_queries;     // [kIndexRows] operands of [index heads, width]
  View<float, 2> index_scores;        // [up to kIndexRows, the most keys, in whole panels]
  View<float, 2> pooled;              // [tokens, width]: normed values, then ended groups' means
  View<float, 2> stream_logits;       // [tokens, a hyper-connection's rows]
  std::vector<WorkerScratch> workers;
  std::vector<SamplerScratch> samplers;
};

}  // namespace shoal::cpu
