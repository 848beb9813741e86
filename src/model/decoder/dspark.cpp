// DSpark: a few layers that draft a block at once. Their keys and values for the text so far come
// straight from the states of a few of the model's layers. A Markov head then ties each draft to
// the one before it.

#include "model/decoder/decoder.h"

namespace shoal {
namespace {

class DSparkDrafter final : public Drafter {
 public:
  explicit DSparkDrafter(const WeightDeclarer& weights)
      : layers_{weights.model().layer_count(), weights.model().drafter_layers()},
        hidden_(weights.model().hidden),
        rank_(weights.model().draft_model->markov_rank),
        has_streams_(weights.model().streams.has_value()),
        epsilon_(weights.model().norm_epsilon) {
    const int64_t features = std::ssize(weights.model().draft_model->read_layers);
    const TensorNames::DSpark& names = weights.model().names.dspark;
    reduce_ = weights.matrix({{names.reduce, hidden_}}, features * hidden_);
    context_gain_ = weights.gain(names.context_norm, hidden_);
    final_norm_ = {weights, names.final_norm, ResidualNorm::Before::kHead};
    markov_down_ = weights.embedding(names.markov_down, rank_);
    markov_up_ = weights.unquantized({{names.markov_up, weights.model().vocab}}, rank_);
  }

  void declare_calls(const StepLimits& /*limits*/, Workload& workload) const override {
    add_call(workload.matrices, reduce_->shape());
    add_call(workload.norms, {1, hidden_});
    add_call(workload.merges, {1, rank_});
    add_fp32_call(workload, *markov_up_);
    add_call(workload.merges, {1, workload.vocab, /*adds=*/true});
  }

  void declare_buffers(SharedBuffers& buffers) override {
    place(looked_up_, buffers.named("drafter's input"), {buffers.limits().drafting_rows(), rank_});
    previous_ = buffers.rows("drafter's states", rank_);
  }

  void store(const Decoder& decoder, const Pass& pass,
             View<const int32_t, 1> /*every_row*/) const override {
    const auto context = pass.live(pass.space.normed);
    pass.ops.run(Linear{pass.live(pass.space.features), reduce_.get(), {}, context});
    pass.ops.run(
        RmsNorm{context.split_heads(1), context_gain_, epsilon_, pass.live(pass.space.rounded)});
    for (int64_t i = layers_.first; layers_.holds(i); ++i) decoder.layer(i).attention->attend(pass);
  }

  void forward(const Decoder& decoder, const Pass& step,
               View<const int32_t, 1> /*rows*/) const override {
    const Workspace space = own_space(step, has_streams_);
    const Pass pass = step.in(space);
    decoder.embed(pass, pass.live(space.residual));
    decoder.run_layers(layers_, final_norm_, pass, pass, {}).finish();
  }

  void condition(const Pass& pass, View<float, 2> logits, View<float, 2> spare) const override {
    pass.ops.run(Embed{pass.tokens,
                       pass.tables.last_sampled_tokens,
                       markov_down_.get(),
                       {},
                       pass.live(looked_up_)});
    pass.ops.run(MergeRows{pass.live(looked_up_), pass.live(previous_)});
    pass.ops.run(Linear{pass.live(previous_), markov_up_.get(), {}, spare});
    pass.ops.run(MergeRows{spare, logits, /*adds=*/true});
  }

 private:
  Range layers_;
  int64_t hidden_;
  int64_t rank_;
  bool has_streams_;
  float epsilon_;

  std::unique_ptr<Matrix> reduce_;  // From space.features to one state.
  Vector context_gain_;
  ResidualNorm final_norm_;
  std::unique_ptr<Matrix> markov_down_;  // [vocab, rank]
  std::unique_ptr<Matrix> markov_up_;    // The same.

  View<float, 2> looked_up_;
  Activations<2> previous_;
};

}  // namespace

std::unique_ptr<Drafter> declare_dspark(const WeightDeclarer& weights) {
  return std::make_unique<DSparkDrafter>(weights);
}

}  // namespace shoal
