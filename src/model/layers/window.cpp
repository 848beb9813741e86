// Attention over a window of tokens, and over pooled entries for the rest.

#include <cmath>

#include "model/layers/indexer.h"
#include "model/layers/key_pooler.h"
#include "model/layers/kinds.h"

namespace shoal {
namespace {

class WindowSublayer final : public AttentionSublayer {
 public:
  WindowSublayer(const WindowSpec& spec, const WeightDeclarer& weights)
      : spec_(spec),
        layer_(weights.layer()),
        heads_(spec.heads / weights.layout().head_ways()),
        epsilon_(weights.model().norm_epsilon) {
    const TensorNames::Window& names = weights.model().names.window;
    const int64_t ways = weights.layout().head_ways();
    const int64_t grouped_rows = spec.out_groups * spec.out_rank;
    in_ = weights.matrix({{names.query_down, spec.query_rank}, {names.key, spec.width}},
                         weights.model().hidden);
    query_gain_ = weights.gain(names.query_norm, spec.query_rank);
    query_up_ = weights.matrix({{names.query_up, spec.heads * spec.width, ways}}, spec.query_rank);
    key_gain_ = weights.gain(names.key_norm, spec.width);
    sinks_ = weights.vector_share(names.sinks, spec.heads, ways);
    out_down_ = weights.grouped({names.out_down, grouped_rows}, group_width(), spec.out_groups);
    out_up_ = weights.attention_output(names.out_up, grouped_rows, ways);
    if (spec.ratio > 0 && !spec.lender) declare_poolers(weights);
    if (spec.indexer)
      indexer_.emplace(*spec.indexer, spec.query_rank, spec.rope, spec.ratio, weights);
  }

  AttentionTraits traits() const override {
    return {.heads = heads_,
            .rope_width = spec_.rope,
            .extra_kernels = 2 * std::ssize(out_down_) + (pooler_ ? KeyPooler::kKernels : 0) +
                             (indexer_ ? KeyPooler::kKernels + Indexer::kKernels : 0)};
  }

  void declare_calls(const StepLimits& limits, Workload& workload) const override {
    for (const auto* matrix : {&in_, &query_up_, &out_down_.front(), &out_up_}) {
      add_call(workload.matrices, (*matrix)->shape());
    }
    add_call(workload.norms, {1, spec_.query_rank});
    add_call(workload.window,
             {heads_, spec_.width, spec_.rope, spec_.window_tokens, spec_.ratio, top_k(limits),
              limits.absorbed_tokens, spec_.norms_query, spec_.in_block});
    for (const auto* matrix : {&to_pool_, &to_index_}) {
      if (*matrix) add_fp32_call(workload, **matrix);
    }
    for (const auto* pooler : {&pooler_, &index_pooler_}) {
      if (*pooler) (*pooler)->declare_calls(limits, workload);
    }
    if (indexer_) indexer_->declare_calls(limits, top_k(limits), workload);
  }

  void declare_buffers(SharedBuffers& buffers) override {
    const StepLimits& limits = buffers.limits();
    projected_ = buffers.rows("projected", in_->shape().rows());
    rounded_query_ = buffers.rounded_rows("compressed query", spec_.query_rank);
    query_ = buffers.rows("query", heads_ * spec_.width);
    attended_ = buffers.rows("attended", heads_ * spec_.width);
    grouped_ = buffers.rows("grouped output", std::ssize(out_down_) * spec_.out_rank);
    if (pooler_)
      place(pool_input_, buffers.named("pool input"), {limits.tokens, to_pool_->shape().rows()});
    if (to_index_) {
      entries_ = buffers.rows("unrotated entries", spec_.width);
      place(index_input_, buffers.named("index input"), {limits.tokens, to_index_->shape().rows()});
    }
    if (spec_.top_k > 0)
      place(selected_, buffers.named("selected entries"), {limits.tokens, top_k(limits)});
    if (indexer_) indexer_->declare_buffers(buffers);
  }

