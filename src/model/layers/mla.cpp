// Multi-head latent attention, dense or sparse.

#include <algorithm>
#include <cmath>

#include "model/layers/indexer.h"
#include "model/layers/key_pooler.h"
#include "model/layers/kinds.h"

namespace shoal {
namespace {

float corrected_softmax_scale(const MlaSpec& spec, const RopeConfig& rope) {
  const double correction = rope.yarn_magnitude(rope.mscale_all_dim);
  return static_cast<float>(correction * correction / std::sqrt(spec.nope + spec.rope));
}

// Whether the layer has a home that attends for other ranks' heads too.
bool collects_heads(const WeightDeclarer& weights) {
  return weights.layout().home_of(weights.layer()) && weights.layout().attention_cp == 1;
}

bool is_selector(const ModelConfig& model, int64_t layer) {
  for (int64_t later = layer + 1; later < model.layer_count(); ++later) {
    const auto* spec = std::get_if<MlaSpec>(&model.layer(later).attention);
    if (spec != nullptr && sources_of(*spec, model, later).selector == layer) return true;
  }
  return false;
}

class MlaSublayer final : public AttentionSublayer {
 public:
  MlaSublayer(const MlaSpec& spec, const WeightDeclarer& weights)
      : spec_(spec),
        layer_(weights.layer()),
        heads_(spec.heads / weights.layout().head_ways()),
        home_heads_(heads_ * (collects_heads(weights) ? weights.layout().kv_ways : 1)),
        lends_selection_(spec.indexer && is_selector(weights.model(), layer_)),
        softmax_scale_(corrected_softmax_scale(spec, weights.model().rope_of(layer_))) {
    const TensorNames::Mla& names = weights.model().names.mla;
    const int64_t hidden = weights.attention_input();
    const int64_t ways = weights.layout().head_ways();
    const int64_t query_rows = spec.heads * (spec.nope + spec.rope);
    const Projection kv_down{names.kv_down, entry_width()};
    if (spec.query_rank == 0) {
      in_ = weights.matrix({{names.query, query_rows, ways}, kv_down}, hidden);
    } else {
      in_ = weights.matrix({{names.query_down, spec.query_rank}, kv_down}, hidden);
      query_gain_ = weights.gain(names.query_norm, spec.query_rank);
      query_up_ = weights.matrix({{names.query_up, query_rows, ways}}, spec.query_rank);
    }
    latent_gain_ = weights.gain(names.kv_norm, spec.latent);
    kv_up_ = weights.mla_up(names.kv_up, {spec.heads, spec.latent, spec.nope, spec.value});
    out_ = weights.attention_output(names.out, spec.heads * spec.value, ways);
    if (spec.gated) gate_ = weights.matrix({{names.gate, spec.heads * spec.value, ways}}, hidden);
    if (!spec.indexer) return;
    indexer_.emplace(*spec.indexer, spec.query_rank, spec.rope, spec.group > 1 ? spec.group : 0,
                     weights);
    if (spec.group == 1) return;
    pooler_.emplace(PoolWorkload{.width = spec.indexer->head_dim,
                                 .rope = spec.rope,
                                 .ratio = spec.group,
                                 .for_index = true,
                                 .in_slots = true},
                    weights.model().names.pools.index_keys, weights);
    to_pool_ = weights.unquantized(pooler_->projections(), hidden);
  }

  AttentionTraits traits() const override {
    return {.heads = heads_,
            .rope_width = spec_.rope,
            .extra_kernels = (indexer_ ? Indexer::kKernels : 0) +
                             (pooler_ ? KeyPooler::kKernels : 0) + (gate_ ? 2 : 0)};
  }

