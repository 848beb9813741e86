#include <cmath>

#include "compute/conformance/scenarios.h"
#include "compute/conformance/suite.h"

namespace shoal::conformance {
namespace {

constexpr int64_t kSlots = 3;

ConstActivations<4> random_factor(Rig& rig, Random& random, const Shape<4>& shape, int64_t terms) {
  const std::vector<float> values = random.normals(shape[0] * shape[1] * shape[2] * shape[3],
                                                   1 / std::sqrt(static_cast<float>(terms)));
  const KvLayer rows = rig.cache({shape[0] * shape[1], shape[2], shape[3]}, values);
  return {rows.data, rows.type, shape};
}

// Two parts with a gap between them, which must stay.
Results low_rank(Rig& rig, int64_t tokens, int64_t groups, int64_t columns, int64_t rank,
                 bool in_fp32) {
  Random random(1);
  const Shape<3> shape{tokens, groups, 1100};
  const std::vector<float> before = random.normals(tokens * groups * shape[2]);
  AddLowRank op{.in = rig.activations<3>({tokens, groups, columns},
                                         random.normals(tokens * groups * columns)),
                .adapters = random_adapters(rig, random, tokens),
                .parts = {random_low_rank(rig, random, {groups, 5, columns}, rank),
                          random_low_rank(rig, random, {groups, 1091, columns}, rank)},
                .part_count = 2,
                .out = in_fp32 ? rig.floats<3>(shape, before) : rig.activations<3>(shape, before)};
  op.parts[1].first_row = 9;
  rig.run(op);
  return {rig.read("out", op.out, summing(columns + rank))};
}

void low_rank_adds_each_rows_own_adapter(Trial& trial) {
  for (const auto [tokens, groups, columns, rank] :
       {Shape<4>{1, 1, 8, 1}, {7, 3, 296, 19}, {40, 1, 64, 8}}) {
    for (const bool in_fp32 : {false, true}) {
      trial.describe(
          fmt::format("{} x {} x {}, rank {}, FP32 {}", tokens, groups, columns, rank, in_fp32));
      trial.expect_like_reference(workload_of(tokens), [&](Rig& rig) {
        return low_rank(rig, tokens, groups, columns, rank, in_fp32);
      });
    }
  }
}

void taps_let_adapters_into_ffns_of_every_kind(Trial& trial) {
  for (const WeightFormat format :
       {WeightFormat::kBF16, WeightFormat::kBlockFp8, WeightFormat::kMxfp4, WeightFormat::kNvfp4,
        WeightFormat::kQ4K}) {
    for (const auto [tokens, top_k] : {Shape<2>{1, 2}, {9, 0}, {70, 2}}) {
      trial.describe(fmt::format("{}, {} tokens, top {}", format_name(format), tokens, top_k));
      const FfnShape shape{top_k > 0 ? 3 : 1, 256, 256, format};
      Workload workload = workload_of(tokens);
      workload.dense_ffns = {shape};
      if (top_k > 0) workload.moe = {{shape, 5, top_k, tokens}};
      trial.expect_like_reference(
          workload, [&](Rig& rig) { return adapted_ffns(rig, shape, tokens, top_k, 4); });
    }
  }
}

}  // namespace

LowRank random_low_rank(Rig& rig, Random& random, const Shape<3>& matrices_rows_columns,
                        int64_t rank) {
  const auto [matrices, rows, columns] = matrices_rows_columns;
  const auto most = static_cast<int32_t>(rank);
  return {random_factor(rig, random, {matrices, kSlots, rank, columns}, columns),
          random_factor(rig, random, {matrices, kSlots, rank, rows}, rank),
          {rig.list<int32_t>({0, (most + 1) / 2, most}).data, {kSlots, 1}}};
}

// The first has the largest rank.
RowAdapters random_adapters(Rig& rig, Random& random, int64_t tokens) {
  std::vector<StepToken> rows(tokens, {.adapter = kSlots});
  for (StepToken& row : std::span(rows).subspan(1)) row.adapter = random.below(kSlots + 1);
  return adapters_of(rig.list(rows));
}

Results adapted_ffns(Rig& rig, const FfnShape& shape, int64_t tokens, int64_t top_k, int64_t rank) {
  Random random(2);
  const Ffns* weights = rig.random_weights(shape, random);
  const auto [count, hidden, width] = std::tuple(shape.count, shape.hidden, shape.width);
  const int64_t each = std::max<int64_t>(top_k, 1);
  const Activations<2> in = rig.activations<2>({tokens, hidden}, random.normals(tokens * hidden));
  const auto dense = [&](int64_t columns, std::span<const float> values = {}) {
    return rig.activations<3>({tokens, each, columns}, values, Strides::kDense);
  };
  const auto flat = [&](const Activations<3>& rows) {
    return Activations<2>(rows.data, rows.type, {tokens * each, rows.shape[2]});
  };
  const Activations<3> addends = dense(2 * width);
  const Activations<3> activated = dense(width);
  const Activations<3> out = dense(hidden, random.normals(tokens * each * hidden));
  const FfnTaps taps{random_adapters(rig, random, tokens), flat(addends), flat(activated),
                     flat(dense(2 * width))};
  std::vector<int32_t> chosen(tokens * top_k);
  for (int64_t i = 0; i < tokens * top_k; ++i)
    chosen[i] = static_cast<int32_t>((i + 1) % (count + 2));

  AddLowRank op{.in = {in.data, in.type, Extents<3>{{tokens, each, hidden}, {in.stride[0], 0, 1}}},
                .adapters = taps.adapters,
                .parts = {random_low_rank(rig, random, {count, width, hidden}, rank),
                          random_low_rank(rig, random, {count, width, hidden}, rank)},
                .part_count = 2,
                .out = addends,
                .replaces = true,
                .first_slot = 1};
  op.parts[1].first_row = width;
  if (top_k > 0) op.slots = {rig.list(chosen).data, {tokens, top_k}};
  rig.run(op);
  if (top_k > 0) {
    rig.run(RunExperts{.in = in,
                       .slots = op.slots,
                       .weights = weights,
                       .first_slot = 1,
                       .out = out,
                       .taps = taps});
  } else {
    rig.run(FeedForward{.in = in, .weights = weights, .out = flat(out), .taps = taps});
  }
  op.in = activated;
  op.parts = {random_low_rank(rig, random, {count, hidden, width}, rank)};
  op.part_count = 1;
  op.out = out;
  op.replaces = false;
  rig.run(op);
  // The gate's and up's outputs and their addends are each stored, and so is the sum before the
  // last.
  const Precision& precision = rig.precision();
  return {rig.read("out", out, precision.ffn(shape) + 6 * rounding(precision.activation))};
}

std::vector<Case> low_rank_cases() {
  return {SHOAL_CASE(low_rank_adds_each_rows_own_adapter),
          SHOAL_CASE(taps_let_adapters_into_ffns_of_every_kind)};
}

}  // namespace shoal::conformance