  // In the order of Array.
  std::vector<CacheArray> cache_arrays(const Workload& workload,
                                       const Sizing& sizing) const override {
    const CacheArray entries =
        kv_array(Fp8Entry::mla(spec_.width - spec_.rope, spec_.rope), workload, sizing);
    std::vector arrays{entries};
    arrays[kWindow].kind = PageKind::kWindow;
    if (!pooler_) return arrays;
    arrays.emplace_back(entries).tokens_per_entry = spec_.ratio;
    arrays.push_back(pooler_->state_array());
    if (!indexer_) return arrays;
    arrays.push_back(index_pooler_->state_array());
    std::ranges::copy(indexer_->cache_arrays(workload, sizing), std::back_inserter(arrays));
    return arrays;
  }

  void attend(const Pass& pass) const override {
    Ops& ops = pass.ops;
    const std::span<const Activations<3>> arrays = pass.kv.layers[layer_];
    const std::span<const Activations<3>> lent = pass.kv.layers[spec_.lender.value_or(layer_)];
    const auto selected = pass.lasting(selected_);
    const RopeTable rope = pass.tables.rope[layer_];
    const auto projected = pass.live(projected_);
    const auto compressed_query = projected.slice(1, 0, spec_.query_rank);
    const RoundedRows rounded = pass.live(rounded_query_);
    const auto query = pass.live(query_).split_heads(heads_);
    pass.apply(Linear{
        pass.live(pass.space.normed), in_.get(), {}, projected, pass.live(pass.space.rounded)});
    ops.run(RmsNorm{compressed_query.split_heads(1), query_gain_, epsilon_, rounded});
    for (const Pass& part : pass.own_parts()) {
      part.apply(Linear{
          part.live(compressed_query), query_up_.get(), {}, part.live(query_), part.live(rounded)});
    }
    ops.run(WindowStore{pass.tokens, query, projected.slice(1, spec_.query_rank, spec_.width),
                        key_gain_, epsilon_, rope, arrays[kWindow], spec_.norms_query});
    if (pooler_) pool(pass, arrays);
    if (indexer_) indexer_->select(pass, lent.subspan(kIndex), compressed_query, rounded, selected);

    const auto scale = static_cast<float>(1 / std::sqrt(spec_.width));
    for (const AttentionRun& run : pass.attending_runs()) {
      ops.run(WindowAttention{run.of(query), arrays[kWindow], spec_.window_tokens,
                              spec_.ratio > 0 ? lent[kPooled] : KvLayer{},
                              spec_.top_k > 0 ? run.of(selected) : selected, run.sequences, sinks_,
                              scale, rope, run.of(attended_).split_heads(heads_),
                              spec_.in_block ? run.of(pass.tokens) : View<const StepToken, 1>{}});
    }
  }

  void project(const Pass& pass) const override {
    const auto grouped = pass.live(grouped_);
    for (int64_t group = 0; group < std::ssize(out_down_); ++group) {
      pass.apply(Linear{pass.live(attended_).slice(1, group * group_width(), group_width()),
                        out_down_[group].get(),
                        {},
                        grouped.slice(1, group * spec_.out_rank, spec_.out_rank)});
    }
    pass.apply(Linear{grouped, out_up_.get(), {}, pass.live(pass.space.delta)});
  }

 private:
  enum Array { kWindow, kPooled, kStates, kIndexStates, kIndex };

  int64_t group_width() const { return spec_.heads * spec_.width / spec_.out_groups; }
  int64_t top_k(const StepLimits& limits) const {
    return spec_.top_k > 0 ? std::min(spec_.top_k, ceil_div(limits.context_length, spec_.ratio))
                           : 0;
  }

