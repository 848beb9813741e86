// Linear attention by the gated delta rule: Gated DeltaNet and KDA.

#include <algorithm>
#include <numeric>

#include "model/layers/kinds.h"

namespace shoal {
namespace {

constexpr int64_t kLowRankKernels = 2;
constexpr int64_t kTiledTokens = 256;  // In one call that reorders heads.

class DeltaSublayer final : public AttentionSublayer {
 public:
  DeltaSublayer(const DeltaSpec& spec, const WeightDeclarer& weights)
      : spec_(spec),
        layer_(weights.layer()),
        ways_(weights.layout().attention_tp),
        rank_(weights.layout().attention_rank()),
        epsilon_(weights.model().norm_epsilon),
        own_{spec.heads / ways_, spec.key_heads / key_ways(), spec.key_width, spec.value_width,
             spec.lower_bound} {
    const TensorNames::Delta& names = weights.model().names.delta;
    const int64_t hidden = weights.model().hidden;
    const Projection gate{names.gate, spec.heads * spec.value_width, ways_};
    const Projection decay{names.decay, spec.heads * own_.decays(), ways_};
    const Projection strength{names.strength, spec.heads, ways_};

    std::vector<Projection> in = channels(names.query, names.key, names.value);
    in.push_back(spec.gate_rank > 0 ? Projection{names.gate_down, spec.gate_rank} : gate);
    if (is_kda()) in.push_back({names.decay_down, spec.key_width});
    in_ = weights.matrix(in, hidden);
    if (spec.gate_rank > 0) gate_up_ = weights.matrix({gate}, spec.gate_rank);
    if (is_kda()) decay_up_ = weights.unquantized({decay}, spec.key_width);
    to_scalars_ = weights.unquantized(
        is_kda() ? std::vector{strength} : std::vector{strength, decay}, hidden);
    taps_ = weights.convolution(channels(names.query_conv, names.key_conv, names.value_conv),
                                kConvTaps);
    log_rates_ = weights.vector_share(names.log_rates, spec.heads, ways_, /*may_be_longer=*/true);
    decay_bias_ = weights.vector_share(names.decay_bias, decay.rows, ways_);
    gain_ = weights.vector(names.norm + ".weight", spec.value_width);
    out_ = weights.attention_output(names.out, gate.rows, ways_);
    if (tiles_heads()) head_order_ = weights.constant_ids(tiled_order());
  }

  AttentionTraits traits() const override {
    return {.extra_kernels = (is_kda() ? kLowRankKernels : 0) + (tiles_heads() ? 1 : 0),
            .spans_group = true};
  }

  void declare_calls(const StepLimits& /*limits*/, Workload& workload) const override {
    for (const auto* matrix : {&in_, &gate_up_, &out_}) {
      if (*matrix) add_call(workload.matrices, (*matrix)->shape());
    }
    add_fp32_call(workload, *to_scalars_);
    if (decay_up_) add_fp32_call(workload, *decay_up_);
    add_call(workload.delta, own_);
    add_call(workload.gates, {own_.heads, own_.value_width, spec_.gate_function, /*norms=*/true});
  }

  void declare_buffers(SharedBuffers& buffers) override {
    const int64_t tokens = buffers.limits().tokens;
    projected_ = buffers.rows("projected", in_->shape().rows());
    convolved_ = buffers.rows("query", own_.channels());
    attended_ = buffers.rows("attended", values());
    if (tiles_heads()) tiled_ = buffers.rows("query", values());
    if (gate_up_) gates_ = buffers.rows("gates", values());
    place(scalars_, buffers.named("head scalars"), {tokens, to_scalars_->shape().rows()});
    if (decay_up_) place(decays_, buffers.named("decays"), {tokens, decay_up_->shape().rows()});
  }