  void declare_calls(const StepLimits& limits, Workload& workload) const override {
    add_call(workload.matrices, in_->shape());
    if (query_up_) {
      add_call(workload.norms, {1, spec_.query_rank});
      add_call(workload.matrices, query_up_->shape());
    }
    add_call(workload.matrices, out_->shape());
    MlaWorkload call{kv_up_->shape(), spec_.rope, limits.absorbed_tokens, top_k(limits),
                     spec_.group};
    add_call(workload.mla, call);
    call.up.heads = home_heads_;
    add_call(workload.mla, call);
    if (gate_) {
      add_call(workload.matrices, gate_->shape());
      add_call(workload.gates, {heads_, spec_.value, GateFunction::kSigmoid});
    }
    if (indexer_) indexer_->declare_calls(limits, top_k(limits), workload);
    if (!pooler_) return;
    add_fp32_call(workload, *to_pool_);
    pooler_->declare_calls(limits, workload);
  }

  void declare_buffers(SharedBuffers& buffers) override {
    const StepLimits& limits = buffers.limits();
    const DType type = buffers.sizing().activation_type();
    projected_ = buffers.rows("projected", in_->shape().rows());
    if (query_up_) {
      rounded_query_ = buffers.rounded_rows("compressed query", spec_.query_rank);
      query_ = buffers.rows("query", query_up_->shape().rows());
    }
    place(absorbed_query_, type, buffers.named("absorbed query"),
          {limits.absorbed_tokens, home_heads_, entry_width()});
    place(absorbed_out_, type, buffers.named("absorbed out"),
          {limits.absorbed_tokens, home_heads_, spec_.latent});
    attended_ = buffers.rows("attended", heads_ * spec_.value);
    if (spec_.top_k > 0) {
      place(selected_, buffers.named(fmt::format("{} selected keys", spec_.top_k)),
            {limits.tokens, top_k(limits)});
    }
    if (gate_) gates_ = buffers.rows("gates", heads_ * spec_.value);
    if (indexer_) indexer_->declare_buffers(buffers);
    if (pooler_)
      place(pool_input_, buffers.named("pool input"), {limits.tokens, pooler_->projected_width()});
  }

  std::vector<CacheArray> cache_arrays(const Workload& workload,
                                       const Sizing& sizing) const override {
    std::vector arrays{kv_array(Fp8Entry::mla(spec_.latent, spec_.rope), workload, sizing)};
    if (indexer_)
      std::ranges::copy(indexer_->cache_arrays(workload, sizing), std::back_inserter(arrays));
    if (pooler_) arrays.push_back(pooler_->state_array());
    return arrays;
  }

  void attend(const Pass& pass) const override {
    Ops& ops = pass.ops;
    const KvLayer& cache = pass.kv.layers[layer_][0];
    const std::vector<int64_t>& widths = in_->shape().part_rows;
    const auto projected = pass.live(projected_);
    pass.apply(Linear{
        pass.live(pass.space.normed), in_.get(), {}, projected, pass.live(pass.space.rounded)});
    const auto query = expand_query(pass, projected.slice(1, 0, widths[0])).split_heads(heads_);
    ops.run(MlaStore{pass.tokens, query, projected.slice(1, widths[0], widths[1]), latent_gain_,
                     spec_.norm_epsilon, pass.tables.rope[layer_], cache});

    if (pass.home && home_heads_ > heads_) return attend_at_home(pass, query);

    const MlaUp* up = kv_up_.get();
    const auto out = attended_.split_heads(heads_);
    for (const AttentionRun& run : pass.attending_runs()) {
      if (run.long_length > 0) {
        const auto pages = run.sequences.pages.rows(run.long_first_page,
                                                    ceil_div(run.long_length, cache.shape[1]));
        pass.apply(MlaPrefill{run.of(query), cache, pages, run.long_length, up, softmax_scale_,
                              run.of(out)},
                   run.of(pass.tokens));
        continue;
      }
      const auto absorbed = by_token(absorbed_query_, run.tokens);
      const auto latent_out = by_token(absorbed_out_, run.tokens);
      pass.apply(MlaAbsorb{run.of(query), up, absorbed}, run.of(pass.tokens));
      ops.run(MlaDecode{absorbed, cache, run.sequences, softmax_scale_, latent_out,
                        run.of(pass.lasting(selected_)), spec_.group});
      pass.apply(MlaValues{latent_out, up, run.of(out)}, run.of(pass.tokens));
    }
  }

