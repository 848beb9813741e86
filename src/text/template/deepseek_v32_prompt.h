#pragma once

#include "text/template/encoder_input.h"

namespace shoal {

// DeepSeek-V3.2's prompt, for which the model ships a Python encoder and no template. The variable
// `thinking` chooses the mode.
MarkedText deepseek_v32_prompt(const EncoderInput& input);

}  // namespace shoal
