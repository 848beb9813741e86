// Qwen3.5 to 3.8 without experts.

#include "model/families/hybrid_readers.h"

namespace shoal {

ModelConfig read_qwen3_5(const ModelKeys& keys) {
  return read_qwen_hybrid(keys, /*has_experts=*/false);
}

}  // namespace shoal
