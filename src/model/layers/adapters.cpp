#include "model/layers/adapters.h"

#include <algorithm>
#include <span>

#include "base/error.h"

namespace shoal {
namespace {

using Parts = std::span<const LowRank>;

Parts find(const Adapters& adapters, const void* weight) {
  const auto found = adapters.parts_of.find(weight);
  return found != adapters.parts_of.end() ? found->second : Parts();
}

void add(Ops& ops, Parts parts, AddLowRank op) {
  SHOAL_CHECK(std::ssize(parts) <= AddLowRank::kMostParts &&
              op.adapters.shape[0] == op.out.shape[0]);
  std::ranges::copy(parts, op.parts.begin());
  op.part_count = static_cast<int32_t>(parts.size());
  if (op.out.shape[0] > 0 && std::ranges::any_of(parts, [&](const LowRank& part) {
        return op.replaces || part.ranks.data != nullptr;
      }))
    ops.run(op);
}

// `in` has all that the gate's and up's AddLowRank needs but its output.
template <class Op>
void run_tapped(Ops& ops, Parts parts, const Activations<1>& room, AddLowRank in, Op op,
                const Activations<3>& out) {
  const int64_t tokens = out.shape[0];
  const int64_t each = out.shape[1];
  const int64_t rows = tokens * each;
  const int64_t width = op.weights->shape().width;
  SHOAL_CHECK(rows * width * Adapters::kTapWidths <= room.shape[0]);
  const auto tap = [&](int64_t widths_before, int64_t widths) {
    return Activations<2>(room.rows(widths_before * rows * width, 0).data, room.type,
                          {rows, widths * width});
  };
  const Activations<2> addends = tap(0, 2);
  op.taps = {in.adapters, addends, tap(2, 1), tap(3, 2)};
  const auto by_token = [&](const Activations<2>& all) {
    return Activations<3>(all.data, all.type, {tokens, each, all.shape[1]});
  };
  in.in = {op.in.data, op.in.type,
           Extents<3>{{op.in.shape[0], each, op.in.shape[1]}, {op.in.stride[0], 0, 1}}};
  in.out = by_token(addends);
  in.replaces = true;
  add(ops, parts.first(2), in);
  ops.run(op);
  add(ops, parts.subspan(2),
      {.in = by_token(op.taps.activated),
       .adapters = in.adapters,
       .out = out,
       .slots = in.slots,
       .first_slot = in.first_slot});
}

// kv_b_proj's factors with a matrix for each head: `down` whole, and these of each head's rows of
// `up`.
LowRank by_head(LowRank whole, const MlaUpShape& shape, int64_t first, int64_t count) {
  whole.up = whole.up.slice(3, first, count);
  whole.down.shape[0] = whole.up.shape[0] = shape.heads;
  whole.down.stride[0] = 0;
  whole.up.stride[0] = shape.nope + shape.value;
  return whole;
}

}  // namespace

void Adapters::run(Ops& ops, RowAdapters adapters, const Linear& op) const {
  ops.run(op);
  if (const Parts parts = find(*this, op.weight); !parts.empty())
    add(ops, parts,
        {.in = op.in.split_heads(1), .adapters = adapters, .out = op.out.split_heads(1)});
}

void Adapters::run(Ops& ops, RowAdapters adapters, FeedForward op) const {
  const Parts parts = find(*this, op.weights);
  if (parts.empty()) return ops.run(op);
  run_tapped(ops, parts, taps, {.adapters = adapters}, op, op.out.split_heads(1));
}

// Tokens may come to FP8 experts only as codes. So their adapters read those in every layout.
void Adapters::run(Ops& ops, RowAdapters adapters, RunExperts op) const {
  const Parts parts = find(*this, op.weights);
  op.taps = {};
  if (parts.empty()) return ops.run(op);
  const bool reads_codes = op.in.data == nullptr || has_fp8_codes(op.weights->shape().format);
  run_tapped(ops, parts, taps,
             {.adapters = adapters,
              .slots = op.slots,
              .first_slot = op.first_slot,
              .in_rows = op.in_rows,
              .rounded = reads_codes ? op.rounded : RoundedRows{}},
             op, op.out);
}

// It multiplies by the keys' rows transposed, so the two factors change places.
void Adapters::run(Ops& ops, RowAdapters adapters, const MlaAbsorb& op) const {
  ops.run(op);
  const MlaUpShape& shape = op.weights->shape();
  for (const LowRank& whole : find(*this, op.weights)) {
    LowRank keys = by_head(whole, shape, 0, shape.nope);
    std::swap(keys.down, keys.up);
    add(ops, {&keys, 1},
        {.in = op.query.slice(2, 0, shape.nope),
         .adapters = adapters,
         .out = op.out.slice(2, 0, shape.latent)});
  }
}

void Adapters::run(Ops& ops, RowAdapters adapters, const MlaValues& op) const {
  ops.run(op);
  const MlaUpShape& shape = op.weights->shape();
  for (const LowRank& whole : find(*this, op.weights)) {
    const LowRank values = by_head(whole, shape, shape.nope, shape.value);
    add(ops, {&values, 1}, {.in = op.in, .adapters = adapters, .out = op.out});
  }
}

void Adapters::run(Ops& ops, RowAdapters adapters, MlaPrefill op) const {
  for (const LowRank& whole : find(*this, op.weights)) {
    op.adapted = whole;
    op.adapters = adapters;
  }
  ops.run(op);
}

}  // namespace shoal