  // In the order of Array.
  std::vector<CacheArray> cache_arrays(const Workload& /*workload*/,
                                       const Sizing& /*sizing*/) const override {
    CacheArray inputs{.name = "convolution state", .kind = PageKind::kSlot};
    add_heads(inputs, 0, spec_.key_heads, own_.key_width);
    add_heads(inputs, spec_.key_heads, spec_.key_heads, own_.key_width);
    add_heads(inputs, 2 * spec_.key_heads, spec_.heads, own_.value_width);
    CacheArray state{.name = "recurrent state", .kind = PageKind::kSlot, .states = 1};
    add_heads(state, 0, spec_.heads, own_.key_width * own_.value_width);
    CacheArray log{.name = "state log", .kind = PageKind::kSlot, .states = kLoggedPositions};
    add_heads(log, 0, spec_.heads, own_.log_width());

    std::vector arrays{inputs, state, log, inputs, state};
    arrays[kRecent].states = kRecentInputs;
    arrays[kSavedInputs].states = kConvTaps - 1;
    arrays[kSavedInputs].kind = arrays[kSavedState].kind = PageKind::kCheckpoint;
    return arrays;
  }

  void attend(const Pass& pass) const override {
    Ops& ops = pass.ops;
    const std::span<const Activations<3>> arrays = pass.kv.layers[layer_];
    const auto normed = pass.live(pass.space.normed);
    pass.apply(Linear{normed, in_.get(), {}, pass.live(projected_), pass.live(pass.space.rounded)});
    pass.apply(Linear{normed, to_scalars_.get(), {}, pass.live(scalars_)});
    if (is_kda())
      pass.apply(Linear{part(pass, kDecayPart), decay_up_.get(), {}, pass.live(decays_)});

    const auto decays = is_kda() ? decays_ : scalars_.slice(1, own_.heads, own_.heads);
    const int64_t keys = own_.key_heads * own_.key_width;
    for (const AttentionRun& run : pass.runs) {
      const auto mixed = run.of(convolved_);
      ops.run(ShortConv{run.of(projected_).slice(1, 0, own_.channels()), taps_, run.sequences,
                        arrays[kRecent].as<float>(), arrays[kSavedInputs].as<float>(), mixed});
      ops.run(DeltaRule{mixed.slice(1, 0, keys).split_heads(own_.key_heads),
                        mixed.slice(1, keys, keys).split_heads(own_.key_heads),
                        mixed.slice(1, 2 * keys, values()).split_heads(own_.heads),
                        by_head(run.of(decays)), run.of(scalars_).slice(1, 0, own_.heads),
                        decay_bias_, log_rates_, own_.lower_bound, run.sequences,
                        states_in(arrays[kState]), arrays[kLog].as<float>(),
                        states_in(arrays[kSavedState]), run.of(attended_).split_heads(own_.heads)});
    }
  }

  void project(const Pass& pass) const override {
    const auto gates = gate_up_ ? pass.live(gates_) : part(pass, kGatePart);
    if (gate_up_) pass.apply(Linear{part(pass, kGatePart), gate_up_.get(), {}, gates});
    pass.ops.run(Gate{pass.live(attended_).split_heads(own_.heads), gates.split_heads(own_.heads),
                      spec_.gate_function, gain_, epsilon_});
    const auto heads = tiles_heads() ? tile_heads(pass) : pass.live(attended_);
    pass.apply(Linear{heads, out_.get(), {}, pass.live(pass.space.delta)});
  }

 private:
  enum Array { kRecent, kState, kLog, kSavedInputs, kSavedState };
  enum Part { kGatePart = 3, kDecayPart };  // Of in_.

  bool is_kda() const { return spec_.lower_bound < 0; }
  int64_t values() const { return own_.heads * own_.value_width; }
  // Past that, key heads are replicated.
  int64_t key_ways() const { return std::min(ways_, spec_.key_heads); }

  bool tiles_heads() const {
    return spec_.tiled_output && own_.key_heads > 1 && own_.heads > own_.key_heads;
  }

  // [kTiledTokens, heads]: where each head that out_ reads lies among the tokens' heads.
  std::vector<int32_t> tiled_order() const {
    const Transposition tiling{.outer = own_.key_heads, .inner = own_.heads / own_.key_heads};
    std::vector<int32_t> order(kTiledTokens * own_.heads);
    for (int32_t head = 0; head < std::ssize(order); ++head)
      order[tiling.stored_place(head)] = head;
    return order;
  }

