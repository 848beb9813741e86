#pragma once

#include "reply/formats.h"

namespace shoal::api {

// How the model's replies are parsed and constrained. A null format leaves that part as content.
struct ReplyOptions {
  const ToolFormat* tool_format = nullptr;
  const ReasoningFormat* reasoning_format = nullptr;
  bool compact_json = false;
};

}  // namespace shoal::api
