#pragma once

// Descriptions of what a reply may be. Each is the JSON of one of xgrammar's structural-tag
// formats, the one notation in which schemas, regular expressions, EBNF and markers all combine.
// Schemas and lists of calls have forms of our own, which convert_schemas turns into EBNF.
//
// A `path` says where a request gave a schema. One that is empty or starts with a dot goes on from
// the field of the whole constraint, so that equal constraints in a batch compile once.

#include <nlohmann/json.hpp>
#include <optional>
#include <span>

#include "text/output/formats.h"

namespace shoal {

using Pattern = nlohmann::ordered_json;

struct CallableTool {
  std::string name;
  std::optional<nlohmann::ordered_json> schema;  // Of its arguments, if they must keep to it.
  std::string path;
};

// A value among other text, or one that is all of the answer's content.
Pattern schema_pattern(nlohmann::ordered_json schema, const std::string& path);
Pattern content_pattern(nlohmann::ordered_json schema, const std::string& path);
Pattern regex_pattern(const std::string& regex);
Pattern ebnf_pattern(const std::string& ebnf);
Pattern either(Pattern first, Pattern second);

// A reply's content, and then any tags that close it and the reply.
Pattern closed_content(const ReplyTags& tags, Pattern content);
// A block of calls and nothing else.
Pattern calls_pattern(const ToolFormat& format, std::span<const CallableTool> tools, bool several);
// Any text, which may end in a block of calls.
Pattern text_or_calls_pattern(const ToolFormat& format, std::span<const CallableTool> tools,
                              bool several);

// Free reasoning, and then `answer`. The reasoning must end with its tag, and not at `also_end`.
Pattern after_reasoning(ReasoningStart start, std::string_view also_end, const ReplyTags& tags,
                        Pattern answer);
// In place of that, for free text whose first call also ends the reasoning.
Pattern through_reasoning(const ReplyTags& tags, Pattern text_or_calls);

}  // namespace shoal
