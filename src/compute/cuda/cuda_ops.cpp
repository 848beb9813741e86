#include "compute/cuda/cuda_ops.h"

#include <string_view>

#include "base/error.h"
#include "compute/cuda/attention/attention.h"
#include "compute/cuda/attention/mla.h"
#include "compute/cuda/comm/node_sum.h"
#include "compute/cuda/gemm/gemm_ops.h"
#include "compute/cuda/moe/moe.h"
#include "compute/cuda/packed_weights.h"
#include "compute/cuda/recurrent/recurrent.h"
#include "compute/cuda/rows/rows.h"
#include "compute/cuda/sampling/sampling.h"
#include "compute/ops/fp8_cache.h"

namespace shoal::cuda {
namespace {

void require(const Queue& queue, bool holds, std::string_view rule) {
  if (holds) return;
  throw invalid(fmt::format("cannot run {} on CUDA: {}", queue.current_op().text(), rule),
                "use --device cpu");
}

template <int Rank>
bool holds_vectors(const void* data, const Extents<Rank>& extents, int64_t element_bytes) {
  if (data == nullptr) return true;
  auto offsets = reinterpret_cast<intptr_t>(data);
  for (int axis = 0; axis + 1 < Rank; ++axis) {
    if (extents.shape[axis] > 1) offsets |= extents.stride[axis] * element_bytes;
  }
  return offsets % 16 == 0 && extents.shape[Rank - 1] % 8 == 0;
}

template <class Byte, int Rank>
bool holds_vectors(const UntypedView<Byte, Rank>& view) {
  return (view.data == nullptr || view.type == DType::kBF16) && holds_vectors(view.data, view, 2);
}

template <class T, int Rank>
bool holds_vectors(const View<T, Rank>& view) {
  return holds_vectors(view.data, view, sizeof(T));
}

template <class... Views>
void require_vectors(const Queue& queue, const Views&... views) {
  require(queue, (holds_vectors(views) && ...),
          "activations must be BF16, in rows of a multiple of 8 values that start at multiples of "
          "16 bytes");
}

// `entry` gives the cache's shape, whether or not it is FP8.
void require_cache(const Queue& queue, const KvLayer& cache, const Fp8Entry& entry) {
  const bool is_fp8 = cache.type == DType::kFp8;
  require(queue,
          (is_fp8 || cache.type == DType::kBF16) &&
              cache.shape[2] == (is_fp8 ? entry.bytes() : entry.values()) &&
              holds_vectors(cache.data, cache, size_of(cache.type)),
          "the cache must be BF16 or FP8, with entries of the op's width");
}

bool is_rope_or_none(int64_t rope) { return rope == kMlaRope || rope == 0; }

void require_mla_cache(const Queue& queue, const KvLayer& cache, int64_t rope) {
  require(queue, is_rope_or_none(rope), "entries must be 512 wide, with 64 more rotated or none");
  require_cache(queue, cache, Fp8Entry::mla(kMlaLatent, rope));
}

void require_gqa_cache(const Queue& queue, const KvLayer& cache, int64_t width) {
  require(queue, is_gqa_width(width), "head_dim must be 64, 128 or 256");
  require_cache(queue, cache, Fp8Entry::gqa(kv_heads_of(cache, width), width));
}

void require_window_cache(const Queue& queue, const KvLayer& cache, int64_t width,
                          const RopeTable& rope) {
  require(queue, width == kWindowWidth && rope.shape[1] == kMlaRope,
          "entries must be 512 wide, with 64 values rotated");
  require_cache(queue, cache, Fp8Entry::mla(kWindowWidth - kMlaRope, kMlaRope));
}

void require_index_codes(const Queue& queue, const ConstActivations<3>& query,
                         const IndexCache& cache) {
  require(queue,
          query.type == DType::kFp8 && cache.keys.type == DType::kFp8 &&
              query.shape[1] <= kMaxIndexHeads && query.shape[2] == kIndexWidth,
          "the index must be FP8, with up to 64 heads of 128");
}

// Whether the heads of `out` are the runs of an input that `next` would have to round.
bool can_round_for(const Activations<3>& out, const Linear& next) {
  const auto [rows, heads, width] = out.shape;
  const Extents<2> joined{{rows, heads * width}, {out.stride[0], 1}};
  return has_fp8_codes(next.weight->shape().format) && !next.rounded.exist() &&
         rows <= kRowsPerPass && width % kFp8Block == 0 && out.stride[1] == width &&
         holds_vectors(next.in) && same_rows(next.in, {out.data, out.type, joined});
}

}  // namespace

// An op's label. If the library faults, it is what tells the user how to avoid that.
#define SHOAL_IN_FA3 " in FlashAttention-3, which --attention-backend shoal avoids"
// NOLINTNEXTLINE(bugprone-macro-parentheses): the literals are joined.
#define SHOAL_LABEL(in_library, text) ((in_library) ? text SHOAL_IN_FA3 : (text))
#define SHOAL_DEEP_GEMM_LABEL(library, flag, text) \
  ((library) != nullptr ? text " in DeepGEMM, which --" flag " shoal avoids" : (text))

void CudaOps::set_workload(const Workload& workload, bool fa3, const DeepGemmUse& deep_gemm) {
  attention_ = AttentionScratch(workload);
  index_ = IndexScratch(workload);
  delta_ = DeltaScratch(workload);
  if (!workload.moe.empty()) routing_ = workload.moe[0];  // Layers agree on their choices.
  queue_.power_of_two_scales = workload.power_of_two_scales;
  queue_.deterministic = workload.deterministic;
  if (fa3) fa3_.emplace(queue_, workload);
  if (deep::is_built_for(queue_.multiprocessors()) &&
      deep::scratch_bytes(workload, deep_gemm) > 0) {
    deep_gemm_.emplace(queue_, workload, deep_gemm);
  }
}

void CudaOps::run(const Embed& op) {
  queue_.leave_layers();
  if (op.table == nullptr) {
    queue_.begin_op("Embed ({} tokens, with no table)", op.tokens.shape[0]);
    return launch_embed(queue_, op);
  }
  const MatrixView& table = packed(op.table).matrix.view;
  queue_.begin_op("Embed ({} tokens, vocabulary {}, hidden {})", op.tokens.shape[0],
                  op.table->shape().rows(), table.layout.columns);
  require_vectors(queue_, op.residual);
  require(queue_, has_coded_panels(table.layout.format),
          "the table must be in one of GGUF's formats");
  launch_embed(queue_, op);
}

void CudaOps::run(const AddNorm& op) {
  const bool can_run =
      holds_vectors(op.residual) && holds_vectors(op.gain) && holds_vectors(op.out);
  const auto feeds = [&](const auto& held) { return can_run && same_rows(op.delta, held.out); };
  const auto combine = queue_.take_held<Combine>(feeds);
  const auto sum = queue_.take_held<NodeSum>(feeds);
  queue_.begin_op("AddNorm ({} tokens, hidden {})", op.residual.shape[0], op.residual.shape[1]);
  require_vectors(queue_, op.residual, op.delta, op.gain, op.out);
  if (combine) return launch_combine_and_norm(queue_, *combine, op);
  if (sum) return launch_node_sum(queue_, *sum, &op);
  launch_add_norm(queue_, op);
}

void CudaOps::run(const MixStreams& op) {
  queue_.begin_op("MixStreams ({} tokens, {} streams, hidden {})", op.residual.shape[0],
                  op.streams(), op.gain.shape[0]);
  require_vectors(queue_, op.residual, op.delta, op.apart, op.next.weight, op.gain, op.out);
  require(queue_, op.streams() == kStreams, "there must be 4 streams");
  launch_mix_streams(queue_, op);
}

void CudaOps::run(const MixSnapshots& op) {
  queue_.begin_op("MixSnapshots ({} tokens, {} snapshots, hidden {})", op.residual.shape[0],
                  op.count, op.gain.shape[0]);
  require_vectors(queue_, op.residual, op.delta, op.apart, op.snapshots, op.score_gain,
                  op.score_weight, op.gain, op.out, op.mixture);
  require(queue_, op.gain.shape[0] <= kMaxSnapshotWidth, "rows must be at most 8,192 wide");
  launch_mix_snapshots(queue_, op);
}

void CudaOps::run(const RmsNorm& op) {
  const auto [tokens, groups, width] = op.values.shape;
  queue_.begin_op("RmsNorm ({} tokens, {} groups of {})", tokens, groups, width);
  require_vectors(queue_, op.values, op.gain);
  require(queue_, groups == 1 || !op.rounded.exist(), "only whole rows are rounded to FP8");
  launch_rms_norm(queue_, op);
}

void CudaOps::run(const Gate& op) {
  const auto [tokens, groups, width] = op.values.shape;
  queue_.begin_op("Gate ({} tokens, {} groups of {})", tokens, groups, width);
  require_vectors(queue_, op.values, op.gain);
  if (op.gates.type != DType::kF32 || op.gates.shape[2] != 1) require_vectors(queue_, op.gates);
  queue_.hold<Gate>(op, [](Queue& queue, const Gate& held) { launch_gate(queue, held, {}); });
}

void CudaOps::run(const Linear& linear) {
  Linear op = linear;
  if (const auto values = queue_.take_held<MlaValues>(
          [&](const MlaValues& held) { return can_round_for(held.out, op); })) {
    op.rounded = rounded_input_of(queue_, op);
    run_mla_values(queue_, *values, op.rounded);
  } else if (const auto gate = queue_.take_held<Gate>(
                 [&](const Gate& held) { return can_round_for(held.values, op); })) {
    op.rounded = rounded_input_of(queue_, op);
    launch_gate(queue_, *gate, op.rounded);
  }
  deep::DeepGemmOps* library = deep_gemm_for(op);
  queue_.begin_op(
      SHOAL_DEEP_GEMM_LABEL(library, "fp8-gemm-backend", "Linear ({} tokens, {} in, {} out)"),
      op.in.shape[0], op.in.shape[1], op.out.shape[1]);
  require_vectors(queue_, op.in);
  require(queue_, op.out.type == DType::kBF16 || !has_fp8_codes(op.weight->shape().format),
          "FP8 weights give no FP32 output");
  run_linear(queue_, op, library);
}

void CudaOps::run(const AddLowRank& op) {
  queue_.begin_op("AddLowRank ({} tokens, {} in, {} out)", op.out.shape[0], op.in.shape[2],
                  op.out.shape[2]);
  require_vectors(queue_, op.in);
  for (const LowRank& part : std::span(op.parts).first(op.part_count))
    require_vectors(queue_, part.down);
  launch_add_low_rank(queue_, op);
}

void CudaOps::run(const FeedForward& op) {
  deep::DeepGemmOps* library = op.taps.exist() ? nullptr : deep_gemm_for(op);
  queue_.begin_op(SHOAL_DEEP_GEMM_LABEL(library, "fp8-gemm-backend",
                                        "FeedForward ({} tokens, hidden {}, width {})"),
                  op.in.shape[0], op.in.shape[1], op.weights->shape().width);
  require_vectors(queue_, op.in);
  run_feed_forward(queue_, op, library);
}

void CudaOps::run(const GatherRows& op) {
  const int64_t rows = op.indices.shape[0];
  queue_.begin_op("GatherRows ({} of {} rows, width {})", rows, op.in.shape[0], op.in.shape[1]);
  require_vectors(queue_, op.in, op.out);
  launch_copy_rows(queue_, one_head(op.in).as<BF16>(), op.indices.data,
                   one_head(op.out.rows(0, rows)).as<BF16>());
}

void CudaOps::run(const MergeRows& op) {
  const auto [tokens, width] = op.out.shape;
  queue_.begin_op("MergeRows ({} tokens, {} parts of {})", tokens, op.in.shape[1] / width, width);
  if (op.out.type != DType::kF32) require_vectors(queue_, op.in, op.out);
  launch_merge_rows(queue_, op);
}

void CudaOps::run(const MlaStore& op) {
  queue_.enter_layer(op.cache.data);
  queue_.begin_op("MlaStore ({} tokens, {} heads)", op.query.shape[0], op.query.shape[1]);
  require_vectors(queue_, op.query, op.compressed, op.gain);
  require_mla_cache(queue_, op.cache, op.rope.shape[1]);
  launch_mla_store(queue_, op);
}

void CudaOps::run(const MlaAbsorb& op) {
  queue_.begin_op("MlaAbsorb ({} tokens, {} heads)", op.query.shape[0], op.query.shape[1]);
  require_vectors(queue_, op.query, op.out);
  run_mla_absorb(queue_, op);
}

void CudaOps::run(const MlaDecode& op) {
  queue_.begin_op("MlaDecode ({} tokens of {} sequences, {} heads)", op.query.shape[0],
                  op.sequences.rows.shape[0], op.query.shape[1]);
  require_vectors(queue_, op.query, op.out);
  require_mla_cache(queue_, op.cache, op.query.shape[2] - kMlaLatent);
  run_mla_decode(queue_, op, attention_);
}

void CudaOps::run(const MlaValues& op) {
  queue_.begin_op("MlaValues ({} tokens, {} heads)", op.in.shape[0], op.in.shape[1]);
  require_vectors(queue_, op.in);
  queue_.hold<MlaValues>(
      op, [](Queue& queue, const MlaValues& held) { run_mla_values(queue, held, {}); });
}

void CudaOps::run(const MlaPrefill& op) {
  const bool in_library = fa3_ && fa3_->takes(op);
  queue_.begin_op(SHOAL_LABEL(in_library, "MlaPrefill ({} tokens, {} keys, {} heads)"),
                  op.query.shape[0], op.length, op.query.shape[1]);
  require_vectors(queue_, op.query, op.out);
  require_mla_cache(queue_, op.cache, kMlaRope);
  require(queue_, op.query.shape[2] == kMlaNope + kMlaRope && op.out.shape[2] == kMlaValue,
          "queries must be 192 wide and values 128");
  run_mla_prefill(queue_, op, attention_, in_library ? &*fa3_ : nullptr);
}

void CudaOps::run(const QkSquares& op) {
  queue_.begin_op("QkSquares ({} tokens, widths {} and {})", op.query.shape[0], op.query.shape[1],
                  op.key.shape[1]);
  require_vectors(queue_, op.query, op.key);
  launch_qk_squares(queue_, op);
}

void CudaOps::run(const QkNorm& op) {
  queue_.begin_op("QkNorm ({} tokens, widths {} and {})", op.query.shape[0], op.query.shape[1],
                  op.key.shape[1]);
  require_vectors(queue_, op.query, op.key, op.query_gain, op.key_gain);
  launch_qk_norm(queue_, op);
}

void CudaOps::run(const GqaStore& op) {
  const auto [tokens, heads, width] = op.query.shape;
  queue_.enter_layer(op.cache.data);
  queue_.begin_op("GqaStore ({} tokens, {} heads of {})", tokens, heads, width);
  require_vectors(queue_, op.query, op.key, op.value);
  require_gqa_cache(queue_, op.cache, width);
  require(queue_, is_gqa_rope(op.rope.shape[1]) && op.rope.shape[1] <= width,
          "RoPE must turn a power of two of a head's values, from 16");
  launch_gqa_store(queue_, op);
}

void CudaOps::run(const GqaAttention& op) {
  const auto [tokens, heads, width] = op.query.shape;
  const bool in_library = fa3_ && fa3_->takes(op);
  queue_.begin_op(SHOAL_LABEL(in_library, "GqaAttention ({} tokens of {} sequences, {} heads)"),
                  tokens, op.sequences.rows.shape[0], heads);
  require_vectors(queue_, op.query, op.out);
  require_gqa_cache(queue_, op.cache, width);
  if (in_library) return fa3_->run(op);
  launch_attention(queue_,
                   {.form = width == 64    ? AttentionForm::kGqa64
                            : width == 128 ? AttentionForm::kGqa128
                                           : AttentionForm::kGqa256,
                    .query = op.query.as<BF16>(),
                    .cache = op.cache,
                    .kv_heads = static_cast<int32_t>(kv_heads_of(op.cache, width)),
                    .sequences = op.sequences,
                    .softmax_scale = op.softmax_scale,
                    .out = op.out.as<BF16>()},
                   attention_);
}

void CudaOps::run(const WindowStore& op) {
  const auto [tokens, heads, width] = op.query.shape;
  queue_.enter_layer(op.window.data);
  queue_.begin_op("WindowStore ({} tokens, {} heads of {})", tokens, heads, width);
  require_vectors(queue_, op.query, op.key, op.gain);
  require_window_cache(queue_, op.window, width, op.rope);
  launch_window_store(queue_, op);
}

void CudaOps::run(const PoolKeys& op) {
  const int64_t width = op.gain.shape[0];
  queue_.begin_op("PoolKeys ({} tokens, groups of {}, width {})", op.values.shape[0], op.ratio(),
                  width);
  require_vectors(queue_, op.gain, op.unrotated);
  if (op.is_for_index()) {
    require(queue_, op.unrotated.data == nullptr, "an index's keys cannot be kept unrotated");
    require(queue_,
            op.index.keys.type == DType::kFp8 && width == kIndexWidth &&
                is_rope_or_none(op.rope.shape[1]),
            "the index must be FP8 and 128 wide, with 64 values rotated or none");
  } else {
    require_window_cache(queue_, op.cache, width, op.rope);
  }
  const bool in_slots = op.sequences.window_pages.data == nullptr;
  require(queue_, in_slots == (op.norm_bias.data != nullptr) && (!in_slots || op.is_for_index()),
          "states must be in slots just if the norm comes first, and then for an index");
  launch_pool_keys(queue_, op);
}

void CudaOps::run(const WindowAttention& op) {
  const auto [tokens, heads, width] = op.query.shape;
  queue_.begin_op("WindowAttention ({} tokens of {} sequences, {} heads)", tokens,
                  op.sequences.rows.shape[0], heads);
  const bool pools = op.pooled.data != nullptr;
  const KvLayer& entries = pools ? op.pooled : op.window;
  require_vectors(queue_, op.query, op.out);
  require_window_cache(queue_, op.window, width, op.rope);
  require_window_cache(queue_, entries, width, op.rope);
  require(queue_, entries.type == op.window.type, "both caches must have one type");
  const int64_t ratio = pools ? op.window.shape[1] / op.pooled.shape[1] : 0;
  launch_attention(
      queue_,
      {.form = AttentionForm::kWindow,
       .query = op.query.as<BF16>(),
       .cache = entries,
       .sequences = op.sequences,
       .selected = op.selected,
       .softmax_scale = op.softmax_scale,
       .out = op.out.as<BF16>(),
       .window = {op.window, static_cast<int32_t>(op.window_tokens), static_cast<int32_t>(ratio),
                  op.sinks.data, op.rope, op.tokens.data}},
      attention_);
}

void CudaOps::run(const IndexStore& op) {
  queue_.begin_op("IndexStore ({} tokens, {} heads)", op.query.shape[0], op.query.shape[1]);
  require_vectors(queue_, op.query, op.key, op.gain, op.bias);
  require_index_codes(queue_, op.query_codes, op.cache);
  require(queue_, is_rope_or_none(op.rope.shape[1]) && op.first_rotated % kMlaRope == 0,
          "the first 64 values must be rotated, or the last, or none");
  launch_index_store(queue_, op);
}

void CudaOps::run(const IndexSelect& op) {
  deep::DeepGemmOps* library = deep_gemm_for(op);
  queue_.begin_op(SHOAL_DEEP_GEMM_LABEL(library, "dsa-paged-mqa-logits-backend",
                                        "IndexSelect ({} tokens of {} sequences, top {})"),
                  op.selected.shape[0], op.sequences.rows.shape[0], op.selected.shape[1]);
  require_index_codes(queue_, op.query_codes, op.cache);
  require(queue_, index_.rows > 0, "the workload has no indexer");
  if (library != nullptr) return library->run(op);
  launch_index_select(queue_, op, index_);
}

void CudaOps::run(const ShortConv& op) {
  queue_.enter_layer(op.slots.data);
  queue_.begin_op("ShortConv ({} tokens of {} sequences, {} channels)", op.in.shape[0],
                  op.sequences.rows.shape[0], op.in.shape[1]);
  require_vectors(queue_, op.in, op.weight, op.slots, op.checkpoints, op.out);
  launch_short_conv(queue_, op);
}

void CudaOps::run(const DeltaRule& op) {
  const auto [tokens, heads, width] = op.value.shape;
  queue_.begin_op("DeltaRule ({} tokens of {} sequences, {} heads)", tokens,
                  op.sequences.rows.shape[0], heads);
  require_vectors(queue_, op.query, op.key, op.value, op.slots, op.checkpoints, op.out);
  if (op.decays.shape[2] > 1) require_vectors(queue_, op.decays, op.bias);
  require(queue_, width == kDeltaWidth && op.key.shape[2] == kDeltaWidth,
          "keys and values must be 128 wide");
  launch_delta_rule(queue_, op, delta_);
}

void CudaOps::run(const LookUpNgrams& op) {
  const auto [tokens, hashes, width] = op.out.shape;
  queue_.begin_op("LookUpNgrams ({} tokens, {} rows of {})", tokens, hashes, width);
  require_vectors(queue_, op.out);
  launch_look_up_ngrams(queue_, op);
}

void CudaOps::run(const AddNgrams& op) {
  queue_.begin_op("AddNgrams ({} tokens, hidden {})", op.value.shape[0], op.value.shape[1]);
  require_vectors(queue_, op.residual, op.keys, op.value, op.stream_gain, op.key_gain);
  launch_add_ngrams(queue_, op);
}

void CudaOps::run(const Route& op) {
  const auto [tokens, experts] = op.logits.shape;
  queue_.begin_op("Route ({} tokens, {} of {} experts)", tokens, op.slots.shape[1], experts);
  require(queue_, experts <= kMaxExperts && op.slots.shape[1] <= kMaxTopK,
          "there are too many experts");
  launch_route(queue_, op);
}

void CudaOps::run(const RunExperts& op) {
  deep::DeepGemmOps* library = op.taps.exist() ? nullptr : deep_gemm_for(op);
  queue_.begin_op(SHOAL_DEEP_GEMM_LABEL(library, "moe-runner-backend",
                                        "RunExperts ({} tokens, {} each of {} experts)"),
                  op.slots.shape[0], op.slots.shape[1], op.weights->shape().count);
  require_vectors(queue_, op.in);
  run_experts(queue_, op, routing_, library);
}

void CudaOps::run(const Combine& op) {
  const auto [tokens, hidden] = op.out.shape;
  queue_.begin_op("Combine ({} tokens, {} experts each, hidden {})", tokens, op.slots.shape[1],
                  hidden);
  require_vectors(queue_, op.rows, op.shared, op.out);
  queue_.hold(op, launch_combine);
}

void CudaOps::run(const Sample& op) {
  queue_.begin_op("Sample ({} rows, vocabulary {})", op.rows.shape[0], op.logits.shape[1]);
  launch_sample(queue_, op);
}

void CudaOps::run(const WidenLogits& op) {
  queue_.begin_op("WidenLogits ({} rows of {})", op.in.shape[0], op.in.shape[1]);
  launch_widen_logits(queue_, op);
}

void CudaOps::run(const AcceptDrafts& op) {
  queue_.begin_op("AcceptDrafts ({} rows, {} passes)", op.rows.shape[0], op.next_tokens.shape[0]);
  launch_accept_drafts(queue_, op);
}

void CudaOps::run(const Logprobs& op) {
  queue_.begin_op("Logprobs ({} rows, vocabulary {}, top {})", op.logits.shape[0],
                  op.logits.shape[1], op.top_tokens.shape[1]);
  launch_logprobs(queue_, op);
}

}  // namespace shoal::cuda
