// The checkpoint's own multi-token prediction layer.

#include "model/decoder/decoder.h"

namespace shoal {
namespace {

// Its embedding table and output head are copies of the model's, and are not read.
class MtpDrafter final : public Drafter {
 public:
  explicit MtpDrafter(const WeightDeclarer& weights)
      : layer_(weights.layer()),
        hidden_(weights.model().hidden),
        streams_(weights.model().mtp_has_streams() ? weights.model().streams->count : 0),
        epsilon_(weights.model().norm_epsilon) {
    const TensorNames::Mtp& names = weights.model().names.mtp;
    embedding_gain_ = weights.gain(names.embedding_norm, hidden_);
    hidden_gain_ = weights.gain(names.hidden_norm, hidden_);
    if (streams_ > 0) {
      join_ = weights.into_fp32(names.hidden_join, hidden_, hidden_);
      embedding_join_ = weights.matrix({{names.embedding_join, hidden_}}, hidden_);
    } else {
      join_ = weights.into_fp32(names.join, hidden_, 2 * hidden_);
    }
    final_norm_ = {weights, names.final_norm, ResidualNorm::Before::kHead};
  }

  void declare_calls(const StepLimits& /*limits*/, Workload& workload) const override {
    add_fp32_call(workload, *join_);
    if (embedding_join_) add_call(workload.matrices, embedding_join_->shape());
  }

  void declare_buffers(SharedBuffers& buffers) override {
    joined_ = buffers.rows("drafter's input", (streams_ > 0 ? streams_ : 2) * hidden_);
    if (streams_ > 0) kept_streams_ = buffers.rows("drafter's states", streams_ * hidden_);
  }

  void store(const Decoder& decoder, const Pass& step,
             View<const int32_t, 1> every_row) const override {
    keep_streams(step);
    Workspace space = own_space(step, streams_ > 0);
    const Pass pass = step.in(space);
    const Addends addends = join(decoder, pass, every_row);
    space.normed = space.delta;  // The model's hidden states are still needed for drafting.
    const Layer& layer = decoder.layer(layer_);
    layer.attention_norm.run(pass, addends);
    layer.attention->attend(pass);
  }

  void forward(const Decoder& decoder, const Pass& step,
               View<const int32_t, 1> rows) const override {
    const Workspace space = own_space(step, streams_ > 0);
    const Pass pass = step.in(space);
    const Addends addends = join(decoder, pass, rows);
    decoder.run_layers({layer_, 1}, final_norm_, pass, pass, {addends}).finish();
    keep_streams(pass);
  }

 private:
  // Starts the layer's residual, but for what it returns.
  Addends join(const Decoder& decoder, const Pass& pass, View<const int32_t, 1> rows) const {
    if (streams_ > 0) return join_streams(decoder, pass, rows);
    const auto joined = pass.live(joined_);
    const auto state = joined.slice(1, hidden_, hidden_);
    decoder.embed_normed(pass, embedding_gain_, epsilon_, joined.slice(1, 0, hidden_));
    pass.ops.run(GatherRows{pass.space.normed, pass.live(rows), state});
    pass.ops.run(RmsNorm{state.split_heads(1), hidden_gain_, epsilon_});
    pass.ops.run(Linear{joined, join_.get(), {}, pass.live(pass.space.residual)});
    return {};
  }

  Addends join_streams(const Decoder& decoder, const Pass& pass,
                       View<const int32_t, 1> rows) const {
    const Workspace& space = pass.space;
    const auto normed = pass.live(space.normed);
    const auto delta = pass.live(space.delta);
    decoder.embed_normed(pass, embedding_gain_, epsilon_, normed, pass.live(space.rounded));
    pass.ops.run(Linear{normed, embedding_join_.get(), {}, delta, pass.live(space.rounded)});
    pass.ops.run(GatherRows{kept_streams_, pass.live(rows), pass.live(joined_)});

    const std::array each{pass.tokens.shape[0] * streams_, hidden_};
    const Activations<2> in(joined_.data, joined_.type, each);
    const View<float, 2> out(space.residual.data, each);
    const int64_t tile = joined_.shape[0];  // No GEMM has more rows than a step.
    for (int64_t first = 0; first < each[0]; first += tile) {
      const int64_t count = std::min(tile, each[0] - first);
      pass.ops.run(Linear{in.rows(first, count), join_.get(), {}, out.rows(first, count)});
    }
    return {.delta = delta, .mixes = false};
  }

  // Norms each stream out of space.residual, which the layer is about to need.
  void keep_streams(const Pass& pass) const {
    if (streams_ == 0) return;
    const std::array each{pass.tokens.shape[0] * streams_, hidden_};
    pass.ops.run(AddNorm{{pass.space.residual.data, each},
                         {},
                         hidden_gain_,
                         epsilon_,
                         {kept_streams_.data, kept_streams_.type, each}});
  }

  int64_t layer_;
  int64_t hidden_;
  int64_t streams_;  // 0 for a plain residual.
  float epsilon_;

  Vector embedding_gain_;
  Vector hidden_gain_;
  // [hidden, 2 * hidden]: the embedding's half comes first. With streams it is [hidden, hidden] and
  // takes each stream, and the embedding has a matrix of its own.
  std::unique_ptr<Matrix> join_;
  std::unique_ptr<Matrix> embedding_join_;
  ResidualNorm final_norm_;

  Activations<2> joined_;  // A token's embedding, then a hidden state. Or rows of kept_streams_.
  Activations<2> kept_streams_;
};

}  // namespace

std::unique_ptr<Drafter> declare_mtp(const WeightDeclarer& weights) {
  const std::string& module = weights.model().names.mtp.module;
  return std::make_unique<MtpDrafter>(module.empty() ? weights : weights.within(module));
}

}  // namespace shoal
