#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "text/output/formats.h"

namespace shoal::api {

// How chats are read, and replies parsed and constrained. A null format leaves that part as
// content.
struct ReplyOptions {
  const ToolFormat* tool_format = nullptr;
  const ReasoningFormat* reasoning_format = nullptr;
  // Whether the flag is `auto`, which leaves the format to be chosen once the template is read.
  bool auto_tool_format = true;
  bool auto_reasoning_format = true;
  nlohmann::ordered_json template_defaults;  // For a request's chat_template_kwargs. May be null.
  nlohmann::ordered_json encoder_defaults;   // The same, below those, if the prompt is built in.
  bool compact_json = false;
  std::optional<std::string> json_whitespace;  // A regular expression.
  bool special_tokens_in_messages = false;
};

}  // namespace shoal::api