  void project(const Pass& pass) const override {
    if (gate_) {
      const auto gates = pass.live(gates_);
      pass.apply(Linear{
          pass.live(pass.space.normed), gate_.get(), {}, gates, pass.live(pass.space.rounded)});
      pass.ops.run(Gate{pass.live(attended_).split_heads(heads_), gates.split_heads(heads_),
                        GateFunction::kSigmoid});
    }
    pass.apply(Linear{pass.live(attended_), out_.get(), {}, pass.live(pass.space.delta)});
  }

 private:
  int64_t entry_width() const { return spec_.latent + spec_.rope; }
  // In groups.
  int64_t top_k(const StepLimits& limits) const {
    return ceil_div(std::min(spec_.top_k, limits.context_length), spec_.group);
  }

  // Two ways to lay [tokens, heads, width] in one of the absorbed buffers.
  Activations<3> by_token(const Activations<3>& buffer, int64_t tokens) const {
    return {buffer.data, buffer.type, {tokens, heads_, buffer.shape[2]}};
  }
  Activations<3> by_head(const Activations<3>& buffer, int64_t tokens) const {
    const int64_t width = buffer.shape[2];
    return {buffer.data, buffer.type,
            Extents<3>{{tokens, home_heads_, width}, {width, tokens * width, 1}}};
  }

  // All heads read the same entries, so the home takes the others' queries and reads those once.
  // Every group makes as many exchanges as any, one for each tile of rows. No run spans two.
  void attend_at_home(const Pass& pass, const Activations<3>& query) const {
    const int64_t tile = absorbed_query_.shape[0];
    const int64_t own = pass.comm.layout().kv_rank() * heads_;
    const auto part_bytes = [&](const Activations<3>& all) {
      return heads_ * all.stride[1] * size_of(all.type);
    };
    for (int64_t first = 0; first < pass.comm.most_group_rows(); first += tile) {
      const Range rows{first, std::clamp<int64_t>(query.shape[0] - first, 0, tile)};
      const auto absorbed = by_head(absorbed_query_, rows.count);
      const auto latent_out = by_head(absorbed_out_, rows.count);
      if (rows.count > 0) {
        pass.apply(
            MlaAbsorb{query.rows(first, rows.count), kv_up_.get(), absorbed.slice(1, own, heads_)},
            pass.tokens.rows(first, rows.count));
      }
      pass.comm.collect(*pass.home, absorbed.data, part_bytes(absorbed));
      for (const AttentionRun& run : pass.runs) {
        if (pass.is_away() || !rows.holds(run.first_token)) continue;
        const int64_t within = run.first_token - first;
        pass.ops.run(MlaDecode{absorbed.rows(within, run.tokens), pass.kv.layers[layer_][0],
                               run.sequences, softmax_scale_, latent_out.rows(within, run.tokens),
                               run.of(selected_), spec_.group});
      }
      pass.comm.scatter(*pass.home, latent_out.data, part_bytes(latent_out));
      if (rows.count > 0) {
        pass.apply(MlaValues{latent_out.slice(1, own, heads_), kv_up_.get(),
                             attended_.rows(first, rows.count).split_heads(heads_)},
                   pass.tokens.rows(first, rows.count));
      }
    }
  }

