// Qwen3's models with experts.

#include <algorithm>

#include "model/families/readers.h"

namespace shoal {

ModelConfig read_qwen3_moe(const ModelKeys& keys) {
  ModelConfig model = read_decoder(keys);
  GqaSpec gqa = read_gqa(keys);
  gqa.qk_norm = QkNormSpan::kEachHead;
  set_attention(model, gqa);

  const bool newer = keys.has("num_local_experts") && !keys.has("num_experts");
  const int64_t experts = keys.size(newer ? "num_local_experts" : "num_experts");
  const MoeSpec moe{.width = keys.size("moe_intermediate_size"),
                    .routing = {.normalize = keys.flag("norm_topk_prob", false)}};
  const int64_t period = keys.size("decoder_sparse_step", 1);
  const std::vector<int64_t> dense = keys.integers("mlp_only_layers");
  std::vector<bool> in_layer(model.layers.size());
  for (int64_t layer = 0; layer < model.layer_count(); ++layer) {
    in_layer[layer] = (layer + 1) % period == 0 && std::ranges::count(dense, layer) == 0;
  }
  set_experts(keys, experts, moe, in_layer, model);
  return model;
}

}  // namespace shoal
