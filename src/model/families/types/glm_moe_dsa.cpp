// GLM-5, which has DeepSeek-V3.2's layers.

#include "model/families/readers.h"

namespace shoal {

ModelConfig read_glm_moe_dsa(const ModelKeys& keys) {
  ModelConfig model = read_decoder(keys, {.epsilon = 1e-5});
  read_sparse_attention(keys, read_mla(keys), /*usually_interleaved=*/true, model);
  read_deepseek_experts(keys, {}, model);
  return model;
}

}  // namespace shoal
