// A model whose layers are of several kinds and shapes.

#include <gtest/gtest.h>

#include "runtime/runner/bench.h"

namespace shoal {
namespace {

// Dummy weights with which only one layer's attention reaches the residual stream.
class OneAttention final : public TensorSource {
 public:
  explicit OneAttention(int64_t layer) : prefix_(fmt::format("model.layers.{}.", layer)) {}

  MatrixSource matrix(const TensorName& name, WeightFormat format) override {
    if (!name.name.ends_with("o_proj.weight") || name.name.starts_with(prefix_)) {
      return dummy_->matrix(name, format);
    }
    zeros_.assign(name.columns, BF16{});
    return {reinterpret_cast<const std::byte*>(zeros_.data()), WeightFormat::kBF16, name.rows,
            name.columns, 0};
  }
  std::vector<float> vector(const TensorName& name) override { return dummy_->vector(name); }
  HostTable table(const TensorName& name) override { return dummy_->table(name); }

 private:
  std::string prefix_;
  std::unique_ptr<TensorSource> dummy_ = dummy_source();
  std::vector<BF16> zeros_;
};

// MLA, two shapes of grouped-query attention of which one has its own RoPE, and a second MLA.
ModelConfig mixed_model(bool sparse) {
  ModelConfig model = parse_model_config(kLatentModel, R"({"num_hidden_layers": 4})");
  model.layers[1].attention =
      GqaSpec{.heads = 4, .kv_heads = 2, .head_dim = 64, .qk_norm = QkNormSpan::kEachHead};
  model.layers[1].rope = RopeConfig{.theta = 50};
  model.layers[2] = {GqaSpec{.heads = 3,
                             .kv_heads = 1,
                             .head_dim = 128,
                             .unrotated = 64,
                             .qk_norm = QkNormSpan::kAllHeads},
                     DenseFfnSpec{384}};
  MlaSpec wide{.heads = 3, .query_rank = 64, .latent = 512, .nope = 128, .rope = 64, .value = 128};
  if (sparse) {
    wide.top_k = 8;
    wide.indexer = IndexerSpec{.heads = 4, .head_dim = 128};
  }
  model.layers[3] = {wide, MoeSpec{.width = 64}};
  return model;
}

class MixedLayers : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const auto reason = why_unavailable(GetParam())) GTEST_SKIP() << *reason;
  }

  // Each layer must give the bits that it gives in a model with no other kind of attention.
  static void expect_each_as_alone(const ModelConfig& mixed, const PlanOptions& options,
                                   int64_t prompt) {
    const auto logprobs_of = [&](const ModelConfig& model, int64_t layer) {
      const std::unique_ptr<Device> device = open_device(GetParam(), 2);
      OneAttention weights(layer);
      Bench bench(*device, model, options, weights);
      return bench.run({scored_request(prompt, 3, 1)});
    };
    Logprobs2d previous;
    for (int64_t layer = 0; layer < mixed.layer_count(); ++layer) {
      ModelConfig uniform = mixed;
      uniform.rope = mixed.rope_of(layer);
      for (LayerSpec& spec : uniform.layers) spec = {mixed.layers[layer].attention, spec.ffn};
      const Logprobs2d actual = logprobs_of(mixed, layer);
      EXPECT_EQ(actual, logprobs_of(uniform, layer)) << "layer " << layer;
      EXPECT_NE(actual, std::exchange(previous, actual)) << "layer " << layer;
    }
  }
};

TEST_P(MixedLayers, ThePlanIsWhatTheRunnerAllocates) {
  const std::unique_ptr<Device> device = open_device(GetParam(), 2);
  const Bench bench(*device, mixed_model(true),
                    {.max_running_requests = 2,
                     .chunked_prefill_size = 32,
                     .fp8_kv = true,
                     .mtp = true,
                     .draft_tokens = 2},
                    *dummy_source());
  EXPECT_EQ(device->allocated_bytes(), bench.plan.bytes.allocated());
  // Three MLA entries with the MTP layer's, two grouped-query entries, and one index key.
  EXPECT_EQ(bench.plan.kv_bytes_per_token, 3 * 656 + 4 * (64 + 4) + (2 * 128 + 16) + (128 + 4));
}

TEST_P(MixedLayers, EachLayerGivesWhatItGivesAmongItsOwnKind) {
  expect_each_as_alone(
      mixed_model(true),
      {.max_running_requests = 1, .chunked_prefill_size = 16, .deterministic = true}, 20);
}

TEST_P(MixedLayers, EachLayerTakesALongRow) {
  expect_each_as_alone(
      mixed_model(false),
      {.context_length = 160, .max_running_requests = 1, .chunked_prefill_size = 128}, 128);
}

INSTANTIATE_TEST_SUITE_P(Devices, MixedLayers, testing::Values("cpu", "cuda", "cuda_fa3"),
                         [](const auto& device) { return device.param; });

}  // namespace
}  // namespace shoal
