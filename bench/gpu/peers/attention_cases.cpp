#include <stdexcept>

#include "bench/gpu/peers/cases.h"
#include "bench/gpu/peers/checks.h"
#include "bench/gpu/peers/cold_product.h"
#include "bench/gpu/peers/deep_gemm.h"
#include "bench/gpu/peers/flashinfer.h"

namespace shoal::bench {

std::vector<PeerTime> time_deep_gemm(const IndexCase& work) {
  if (work.heads != deep::kIndexHeads || work.width != deep::kKeyWidth ||
      work.page_size != deep::kPageKeys) {
    throw std::runtime_error("deep_gemm_kernels.cu has no kernel for this shape");
  }
  const int64_t sequences = std::ssize(work.lengths);
  const int64_t longest = std::ranges::max(work.lengths);
  const int64_t table_stride = ceil_div(longest, work.page_size);
  // The sequences' pages alternate, as ours do.
  std::vector<int32_t> table(sequences * table_stride);
  int32_t pages = 0;
  for (int64_t page = 0; page < table_stride; ++page) {
    for (int64_t i = 0; i < sequences; ++i) {
      if (page * work.page_size < work.lengths[i]) table[i * table_stride + page] = pages++;
    }
  }
  const int64_t entries = pages * work.page_size;
  const int64_t copies = copies_to_stay_cold(entries * (work.width + 4));
  const int64_t score_stride = round_up(longest, deep::kKeySpan);

  Stream stream;
  const Fp8* keys = random_array<Fp8>(stream, copies * entries * work.width);
  const float* scales = random_array<float>(stream, copies * entries, {0.5F, 1.5F});
  deep::IndexCall op{
      .queries = sequences,
      .pages = pages,
      .weight_stride = work.heads,
      .table_stride = table_stride,
      .score_stride = score_stride,
      .query_codes = random_array<Fp8>(stream, sequences * work.heads * work.width),
      .head_weights = random_array<float>(stream, sequences * work.heads),
      .lengths = stream.upload(std::vector<int32_t>(work.lengths.begin(), work.lengths.end())),
      .page_table = stream.upload(table),
      .schedule = stream.allocate<int32_t>(int64_t{2} * (deep::kSms + 1)),
      .scores = stream.allocate<float>(sequences * score_stride)};
  deep::plan(stream.handle(), op);
  const auto seconds = stream.time(copies, [&](int64_t copy) {
    op.keys = keys + copy * entries * work.width;
    op.key_scales = scales + copy * entries;
    deep::run(stream.handle(), op);
  });
  check_scores(stream, op);
  return {{"scores only", "", seconds}};
}

std::vector<PeerTime> time_flashinfer(const PrefillCase& work) {
  constexpr int64_t kLatent = 512;
  constexpr int64_t kRope = 64;
  constexpr int64_t kExpanded = kKeyWidth - kRope + kValueWidth;
  const int64_t rows = work.tokens * work.heads;
  const ProductShape shape{Form::kFp8, 1, work.tokens, work.heads * kExpanded, kLatent};
  Stream stream;
  ColdProduct expansion(stream, shape, 1);
  expansion.choose(deep::ways(stream.handle(), shape));
  BF16* expanded = expansion.at(0).out;
  const BF16* rope = random_array<BF16>(stream, work.tokens * kRope);
  BF16* keys = stream.allocate<BF16>(rows * kKeyWidth);
  const PromptAttention op{.tokens = static_cast<int>(work.tokens),
                           .heads = static_cast<int>(work.heads),
                           .softmax_scale = work.softmax_scale,
                           .queries = random_array<BF16>(stream, rows * kKeyWidth),
                           .keys = keys,
                           .values = expanded + kExpanded - kValueWidth,
                           .value_stride = kExpanded,
                           .out = stream.allocate<BF16>(rows * kValueWidth)};
  const auto attend = [&](int64_t /*copy*/) {
    check_cuda(run_flashinfer(stream.handle(), op), "launching attention");
  };
  expansion.spoil();
  const auto whole = stream.time(1, [&](int64_t copy) {
    expansion.round();
    expansion.multiply(copy);
    join_keys(stream.handle(), expanded, rope, work.tokens, work.heads, keys);
    attend(copy);
  });
  expansion.check();
  check_attention(stream, op, expanded, rope);
  return {{"", "", whole}, {"attention alone", "", stream.time(1, attend)}};
}

}  // namespace shoal::bench
