// Kimi-K2.5 to K2.7: Kimi-K2 beside a vision tower, which is not read.

#include "model/families/readers.h"

namespace shoal {

ModelConfig read_kimi_k25(const ModelKeys& keys) {
  if (keys.has("index_topk")) {
    throw keys.wrong("index_topk", "this family has no sparse attention",
                     "serve the text model without its wrapper");
  }
  ModelConfig model = read_decoder(keys);
  set_attention(model, read_mla(keys));
  read_deepseek_experts(keys, {}, model);

  TensorNames& names = model.names;
  for (std::string* name : {&names.embedding, &names.layers, &names.final_norm, &names.head})
    name->insert(0, "language_model.");
  names.aliases = {
      {"language_model.model.layers.", "language_model.model.blocks."},  // save_pretrained's.
      {"language_model.model.", "model.language_model."},                // Transformers' modules.
      {"language_model.model.", "language_model."},                      // SGLang takes this too.
      {"language_model.", ""}};  // The text model's own, which the published `ignore` uses.
  return model;
}

}  // namespace shoal
