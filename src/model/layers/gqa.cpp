// Grouped-query attention.

#include <algorithm>
#include <cmath>

#include "model/layers/kinds.h"

namespace shoal {
namespace {

constexpr int64_t kSharedNormKernels = 3;  // Its two halves, and the exchange between them.

class GqaSublayer final : public AttentionSublayer {
 public:
  GqaSublayer(const GqaSpec& spec, const WeightDeclarer& weights)
      : spec_(spec), layer_(weights.layer()), epsilon_(weights.model().norm_epsilon) {
    const TensorNames::Gqa& names = weights.model().names.gqa;
    const Layout& layout = weights.layout();
    const int64_t hidden = weights.model().hidden;
    const int64_t ways = layout.head_ways();
    const int64_t kv_ways = std::min(ways, spec.kv_heads);  // Past that, KV heads are replicated.
    own_ = {spec.heads / ways, spec.kv_heads / kv_ways, spec.head_dim, spec.unrotated};
    first_kv_head_ = layout.head_rank() * spec.kv_heads / ways;

    const std::vector<Projection> in{{names.query, spec.heads * query_stride(), ways},
                                     {names.key, spec.kv_heads * spec.head_dim, kv_ways},
                                     {names.value, spec.kv_heads * spec.head_dim, kv_ways}};
    in_ = weights.matrix(in, weights.attention_input());
    out_ = weights.attention_output(names.out, spec.heads * spec.head_dim, ways);
    if (spec.qkv_bias) in_bias_ = weights.biases(in);
    if (spec.out_bias) out_bias_ = weights.biases({{names.out, hidden}});
    if (layout.head_rank() > 0) out_bias_ = {};
    if (spec.qk_norm == QkNormSpan::kEachHead) {
      query_gain_ = weights.gain(names.query_norm, spec.head_dim);
      key_gain_ = weights.gain(names.key_norm, spec.head_dim);
    } else if (spec.qk_norm == QkNormSpan::kAllHeads) {
      query_gain_ = weights.gain_share({names.query_norm, spec.heads * spec.head_dim, ways});
      key_gain_ = weights.gain_share({names.key_norm, spec.kv_heads * spec.head_dim, kv_ways});
      own_.norm_ranks = ways;
    }
  }

  AttentionTraits traits() const override {
    return {
        .heads = own_.heads,
        .rope_width = own_.rope(),
        .extra_kernels = (own_.norm_ranks > 1 ? kSharedNormKernels : 0) + (spec_.gated ? 1 : 0)};
  }

  void declare_calls(const StepLimits& /*limits*/, Workload& workload) const override {
    add_call(workload.matrices, in_->shape());
    add_call(workload.matrices, out_->shape());
    add_call(workload.gqa, own_);
    if (spec_.gated) add_call(workload.gates, {own_.heads, own_.head_dim, GateFunction::kSigmoid});
    if (spec_.qk_norm != QkNormSpan::kEachHead) return;
    add_call(workload.norms, {own_.heads, own_.head_dim});
    add_call(workload.norms, {own_.kv_heads, own_.head_dim});
  }

  void declare_buffers(SharedBuffers& buffers) override {
    projected_ = buffers.rows("projected", in_->shape().rows());
    attended_ = buffers.rows("attended", own_.heads * own_.head_dim);
    if (own_.norm_ranks == 0) return;
    place(squares_, buffers.named("squares"), {own_.norm_ranks * buffers.limits().tokens * 2});
  }

  // The parts are each key head, then each value head, and for FP8 their scales likewise.
  std::vector<CacheArray> cache_arrays(const Workload& workload,
                                       const Sizing& sizing) const override {
    const Fp8Entry entry = Fp8Entry::gqa(own_.kv_heads, own_.head_dim);
    CacheArray array = kv_array(entry, workload, sizing);
    const auto id_of = [&](int64_t vector) {
      return vector / own_.kv_heads * spec_.kv_heads + first_kv_head_ + vector % own_.kv_heads;
    };
    const int64_t bytes = own_.head_dim * size_of(array.type);
    for (int64_t vector = 0; vector < entry.vectors; ++vector)
      array.parts.push_back({id_of(vector), vector * bytes, bytes});
    for (int64_t vector = 0; workload.fp8_cache && vector < entry.vectors; ++vector)
      array.parts.push_back({~id_of(vector), entry.scale_offset(vector, 0), 4 * entry.runs()});
    return {array};
  }

