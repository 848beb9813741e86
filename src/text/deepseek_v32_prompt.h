#pragma once

#include "text/chat_template.h"

namespace shoal {

// DeepSeek-V3.2's prompt, for which the model ships a Python encoder and no template. The variable
// `thinking` chooses the mode. Throws invalid_field for a conversation that the format cannot hold.
std::string deepseek_v32_prompt(const ChatInput& input);

}  // namespace shoal