  // Gives [tokens, heads * (nope + rope)]. An indexer chooses keys from the compressed query too.
  Activations<2> expand_query(const Pass& pass, const Activations<2>& projected) const {
    if (!query_up_) return projected;
    const RoundedRows rounded = pass.live(rounded_query_);
    pass.ops.run(RmsNorm{projected.split_heads(1), query_gain_, spec_.norm_epsilon, rounded});
    for (const Pass& part : pass.own_parts()) {
      part.apply(
          Linear{part.live(projected), query_up_.get(), {}, part.live(query_), part.live(rounded)});
    }
    if (!indexer_) return pass.live(query_);
    const auto arrays = std::span(pass.kv.layers[layer_]).subspan(1);
    if (pooler_) {
      pass.apply(Linear{pass.live(pass.space.normed), to_pool_.get(), {}, pass.live(pool_input_)});
      pooler_->pool(pass, pass.live(pool_input_), arrays.back(), {}, Indexer::cache_of(arrays));
    }
    indexer_->select(pass, arrays, projected, rounded, pass.lasting(selected_));
    if (pass.home && lends_selection_) {
      pass.comm.broadcast(*pass.home, reinterpret_cast<std::byte*>(selected_.data),
                          pass.live(selected_).elements() * int64_t{sizeof(int32_t)},
                          /*are_many=*/false);
    }
    return pass.live(query_);
  }

  MlaSpec spec_;
  int64_t layer_;
  int64_t heads_;         // This rank's.
  int64_t home_heads_;    // Those for which its home attends.
  bool lends_selection_;  // To later layers, which may have other homes.
  float softmax_scale_;

  std::unique_ptr<Matrix> in_;  // Stacked: the query or the compressed query, then the cache entry.
  Vector query_gain_;
  std::unique_ptr<Matrix> query_up_;  // Null unless the query is compressed.
  Vector latent_gain_;
  std::unique_ptr<MlaUp> kv_up_;
  std::unique_ptr<Matrix> out_;
  std::unique_ptr<Matrix> gate_;
  std::optional<Indexer> indexer_;
  std::optional<KeyPooler> pooler_;  // Of the index keys.
  std::unique_ptr<Matrix> to_pool_;

  Activations<2> projected_;
  RoundedRows rounded_query_;
  Activations<2> query_;
  Activations<3> absorbed_query_;  // [absorbed_tokens, home_heads, latent + rope]
  Activations<3> absorbed_out_;    // [absorbed_tokens, home_heads, latent]
  Activations<2> attended_;        // [tokens, heads * value]
  Activations<2> gates_;           // The same.
  View<float, 2> pool_input_;
  View<int32_t, 2> selected_;  // [tokens, top_k], kept for later layers with no indexer
};

}  // namespace

Sources sources_of(const MlaSpec& spec, const ModelConfig& model, int64_t layer) {
  Sources sources{.has_full_pages = true};
  while (spec.top_k > 0 && !spec.indexer && !sources.selector && --layer >= 0) {
    const auto* earlier = std::get_if<MlaSpec>(&model.layer(layer).attention);
    if (earlier != nullptr && earlier->indexer && earlier->top_k == spec.top_k)
      sources.selector = layer;
  }
  return sources;
}

void check_split(const MlaSpec& spec, SplitCheck& check) {
  if (!check.heads("attention", spec.heads)) return;
  for (const int64_t width : {spec.nope + spec.rope, spec.value, spec.nope + spec.value}) {
    if (!check.attention_width("an attention projection", spec.heads * width,
                               check.attention_ways()))
      return;
  }
}

void add_needs(const MlaSpec& spec, CacheNeeds& needs) {
  if (spec.top_k > 0) needs.takes_long_rows = false;  // The expanded form cannot be sparse.
  if (spec.group == 1) return;
  needs.recurrent = true;
  KeyPooler::add_needs(spec.group, needs);
}

std::unique_ptr<AttentionSublayer> declare_sublayer(const MlaSpec& spec,
                                                    const WeightDeclarer& weights) {
  SHOAL_CHECK(!spec.indexer || (spec.query_rank > 0 && spec.top_k > 0),
              "an indexer needs a compressed query and a top_k");
  return std::make_unique<MlaSublayer>(spec, weights);
}

}  // namespace shoal