  Activations<2> tile_heads(const Pass& pass) const {
    const Activations<2> in = pass.live(attended_);
    const Activations<2> out = pass.live(tiled_);
    for (int64_t first = 0; first < in.shape[0]; first += kTiledTokens) {
      const int64_t heads = std::min(kTiledTokens, in.shape[0] - first) * own_.heads;
      const auto heads_of = [&](const Activations<2>& rows) {
        return Activations<2>(rows.rows(first, 1).data, rows.type, {heads, own_.value_width});
      };
      pass.ops.run(GatherRows{heads_of(in), head_order_.rows(0, heads), heads_of(out)});
    }
    return out;
  }

  std::vector<Projection> channels(const std::string& query, const std::string& key,
                                   const std::string& value) const {
    const int64_t keys = spec_.key_heads * spec_.key_width;
    const int64_t all = 2 * keys + spec_.heads * spec_.value_width;
    std::vector<Projection> parts{
        {query, keys, key_ways()}, {key, keys, key_ways()}, {value, all - 2 * keys, ways_}};
    for (int64_t i = 0; query == key && i < 3; ++i) {
      parts[i].first_row = i * keys;
      parts[i].module_rows = all;
    }
    return parts;
  }

  // Widens an entry by this rank's share of `heads` heads, whose parts are numbered from
  // `first_id`.
  void add_heads(CacheArray& array, int64_t first_id, int64_t heads, int64_t width) const {
    const int64_t bytes = size_of(array.type);
    for (int64_t head = 0; head < ceil_div(heads, ways_); ++head, array.width += width) {
      array.parts.push_back(
          {first_id + rank_ * heads / ways_ + head, array.width * bytes, width * bytes});
    }
  }

  Activations<2> part(const Pass& pass, Part index) const {
    const std::vector<int64_t>& rows = in_->shape().part_rows;
    return pass.live(projected_)
        .slice(1, std::reduce(rows.begin(), rows.begin() + index), rows[index]);
  }
  View<float, 3> by_head(const View<float, 2>& rows) const {
    return Activations<2>(rows).split_heads(own_.heads).as<float>();
  }
  View<float, 3> states_in(const Activations<3>& array) const {
    return {array.as<float>().data, {array.shape[0], own_.heads, array.shape[2] / own_.heads}};
  }

  DeltaSpec spec_;
  int64_t layer_;
  int64_t ways_;
  int64_t rank_;
  float epsilon_;
  DeltaWorkload own_;  // This rank's heads.

  // Stacked: queries, keys, values, the gates or their low rank, and KDA's decays' low rank.
  std::unique_ptr<Matrix> in_;
  std::unique_ptr<Matrix> gate_up_;
  std::unique_ptr<Matrix> decay_up_;
  std::unique_ptr<Matrix> to_scalars_;  // Stacked: each head's strength, and any lone decay.
  View<const float, 2> taps_;
  Vector log_rates_;
  Vector decay_bias_;
  Vector gain_;
  std::unique_ptr<Matrix> out_;
  View<const int32_t, 1> head_order_;

  Activations<2> projected_;
  Activations<2> convolved_;
  Activations<2> attended_;  // [tokens, heads * value_width]
  Activations<2> gates_;     // The same.
  Activations<2> tiled_;     // The same, in the place of convolved_.
  View<float, 2> scalars_;
  View<float, 2> decays_;
};

}  // namespace

Sources sources_of(const DeltaSpec& /*spec*/, const ModelConfig& /*model*/, int64_t /*layer*/) {
  return {};
}

void check_split(const DeltaSpec& spec, SplitCheck& check) {
  check.span_group(true);
  const int64_t ways = check.attention_ways();
  if (check.heads("linear attention", spec.heads) &&
      check.heads("linear attention key", spec.key_heads, /*may_replicate=*/true) &&
      check.attention_width("a value projection", spec.heads * spec.value_width, ways)) {
    check.attention_width("a key projection", spec.key_heads * spec.key_width,
                          std::min(ways, spec.key_heads));
  }
}

void add_needs(const DeltaSpec& /*spec*/, CacheNeeds& needs) {
  needs.recurrent = true;
  needs.page_multiple = std::lcm(needs.page_multiple, kStateBlock);
  needs.most_draft_tokens = std::min(needs.most_draft_tokens, +kMostOpenTokens);
}

std::unique_ptr<AttentionSublayer> declare_sublayer(const DeltaSpec& spec,
                                                    const WeightDeclarer& weights) {
  return std::make_unique<DeltaSublayer>(spec, weights);
}

}  // namespace shoal
