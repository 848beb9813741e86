#pragma once

#include "text/template/encoder_input.h"

namespace shoal {

// Kimi-K3's prompt, for which the model ships a Python encoder and no template. It reads the
// variables `thinking`, and `thinking_effort` or else `reasoning_effort`.
MarkedText kimi_k3_prompt(const EncoderInput& input);

}  // namespace shoal
