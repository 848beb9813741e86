#include "compute/cuda/attention/mla.h"

#include <algorithm>

#include "base/error.h"
#include "compute/cuda/attention/attention.h"
#include "compute/cuda/gemm/gemm.h"
#include "compute/cuda/packed_weights.h"
#include "compute/cuda/rows/rows.h"
#include "compute/cuda/sm90/attention/tiling.h"
#include "compute/cuda/sm90/gemm/choice.h"

namespace shoal::cuda {
namespace {

constexpr int64_t kHeadRows = kMlaNope + kMlaValue;

void multiply(Queue& queue, Gemm gemm) {
  const auto [rows, heads, width] = gemm.out.shape;
  gemm.cut =
      choose_cut({rows, width, steps_of(gemm.weights.layout), heads}, queue.multiprocessors());
  launch_gemm(queue, gemm);
}

}  // namespace

void run_mla_absorb(Queue& queue, const MlaAbsorb& op) {
  const int64_t nope = op.weights->shape().nope;
  const int64_t rope = op.query.shape[2] - nope;
  multiply(queue, {.in = op.query.slice(2, 0, nope),
                   .weights = packed(op.weights).absorb.view,
                   .group_rows = kMlaLatent,
                   .out = op.out.slice(2, 0, kMlaLatent),
                   .copied_from = op.query.slice(2, nope, rope).as<BF16>(),
                   .copied_to = op.out.slice(2, kMlaLatent, rope).as<BF16>()});
}

// In a sparse prefill, each of a sequence's tokens would widen the FP8 keys that it chose. So they
// are widened once, ahead. That is exact, and changes no bits.
void run_mla_decode(Queue& queue, const MlaDecode& op, const AttentionScratch& layout) {
  const int64_t width = op.query.shape[2];
  Attention call{
      .form = width > kMlaLatent ? AttentionForm::kMlaAbsorbed : AttentionForm::kMlaUnrotated,
      .query = op.query.as<BF16>(),
      .cache = op.cache,
      .sequences = op.sequences,
      .selected = op.selected,
      .key_group = static_cast<int32_t>(op.group),
      .softmax_scale = op.softmax_scale,
      .out = op.out.as<BF16>()};
  const int64_t count = op.sequences.rows.shape[0];
  if (op.selected.data != nullptr && op.cache.type == DType::kFp8 &&
      op.sequences.max_tokens >= kWideningTokens && count <= layout.max_sequences) {
    std::byte* scratch = queue.scratch(layout);
    auto* lists = region<Sequence>(scratch, layout.sequences);
    const SortedSequences sorted{lists, lists + count};
    launch_widen_sequences(queue, call,
                           {{region<BF16>(scratch, layout.widened), {layout.max_length, width}},
                            region<int32_t>(scratch, layout.slots)},
                           sorted);
    Attention copied = call;
    copied.cache = KvLayer(scratch + layout.widened, DType::kBF16, {layout.max_length, 1, width});
    copied.sequences.rows.data = sorted.copied;
    copied.sequences.pages = {region<PageId>(scratch, layout.slots), std::array{layout.max_length}};
    launch_attention(queue, copied, layout);
    call.sequences.rows.data = sorted.left;
    call.mostly_empty = true;
  }
  launch_attention(queue, call, layout);
}

void run_mla_values(Queue& queue, const MlaValues& op, const RoundedRows& rounded) {
  const MlaUpShape& shape = op.weights->shape();
  multiply(queue, {.in = op.in,
                   .weights = packed(op.weights).expand.view,
                   .first_row = shape.nope,
                   .group_rows = shape.nope + shape.value,
                   .out = op.out,
                   .rounded = rounded});
}

// A long prefix is tiled by heads, not by keys: each pass expands every key for as many heads as
// fit. So nothing is carried between passes, and their number changes no sum.
void run_mla_prefill(Queue& queue, const MlaPrefill& op, const AttentionScratch& layout,
                     Fa3Attention* library) {
  if (op.length > layout.max_length) {
    throw failure(fmt::format("{} is longer than the {} keys reserved for",
                              queue.current_op().text(), layout.max_length),
                  "include this call's shape in the workload");
  }
  std::byte* scratch = queue.scratch(layout);
  const View<int32_t, 1> slots(region<int32_t>(scratch, layout.slots), std::array{op.length});
  // The sequence's entries, as a BF16 cache whose pages hold one each.
  KvLayer entries(op.cache.data, DType::kBF16,
                  {op.cache.shape[0] * op.cache.shape[1], 1, kMlaLatent + kMlaRope});
  if (op.cache.type == DType::kFp8) {
    SHOAL_CHECK(layout.widened > 0, "the workload has no FP8 cache");
    entries.data = scratch + layout.widened;
    launch_widen_entries(queue, op.cache, op.pages.data,
                         {{entries.as<BF16>().data, {op.length, entries.shape[2]}}, slots.data});
  } else {
    launch_list_slots(queue, op.pages.data, op.cache.shape[1], slots);
  }
  const View<const PageId, 1> pages(reinterpret_cast<const PageId*>(slots.data), slots);

  const int64_t tokens = op.query.shape[0];
  const int64_t all_heads = op.query.shape[1];
  const int64_t rows = library != nullptr ? library->key_rows() : layout.expanded_rows;
  const int64_t passes = ceil_div(all_heads, rows / op.length);
  const int64_t heads_per_pass = ceil_div(all_heads, passes);
  for (int64_t first = 0; first < all_heads; first += heads_per_pass) {
    const int64_t heads = std::min(heads_per_pass, all_heads - first);
    const Activations<3> expanded(scratch + layout.expanded, DType::kBF16,
                                  {op.length, 1, heads * kHeadRows});
    multiply(queue, {.in = entries.slice(2, 0, kMlaLatent),
                     .in_rows = slots.data,
                     .weights = packed(op.weights).expand.view,
                     .first_row = first * kHeadRows,
                     .out = expanded});
    if (op.adapters.data != nullptr) {
      LowRank part = op.adapted;
      part.up = part.up.slice(3, first * kHeadRows, heads * kHeadRows);
      launch_add_low_rank(queue,
                          {.in = entries.slice(2, 0, kMlaLatent),
                           .adapters = {op.adapters.data, Extents<2>{{op.length, 1}, {0, 1}}},
                           .parts = {part},
                           .part_count = 1,
                           .out = expanded,
                           .in_rows = slots});
    }
    if (library != nullptr) {
      library->run({op.query.slice(1, first, heads).as<BF16>(),
                    {expanded.as<BF16>().data, {op.length, heads, kHeadRows}},
                    entries.as<BF16>(),
                    slots.data,
                    op.softmax_scale,
                    op.out.slice(1, first, heads).as<BF16>()});
      continue;
    }
    launch_attention(queue,
                     {.form = AttentionForm::kMlaExpanded,
                      .query = op.query.slice(1, first, heads).as<BF16>(),
                      .cache = entries,
                      .kv_heads = static_cast<int32_t>(heads),
                      .sequences = {{nullptr, std::array<int64_t, 1>{1}}, pages, tokens},
                      .only = {.tokens = static_cast<int32_t>(tokens),
                               .length = static_cast<int32_t>(op.length)},
                      .expanded = expanded.as<BF16>().data,
                      .softmax_scale = op.softmax_scale,
                      .out = op.out.slice(1, first, heads).as<BF16>()},
                     layout);
  }
}

}  // namespace shoal::cuda
