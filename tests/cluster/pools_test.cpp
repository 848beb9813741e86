#include "cluster/transfer/pools.h"

#include <gtest/gtest.h>

#include "compute/reference/reference_device.h"
#include "model/decoder/loader.h"
#include "model/families/families.h"
#include "model/plan/buffers.h"

namespace shoal::transfer {
namespace {

// At 4 ranks the two grouped-query layers have entries of one width, which hold different heads.
ModelConfig model_with_three_kinds_of_entry() {
  ModelConfig model = parse_model_config(R"({"model_type": "llama", "vocab_size": 64,
    "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 4,
    "intermediate_size": 8, "max_position_embeddings": 16})");
  model.layers[1].attention = GqaSpec{.heads = 4, .kv_heads = 2, .head_dim = 8};
  model.layers[2].attention = MlaSpec{.heads = 4, .latent = 6, .nope = 2, .rope = 2, .value = 2};
  return model;
}

RemotePools pools_of_rank(int64_t rank, int64_t ranks) {
  const std::unique_ptr<Device> device = make_reference_device();
  MemoryPlan plan =
      make_plan(model_with_three_kinds_of_entry(), {.layout = {.tp = ranks}, .page_size = 1},
                {false, 64 * kGiB}, device->sizing());
  plan.layout.rank = rank;
  plan.kv_pages = 0;
  const LoadedWeights loaded =
      load_weights(plan.model, plan.layout, false, *dummy_source(), *device, [](int64_t) {});
  KvPools kv = declare_caches(plan, loaded.weights.layers, device->sizing(),
                              [](int64_t) { return nullptr; });
  kv.tokens = {nullptr, {1, 1}};
  return {std::to_string(rank), pools_of(kv)};
}

TEST(Pools, OneRankFindsEveryEntryOfMixedLayersAmongFour) {
  const std::vector group{pools_of_rank(0, 4), pools_of_rank(1, 4), pools_of_rank(2, 4),
                          pools_of_rank(3, 4)};
  const RemotePools own = pools_of_rank(0, 1);
  ASSERT_EQ(own.pools.size(), 4);
  EXPECT_EQ(own.pools[1].layers, 2);  // The first and the last.
  Pull pull = plan_pull(own, group, 0);
  pull.from_pages = {PageId{1}};
  EXPECT_EQ(pull.workers.size(), 4);
  // A token's id and its FP32 entries, each once.
  EXPECT_EQ(pull.bytes(), 4 * (1 + 2 * 64 + 32 + 8));
}

}  // namespace
}  // namespace shoal::transfer
