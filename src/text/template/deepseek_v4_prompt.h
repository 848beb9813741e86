#pragma once

#include "text/template/encoder_input.h"

namespace shoal {

// DeepSeek-V4's prompt, as DeepSeek's library deepseek-recipe writes it. It reads the variables
// `thinking` and `reasoning_effort`.
MarkedText deepseek_v4_prompt(const EncoderInput& input);

}  // namespace shoal
