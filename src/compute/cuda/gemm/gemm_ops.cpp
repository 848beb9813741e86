#include "compute/cuda/gemm/gemm_ops.h"

#include <algorithm>

#include "compute/cuda/gemm/gemm.h"
#include "compute/cuda/moe/moe.h"
#include "compute/cuda/packed_weights.h"
#include "compute/cuda/rows/rows.h"
#include "compute/cuda/sm90/gemm/choice.h"

namespace shoal::cuda {
namespace {

template <class Pass>
void in_passes(int64_t rows, const Pass& pass, int64_t most = kRowsPerPass) {
  for (int64_t first = 0; first < rows; first += most) pass(first, std::min(most, rows - first));
}

Activations<3> codes_of(const RoundedRows& rounded) {
  return one_head(
      Activations<2>(reinterpret_cast<std::byte*>(rounded.codes.data), DType::kFp8, rounded.codes));
}

// For a dense GEMM.
void cut_dense(const Queue& queue, Gemm& gemm) {
  const MatrixLayout& weights = gemm.weights.layout;
  const int64_t rows = gemm.out.shape[0];
  const int multiprocessors = queue.usable_multiprocessors();
  if (queue.forced_cut != nullptr) {
    gemm.cut = *queue.forced_cut;
  } else if (const CodedLayout* coded = gemm.weights.coded) {
    gemm.cut = choose_cut(gemm_size(rows, *coded, !queue.deterministic), multiprocessors);
  } else if (queue.deterministic) {
    gemm.cut = choose_fixed_cut(rows, weights, multiprocessors);
  } else {
    gemm.cut = choose_cut({rows, weights.rows, steps_of(weights), 1, true}, multiprocessors);
  }
}

// Runs `gemm` on `in`. FP8 weights take `rounded`, which is made at `scratch` if it is null.
void multiply(Queue& queue, Gemm gemm, const ConstActivations<2>& in, RoundedRows rounded,
              std::byte* scratch) {
  if (gemm.weights.layout.is_fp8()) {
    if (!rounded.exist()) {
      rounded = quantized_scratch(scratch, in);
      launch_quantize(queue, in.as<BF16>(), nullptr, rounded);
    }
    gemm.in = codes_of(rounded);
    gemm.in_scales = rounded.scales.data;
  } else {
    gemm.in = one_head(in);
  }
  launch_gemm(queue, gemm);
}

// The two GEMMs of a gated FFN, with one row of `activated` for each row of `out`.
struct FfnGemms {
  FfnGemms(const PackedFfns& ffns, std::byte* scratch, const FfnScratch& layout,
           const Activations<2>& out)
      : quantized(scratch + layout.quantized),
        activated(scratch + layout.activated, DType::kBF16, {out.shape[0], ffns.shape().width}),
        gate_up{.weights = ffns.gate_up.view,
                .group_rows = 2 * ffns.shape().width,
                .gated = true,
                .glu = ffns.shape().glu,
                .out = one_head(activated)},
        down{.weights = ffns.down.view, .group_rows = ffns.shape().hidden, .out = one_head(out)} {
    if (down.weights.layout.is_fp8()) {
      gate_up.rounded = quantized_scratch(scratch + layout.rounded, activated);
    }
  }

  void run(Queue& queue, const ConstActivations<2>& in, const RoundedRows& rounded,
           const FfnTaps& taps, int64_t rows_each) const {
    if (taps.exist()) {
      activate_apart(queue, in, rounded,
                     {taps, activated.as<BF16>(), down.out_rows, gate_up.live_rows, rows_each});
    } else {
      multiply(queue, gate_up, in, rounded, quantized);
    }
    multiply(queue, down, activated, gate_up.rounded, nullptr);
  }

  // Adapters add to the gate and up before they are joined, so the GEMM cannot do that.
  void activate_apart(Queue& queue, const ConstActivations<2>& in, const RoundedRows& rounded,
                      const TappedGlu& join) const {
    Gemm plain = gate_up;
    plain.gated = false;
    plain.rounded = {};
    plain.out = one_head(join.taps.spare);
    multiply(queue, plain, in, rounded, quantized);
    launch_tapped_glu(queue, join, gate_up.glu);
    if (gate_up.rounded.exist()) launch_quantize(queue, join.out, join.live_rows, gate_up.rounded);
  }

