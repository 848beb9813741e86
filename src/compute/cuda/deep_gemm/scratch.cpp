#include "compute/cuda/deep_gemm/scratch.h"

#include "compute/cuda/deep_gemm/kernels.h"

namespace shoal::cuda::deep {
namespace {

// Up to here, our kernels give the weights wgmma's wide side and may split the inner dimension.
constexpr int64_t kFewRows = 64;
// With kMostK and kMostGroups, it keeps every count of a GEMM within 31 bits.
constexpr int64_t kMostN = 1 << 18;

bool has_whole_blocks(const MatrixLayout& weights, int64_t groups) {
  return weights.is_block_fp8() && weights.scale_rows == kFp8Block &&
         weights.columns % kFp8Block == 0 && weights.columns <= kMostK &&
         weights.rows / groups <= kMostN && weights.rows % 8 == 0;
}

}  // namespace

bool is_built_for(int multiprocessors) {
  return std::ranges::count(kSmCounts, multiprocessors) > 0;
}

bool suits(const MatrixLayout& weights, int64_t rows) {
  return rows > kFewRows && has_whole_blocks(weights, 1);
}

bool suits(const FfnShape& ffn, int64_t rows) {
  return rows > kFewRows && has_whole_blocks(gate_up_layout(ffn), ffn.count) &&
         has_whole_blocks(down_layout(ffn), ffn.count);
}

bool suits(const FfnShape& experts, const MoeWorkload& routing, int64_t rows, int64_t top_k,
           bool dispatched) {
  // An inbox has room for every choice that each token could have on this rank.
  const int64_t choices =
      dispatched ? ceil_div(rows, std::min(routing.top_k, routing.experts.count)) * routing.top_k
                 : rows * top_k;
  // Both blocks of a cluster must have a tile of the same rows.
  return suits(experts, ceil_div(choices, routing.routed_experts)) &&
         std::max(experts.count, routing.experts.count) <= kMostGroups &&
         experts.hidden % (int64_t{kGroupTile.cluster()} * kGroupTile.n) == 0;
}

bool suits_index(int64_t heads) { return std::ranges::count(kHeadCounts, heads) > 0; }

// It reads a sequence's keys again for each token, while ours shares them among four.
bool suits_index_call(int64_t page_keys, int64_t sequence_tokens) {
  return page_keys % kPageKeys == 0 && sequence_tokens == 1;
}

OperandScratch::OperandScratch(int64_t rows, int64_t columns) {
  codes = add_region(rows * columns);
  scales = add_region(4 * (columns / kFp8Block) * scale_stride(rows));
}

LinearScratch::LinearScratch(int64_t rows, int64_t columns)
    : input(rows, columns, WeightFormat::kBlockFp8) {
  add_region(input.bytes());
  scales = add_region(4 * (columns / kFp8Block) * scale_stride(rows));
}

GatedScratch::GatedScratch(const FfnShape& shape, int64_t rows) {
  activated = add_region(OperandScratch(rows, shape.width).bytes());
  input = add_region(OperandScratch(rows, shape.hidden).bytes());
  gate_up = add_region(4 * rows * shape.width);
}

ExpertScratch::ExpertScratch(const FfnShape& shape, int64_t tokens, int64_t top_k,
                             bool input_is_fp8) {
  const SortScratch sorted(tokens * top_k, shape.count, kGroupTile.m);
  rows = sorted.most_tiles * kGroupTile.m;
  const QuantizedScratch input(input_is_fp8 ? 0 : tokens, shape.hidden, shape.format);
  quantized = add_region(input.bytes());
  sort = add_region(sorted.bytes());
  ends = add_region(int64_t{4} * kMostGroups);
  const GatedScratch ffn(shape, rows);
  gated = add_region(std::max(ffn.bytes(), ffn.input + 2 * rows * shape.hidden));
  out = gated + ffn.input;
}

ScoreScratch::ScoreScratch(const Workload& workload)
    : rows(std::min<int64_t>(IndexScratch(workload).rows, kMostQueries)),
      keys(round_up(IndexScratch(workload).keys, kKeySpan)) {
  scores = add_region(4 * rows * keys);
  table = add_region(4 * rows * (keys / kPageKeys));
  lengths = add_region(4 * rows);
  schedule = add_region(int64_t{8} * (std::ranges::max(kSmCounts) + 1));
}

int64_t scratch_bytes(const Workload& workload, const DeepGemmUse& use) {
  if (workload.deterministic) return 0;
  int64_t bytes = 0;
  const auto fit = [&](const ScratchLayout& layout) { bytes = std::max(bytes, layout.bytes()); };
  const int64_t rows = std::min(workload.max_tokens, kRowsPerPass);
  for (const MatrixShape& shape : workload.matrices) {
    if (use.dense && suits(layout_of(shape), rows)) fit(LinearScratch(rows, shape.columns));
  }
  for (const FfnShape& shape : workload.dense_ffns) {
    if (use.dense && suits(shape, rows)) fit(GatedScratch(shape, rows));
  }
  for (const MoeWorkload& moe : workload.moe) {
    const MoeWorkload& routing = workload.moe[0];
    if (use.experts && suits(moe.experts, routing, moe.max_tokens, moe.top_k, false)) {
      fit(ExpertScratch(moe.experts, std::min(moe.max_tokens, kRowsPerPass), moe.top_k, false));
    }
    if (use.experts && suits(moe.experts, routing, moe.dispatched_rows, 1, true)) {
      fit(ExpertScratch(moe.experts, std::min(moe.dispatched_rows, kQuantizedRowsPerPass), 1,
                        true));
    }
  }
  for (const IndexWorkload& index : workload.index) {
    if (use.index && suits_index(index.heads)) fit(ScoreScratch(workload));
  }
  return bytes;
}

}  // namespace shoal::cuda::deep
