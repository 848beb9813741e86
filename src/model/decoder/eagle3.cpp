// EAGLE3: one layer, which starts from the states of a few of the model's layers, and whose
// attention reads each token's embedding beside its own state.

#include "model/decoder/decoder.h"

namespace shoal {
namespace {

class Eagle3Drafter final : public Drafter {
 public:
  explicit Eagle3Drafter(const WeightDeclarer& weights)
      : layer_(weights.model().layer_count()),
        hidden_(weights.model().hidden),
        epsilon_(weights.model().norm_epsilon),
        passes_normed_(weights.model().draft_model->passes_normed) {
    const ModelConfig& model = weights.model();
    const DraftModelConfig& draft = *model.draft_model;
    const int64_t features = std::ssize(draft.read_layers);
    if (draft.norms_joined) joined_gain_ = weights.gain("input_norm", features * hidden_);
    for (int64_t i = 0; draft.norms_each && i < features; ++i)
      feature_gains_.push_back(weights.gain(fmt::format("fc_norm.{}", i), hidden_));
    reduce_ = weights.matrix({{"fc", hidden_}}, features * hidden_);
    embedding_gain_ = weights.gain("layers.0.input_layernorm", hidden_);
    zeros_ = weights.constant(0, hidden_);
    final_norm_ = {weights, "norm", ResidualNorm::Before::kHead};
    if (draft.head_rows == model.vocab) {
      head_ =
          weights.head("lm_head", TensorRole::kHead, model.quantization.format_for_fp32("lm_head"));
    } else if (draft.head_rows > 0) {
      small_head_ = weights.into_fp32("lm_head", draft.head_rows, hidden_);
      places_ = weights.places("d2t", draft.head_rows);
    }
  }

  void declare_calls(const StepLimits& /*limits*/, Workload& workload) const override {
    add_call(workload.merges, {1, hidden_});
    add_call(workload.matrices, reduce_->shape());
    if (small_head_) add_fp32_call(workload, *small_head_);
    if (joined_gain_.shape[0] > 0) add_call(workload.norms, {1, joined_gain_.shape[0]});
    if (!feature_gains_.empty()) add_call(workload.norms, {1, hidden_});
  }

  void declare_buffers(SharedBuffers& buffers) override {
    joined_ = buffers.rows("drafter's input", 2 * hidden_);
    states_ = buffers.rows("drafter's states", hidden_);
    if (!small_head_) return;
    place(small_logits_, buffers.named("drafter's logits"),
          {buffers.limits().drafting_rows(), small_head_->shape().rows()});
  }

  void store(const Decoder& decoder, const Pass& step,
             View<const int32_t, 1> every_row) const override {
    const auto features = step.live(step.space.features);
    if (joined_gain_.shape[0] > 0)
      step.ops.run(RmsNorm{features.split_heads(1), joined_gain_, epsilon_});
    for (int64_t i = 0; i < std::ssize(feature_gains_); ++i) {
      step.ops.run(RmsNorm{features.slice(1, i * hidden_, hidden_).split_heads(1),
                           feature_gains_[i], epsilon_});
    }
    step.ops.run(Linear{features, reduce_.get(), {}, step.live(states_)});
    decoder.layer(layer_).attention->attend(step.in(join(decoder, step, every_row)));
  }

  void forward(const Decoder& decoder, const Pass& step,
               View<const int32_t, 1> rows) const override {
    const Workspace space = own_space(step);
    const Workspace joined = join(decoder, step, rows);
    const Pass pass = step.in(space);
    const Pass attending = step.in(joined);
    decoder.run_layers({layer_, 1}, final_norm_, pass, pass, {.attending = &attending}).finish();
    if (!passes_normed_) pass.ops.run(MergeRows{pass.live(space.residual), pass.live(states_)});
  }

  void logits(const Decoder& decoder, const Pass& pass, View<const int32_t, 1> every_row,
              std::span<const int64_t> group_rows) const override {
    const auto rows = pass.live(every_row);
    if (passes_normed_) pass.ops.run(GatherRows{pass.space.normed, rows, pass.live(states_)});
    if (!small_head_) {
      decoder.logits(pass.ops, pass.comm, pass.space, rows, group_rows, head_.get());
      return;
    }
    const auto small = pass.live(small_logits_);
    pass.ops.run(Linear{pass.live(pass.space.normed), small_head_.get(), {}, small});
    pass.ops.run(WidenLogits{small, places_, pass.live(pass.space.logits)});
  }

 private:
  // Starts the residual from these rows of states_. Gives the memory whose `normed` attention
  // reads.
  Workspace join(const Decoder& decoder, const Pass& step, View<const int32_t, 1> rows) const {
    Workspace space = own_space(step);
    const Pass pass = step.in(space);
    const auto residual = pass.live(space.residual);
    const auto state = pass.live(space.delta);
    decoder.embed_normed(pass, embedding_gain_, epsilon_, pass.live(joined_).slice(1, 0, hidden_));
    pass.ops.run(GatherRows{states_, pass.live(rows), state});
    pass.ops.run(MergeRows{{zeros_.data, Extents<2>{residual.shape, {0, 1}}}, residual});
    space.normed = joined_.slice(1, hidden_, hidden_);
    space.rounded = {};
    decoder.layer(layer_).attention_norm.run(pass, {state});
    space.normed = joined_;
    return space;
  }

  int64_t layer_;
  int64_t hidden_;
  float epsilon_;
  bool passes_normed_;

  Vector joined_gain_;
  std::vector<Vector> feature_gains_;
  std::unique_ptr<Matrix> reduce_;  // From space.features to one state.
  Vector embedding_gain_;
  Vector zeros_;
  ResidualNorm final_norm_;
  // At most one of these: a head that is split as the model's is, or a whole one for fewer tokens.
  std::unique_ptr<Matrix> head_;
  std::unique_ptr<Matrix> small_head_;
  View<const int32_t, 1> places_;

  Activations<2> joined_;  // A token's embedding, then its state, both normed.
  Activations<2> states_;
  View<float, 2> small_logits_;
};

}  // namespace

std::unique_ptr<Drafter> declare_eagle3(const WeightDeclarer& weights) {
  return std::make_unique<Eagle3Drafter>(weights);
}

}  // namespace shoal
