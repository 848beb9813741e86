#pragma once

#include "text/template/jinja/value.h"

namespace shoal {

// DeepSeek-V4's prompt, as DeepSeek's library deepseek-recipe writes it. It takes a template's
// variables, with `thinking` and `reasoning_effort`, and the schema that the reply must keep to, or
// None. Throws invalid_field for a conversation that the format cannot hold.
MarkedText deepseek_v4_prompt(const jinja::Variables& variables, bool continue_final_message,
                              const jinja::Value& response_schema);

}  // namespace shoal
