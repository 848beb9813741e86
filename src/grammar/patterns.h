#pragma once

// Descriptions of what a reply may be. Each is the JSON of one of xgrammar's structural-tag
// formats, the one notation in which schemas, regular expressions, EBNF and markers all combine.

#include <nlohmann/json.hpp>
#include <span>

#include "reply/formats.h"

namespace shoal {

using Pattern = nlohmann::ordered_json;

struct CallableTool {
  std::string name;
  nlohmann::ordered_json schema;  // Of its arguments.
};

Pattern schema_pattern(nlohmann::ordered_json schema);
Pattern regex_pattern(const std::string& regex);
Pattern ebnf_pattern(const std::string& ebnf);
Pattern either(Pattern first, Pattern second);

// A block of calls and nothing else.
Pattern calls_pattern(const ToolFormat& format, std::span<const CallableTool> tools, bool several);
// Any text, which may end in a block of calls.
Pattern text_or_calls_pattern(const ToolFormat& format, std::span<const CallableTool> tools,
                              bool several);

// Free reasoning, and then `answer`. The reasoning must end with </think>, and not at `also_end`.
Pattern after_reasoning(ReasoningStart start, std::string_view also_end, Pattern answer);

}  // namespace shoal
