// Engram: rows of a table in host memory, chosen by the last few tokens. It is whole on every rank.

#include "model/layers/kinds.h"

namespace shoal {
namespace {

class EngramSublayer final : public NgramSublayer {
 public:
  EngramSublayer(const NgramSpec& spec, const WeightDeclarer& weights)
      : spec_(spec),
        hidden_(weights.model().hidden),
        streams_(weights.model().streams->count),
        epsilon_(weights.model().norm_epsilon),
        settle_(weights, weights.model().names.attention_norm, ResidualNorm::Before::kHead) {
    const TensorNames::Ngrams& names = weights.model().names.ngrams;
    table_ = weights.table(names.table, spec);
    projection_ = weights.matrix({{names.projection, (streams_ + 1) * hidden_}}, looked_up_width());
    stream_gain_ = weights.floats(names.stream_gain, streams_, hidden_);
    key_gain_ = weights.floats(names.key_gain, streams_, hidden_);
  }

  void declare_calls(const StepLimits& /*limits*/, Workload& workload) const override {
    add_call(workload.matrices, projection_->shape());
    add_call(workload.ngrams, {spec_.hashing.longest, spec_.hashing.heads, spec_.width});
  }

  void declare_buffers(SharedBuffers& buffers) override {
    looked_up_ = buffers.rows("attended", looked_up_width());
    projected_ = buffers.rows("query", projection_->shape().rows());
  }

  void run(const Pass& pass, const Addends& addends) const override {
    settle_.run(pass, addends);
    for (const AttentionRun& run : pass.runs) {
      pass.ops.run(LookUpNgrams{run.sequences, pass.kv.tokens, spec_.hashing, table_,
                                run.of(looked_up_).split_heads(spec_.hashing.hashes())});
    }
    const auto projected = pass.live(projected_);
    const int64_t keys = streams_ * hidden_;
    pass.apply(Linear{pass.live(looked_up_), projection_.get(), {}, projected});
    pass.ops.run(AddNgrams{pass.live(pass.space.residual), projected.slice(1, 0, keys),
                           projected.slice(1, keys, hidden_), stream_gain_, key_gain_, epsilon_});
  }

 private:
  int64_t looked_up_width() const { return spec_.hashing.hashes() * spec_.width; }

  NgramSpec spec_;
  int64_t hidden_;
  int64_t streams_;
  float epsilon_;

  // Writes the last sublayer's output to the streams. Its norm is not used.
  ResidualNorm settle_;
  NgramTable table_;
  std::unique_ptr<Matrix> projection_;  // To a key for each stream, and then one value.
  View<const float, 2> stream_gain_;
  View<const float, 2> key_gain_;

  Activations<2> looked_up_;
  Activations<2> projected_;
};

}  // namespace

std::unique_ptr<NgramSublayer> declare_sublayer(const NgramSpec& spec,
                                                const WeightDeclarer& weights) {
  const auto& streams = weights.model().streams;
  SHOAL_CHECK(streams && streams->delay_reads, "n-grams need streams with delayed reads");
  return std::make_unique<EngramSublayer>(spec, weights);
}

}  // namespace shoal