  void declare_poolers(const WeightDeclarer& weights) {
    const TensorNames::Pools& names = weights.model().names.pools;
    const bool derives_index = spec_.indexer && spec_.plain_groups;
    PoolWorkload shape{.width = spec_.width,
                       .rope = spec_.rope,
                       .ratio = spec_.ratio,
                       .series = spec_.indexer && !spec_.plain_groups ? 2 : 1,
                       .keeps_unrotated = derives_index};
    pooler_.emplace(shape, names.keys, weights);
    std::vector<Projection> parts = pooler_->projections();
    if (spec_.indexer) {
      shape.width = spec_.indexer->head_dim;
      shape.for_index = true;
      shape.keeps_unrotated = false;
    }
    if (derives_index) {
      const TensorNames::Indexer& indexer = weights.model().names.indexer;
      to_index_ = weights.unquantized({{indexer.key, shape.width}}, spec_.width);
      index_pooler_ = KeyPooler::of_last_values(shape, indexer.key_norm, weights);
    } else if (spec_.indexer) {
      index_pooler_.emplace(shape, names.index_keys, weights);
      std::ranges::copy(index_pooler_->projections(), std::back_inserter(parts));
    }
    to_pool_ = weights.unquantized(parts, weights.model().hidden);
  }

  void pool(const Pass& pass, std::span<const Activations<3>> arrays) const {
    const auto input = pass.live(pool_input_);
    const int64_t width = pooler_->projected_width();
    pass.apply(Linear{pass.live(pass.space.normed), to_pool_.get(), {}, input});
    pooler_->pool(pass, input.slice(1, 0, width), arrays[kStates], arrays[kPooled], {}, entries_);
    if (!indexer_) return;
    const auto keys = to_index_ ? pass.live(index_input_)
                                : input.slice(1, width, index_pooler_->projected_width());
    if (to_index_) pass.apply(Linear{pass.live(entries_), to_index_.get(), {}, keys});
    index_pooler_->pool(pass, keys, arrays[kIndexStates], {},
                        Indexer::cache_of(arrays.subspan(kIndex)));
  }

  WindowSpec spec_;
  int64_t layer_;
  int64_t heads_;  // This rank's.
  float epsilon_;

  std::unique_ptr<Matrix> in_;  // Stacked: the compressed query, then the key.
  Vector query_gain_;
  std::unique_ptr<Matrix> query_up_;
  Vector key_gain_;
  Vector sinks_;
  std::vector<std::unique_ptr<Matrix>> out_down_;  // One for each of this rank's groups.
  std::unique_ptr<Matrix> out_up_;
  std::unique_ptr<Matrix> to_pool_;   // Stacked: each pooler's projections.
  std::unique_ptr<Matrix> to_index_;  // From an entry to its index key.
  std::optional<KeyPooler> pooler_;
  std::optional<KeyPooler> index_pooler_;
  std::optional<Indexer> indexer_;

  Activations<2> projected_;
  RoundedRows rounded_query_;
  Activations<2> query_;     // [tokens, heads * width]
  Activations<2> attended_;  // The same.
  Activations<2> grouped_;   // [tokens, groups * out_rank]
  View<float, 2> pool_input_;
  Activations<2> entries_;
  View<float, 2> index_input_;
  View<int32_t, 2> selected_;  // [tokens, top_k], kept for later layers with no indexer
};

}  // namespace

// Its choice of keys, and any shortlist, come from its lender or a later layer.
Sources sources_of(const WindowSpec& spec, const ModelConfig& /*model*/, int64_t /*layer*/) {
  return {.has_full_pages = spec.ratio > 0 && !spec.lender, .lender = spec.lender};
}

void check_split(const WindowSpec& spec, SplitCheck& check) {
  if (check.attention_parts("output groups", spec.out_groups) &&
      check.attention_width("the grouped output", spec.out_groups * spec.out_rank,
                            spec.out_groups)) {
    check.attention_width("an attention projection", spec.heads * spec.width,
                          check.attention_ways());
  }
}

void add_needs(const WindowSpec& spec, CacheNeeds& needs) {
  // Pooling reads the state of the position before.
  needs.window_tokens = std::max({needs.window_tokens, spec.window_tokens - 1, int64_t{1}});
  needs.takes_long_rows = false;
  needs.homes_need_heads = true;
  if (spec.ratio > 0) KeyPooler::add_needs(spec.ratio, needs);
}

std::unique_ptr<AttentionSublayer> declare_sublayer(const WindowSpec& spec,
                                                    const WeightDeclarer& weights) {
  SHOAL_CHECK(spec.ratio > 0 || !spec.indexer, "an indexer needs pooled keys");
  return std::make_unique<WindowSublayer>(spec, weights);
}

}  // namespace shoal