  std::byte* quantized;
  Activations<2> activated;
  Gemm gate_up;
  Gemm down;
};

// The host never learns how many rows an expert has. A kernel sorts the pairs and lists the tiles,
// and both GEMMs' blocks work through that list. The first gathers its rows by token, and the
// second scatters its rows by pair, so no permuted copy is made.
void group_pairs(Queue& queue, const RunExperts& op, const FfnScratch& layout, FfnGemms& ffn) {
  const SortedPairs groups =
      launch_sort_pairs(queue, op, ffn.gate_up.cut.tile.rows, queue.scratch(layout) + layout.sort);
  ffn.gate_up.row_tiles = ffn.down.row_tiles = groups.tiles;
  ffn.gate_up.live_tiles = ffn.down.live_tiles = groups.live_tiles;
  ffn.gate_up.live_rows = groups.live_pairs;
  ffn.gate_up.in_rows = groups.tokens;
  ffn.down.out_rows = groups.pairs;
}

void run_expert_pass(Queue& queue, const RunExperts& op, const MoeWorkload& routing) {
  const FfnShape& shape = op.weights->shape();
  const auto [rows, top_k] = op.slots.shape;
  const bool dispatched = op.in_rows.data != nullptr;
  const FfnScratch layout(shape, rows, top_k, op.in.data == nullptr);
  FfnGemms ffn(packed(op.weights), queue.scratch(layout), layout,
               {op.out.data, DType::kBF16, {rows * top_k, shape.hidden}});
  if (rows == 1 && !dispatched && top_k <= kMaxTopK && !op.taps.exist()) {
    ffn.gate_up.cut = choose_cut(gate_up_size(1, shape, top_k, !queue.deterministic),
                                 queue.usable_multiprocessors());
    ffn.down.cut = {kSmallTile};
    ffn.gate_up.lone =
        ffn.down.lone = {op.slots.data, op.first_slot, static_cast<int32_t>(shape.count)};
    ffn.gate_up.lone.shares_input = true;
  } else {
    // An inbox has room for every choice that each token could have on this rank.
    const int64_t room = dispatched ? std::min(routing.top_k, shape.count) : 1;
    const int64_t tokens = op.routed_tokens > 0 ? op.routed_tokens : ceil_div(rows, room);
    ffn.gate_up.cut = ffn.down.cut =
        choose_expert_cut(shape, tokens, dispatched ? routing.top_k : top_k, routing.routed_experts,
                          queue.usable_multiprocessors());
    group_pairs(queue, op, layout, ffn);
  }
  ffn.run(queue, op.in, op.rounded, op.taps, top_k);
}

}  // namespace

RoundedRows quantized_scratch(std::byte* scratch, const ConstActivations<2>& like) {
  const auto [rows, columns] = like.shape;
  const QuantizedScratch layout(rows, columns, WeightFormat::kBlockFp8);
  return {{region<Fp8>(scratch, layout.values), like.shape},
          {region<float>(scratch, layout.scales), {rows, ceil_div(columns, kFp8Block)}}};
}

RoundedRows rounded_input_of(const Queue& queue, const Linear& op) {
  const auto [rows, columns] = op.in.shape;
  return quantized_scratch(queue.scratch(QuantizedScratch(rows, columns, WeightFormat::kBlockFp8)),
                           op.in);
}

void run_linear(Queue& queue, const Linear& op, deep::DeepGemmOps* library) {
  const MatrixView& weights = packed(op.weight).matrix.view;
  in_passes(op.in.shape[0], [&](int64_t first, int64_t rows) {
    if (library != nullptr) {
      return library->run(Linear{op.in.rows(first, rows),
                                 op.weight,
                                 {},
                                 op.out.rows(first, rows),
                                 op.rounded.rows(first, rows)});
    }
    Gemm gemm{.weights = weights, .bias = op.bias.data, .out = one_head(op.out.rows(first, rows))};
    cut_dense(queue, gemm);
    multiply(
        queue, gemm, op.in.rows(first, rows), op.rounded.rows(first, rows),
        queue.scratch(QuantizedScratch(rows, weights.layout.columns, op.weight->shape().format)));
  });
}

void run_feed_forward(Queue& queue, const FeedForward& op, deep::DeepGemmOps* library) {
  const FfnShape& shape = op.weights->shape();
  in_passes(op.in.shape[0], [&](int64_t first, int64_t rows) {
    if (library != nullptr) {
      return library->run(FeedForward{op.in.rows(first, rows), op.weights, op.out.rows(first, rows),
                                      op.rounded.rows(first, rows)});
    }
    const FfnScratch layout(shape, rows, 1);
    FfnGemms ffn(packed(op.weights), queue.scratch(layout), layout, op.out.rows(first, rows));
    cut_dense(queue, ffn.gate_up);
    cut_dense(queue, ffn.down);
    ffn.run(queue, op.in.rows(first, rows), op.rounded.rows(first, rows),
            op.taps.of_tokens(first, rows, 1), 1);
  });
}

void run_experts(Queue& queue, const RunExperts& op, const MoeWorkload& routing,
                 deep::DeepGemmOps* library) {
  const bool shares_rows = op.in_rows.data != nullptr;
  SHOAL_CHECK(!shares_rows || !has_fp8_codes(op.weights->shape().format) || op.rounded.exist(),
              "rows that tokens share must come in the experts' format");
  const auto pass = [&](int64_t first, int64_t rows) {
    RunExperts part = op;
    part.slots = op.slots.rows(first, rows);
    part.out = op.out.rows(first, rows);
    part.taps = op.taps.of_tokens(first, rows, op.slots.shape[1]);
    if (shares_rows) {
      part.in_rows = op.in_rows.rows(first, rows);
      part.routed_tokens = ceil_div(op.routed_tokens * rows, op.slots.shape[0]);
    } else {
      if (op.in.data != nullptr) part.in = op.in.rows(first, rows);
      part.rounded = op.rounded.rows(first, rows);
    }
    if (library != nullptr) return library->run(part);
    run_expert_pass(queue, part, routing);
  };
  in_passes(op.slots.shape[0], pass, op.in.data == nullptr ? kQuantizedRowsPerPass : kRowsPerPass);
}

}  // namespace shoal::cuda
