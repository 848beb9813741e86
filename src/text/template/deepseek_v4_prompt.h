#pragma once

#include "text/template/encoder_input.h"

namespace shoal {

// The prompts of DeepSeek-V4 and V4.1, as DeepSeek's library deepseek-recipe writes them. They read
// the variables `thinking` and `reasoning_effort`.
MarkedText deepseek_v4_prompt(const EncoderInput& input);
MarkedText deepseek_v41_prompt(const EncoderInput& input);

}  // namespace shoal