  void attend(const Pass& pass) const override {
    const KvLayer& cache = pass.kv.layers[layer_][0];
    const auto projected = pass.live(projected_);
    for (const Pass& part : pass.own_parts()) {
      part.apply(Linear{part.live(pass.space.normed), in_.get(), in_bias_, part.live(projected_),
                        part.live(pass.space.rounded)});
    }
    pass.comm.gather_context(projected);
    const auto query = part_of_queries(pass, 0);
    const int64_t kv_width = own_.kv_heads * own_.head_dim;
    const auto keys_and_values = projected.slice(1, own_.heads * query_stride(), 2 * kv_width);
    const auto key = keys_and_values.slice(1, 0, kv_width).split_heads(own_.kv_heads);
    const auto value = keys_and_values.slice(1, kv_width, kv_width).split_heads(own_.kv_heads);
    if (spec_.qk_norm == QkNormSpan::kEachHead) {
      pass.ops.run(RmsNorm{query, query_gain_, epsilon_});
      pass.ops.run(RmsNorm{key, key_gain_, epsilon_});
    } else if (spec_.qk_norm == QkNormSpan::kAllHeads) {
      norm_all_heads(pass, projected);
    }
    pass.ops.run(GqaStore{pass.tokens, query, key, value, pass.tables.rope[layer_], cache});

    const auto scale = static_cast<float>(1 / std::sqrt(own_.head_dim));
    const auto out = attended_.split_heads(own_.heads);
    for (const AttentionRun& run : pass.attending_runs()) {
      pass.ops.run(GqaAttention{run.of(query), cache, run.sequences, scale, run.of(out)});
    }
  }

  void project(const Pass& pass) const override {
    if (spec_.gated) {
      pass.ops.run(Gate{pass.live(attended_).split_heads(own_.heads), part_of_queries(pass, 1),
                        GateFunction::kSigmoid});
    }
    pass.apply(Linear{pass.live(attended_), out_.get(), out_bias_, pass.live(pass.space.delta)});
  }

 private:
  int64_t query_stride() const { return (spec_.gated ? 2 : 1) * spec_.head_dim; }
  // The queries, or as part 1 their gates.
  Activations<3> part_of_queries(const Pass& pass, int64_t part) const {
    const auto heads = pass.live(projected_).slice(1, 0, own_.heads * query_stride());
    return heads.split_heads(own_.heads).slice(2, part * own_.head_dim, own_.head_dim);
  }

  // Every rank adds the same sums in the same order, so no bit depends on the batch.
  void norm_all_heads(const Pass& pass, const Activations<2>& projected) const {
    const auto query = projected.slice(1, 0, own_.heads * own_.head_dim);
    const auto key = projected.slice(1, query.shape[1], own_.kv_heads * own_.head_dim);
    const View<float, 3> squares{squares_.data, {own_.norm_ranks, projected.shape[0], 2}};
    pass.ops.run(QkSquares{query, key, squares[pass.comm.layout().head_rank()]});
    pass.comm.gather_attention(squares);
    pass.ops.run(QkNorm{query, key, squares, query_gain_, key_gain_, epsilon_});
  }

  GqaSpec spec_;
  int64_t layer_;
  float epsilon_;
  GqaWorkload own_;  // This rank's heads.
  int64_t first_kv_head_ = 0;

  std::unique_ptr<Matrix> in_;  // Stacked: queries, keys, values.
  Vector in_bias_;
  Vector query_gain_;
  Vector key_gain_;
  std::unique_ptr<Matrix> out_;
  Vector out_bias_;  // Only with the first heads, since the outputs are added.

  Activations<2> projected_;
  Activations<2> attended_;  // [tokens, heads * head_dim]
  View<float, 1> squares_;   // Room for QkNorm's.
};

}  // namespace

Sources sources_of(const GqaSpec& /*spec*/, const ModelConfig& /*model*/, int64_t /*layer*/) {
  return {.has_full_pages = true};
}

void add_needs(const GqaSpec& /*spec*/, CacheNeeds& needs) { needs.homes_need_heads = true; }

void check_split(const GqaSpec& spec, SplitCheck& check) {
  const int64_t ways = check.attention_ways();
  if (check.heads("attention", spec.heads) &&
      check.heads("KV", spec.kv_heads, /*may_replicate=*/true) &&
      check.attention_width("an attention projection", spec.heads * spec.head_dim, ways)) {
    check.attention_width("a KV projection", spec.kv_heads * spec.head_dim,
                          std::min(ways, spec.kv_heads));
  }
}

std::unique_ptr<AttentionSublayer> declare_sublayer(const GqaSpec& spec,
                                                    const WeightDeclarer& weights) {
  SHOAL_CHECK(!spec.gated || spec.qk_norm != QkNormSpan::kAllHeads);
  return std::make_unique<GqaSublayer>(spec, weights);
}

}  // namespace shoal
