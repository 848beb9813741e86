#include "text/grammar/patterns.h"

#include <fmt/format.h>

namespace shoal {
namespace {

using Json = nlohmann::ordered_json;

Pattern fixed_text(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }

Pattern sequence(const std::vector<Pattern>& parts) {
  return {{"type", "sequence"}, {"elements", parts}};
}

// What models put around a marker, and the parsers drop.
Pattern line_breaks() { return regex_pattern("\\n?\\n?"); }

// The model is used to writing it, and the parsers do without.
Pattern optional_text(std::string_view text) {
  return {{"type", "optional"}, {"content", fixed_text(text)}};
}

// A block, of whose opening only `opening` is still to be written.
Pattern rest_of_block(const ToolFormat& format, std::span<const CallableTool> tools, bool several,
                      std::string_view opening) {
  // Spelling the markup out lets the model write the special tokens in it.
  Pattern list{{"type", "calls"},
               {"format", format.name},
               {"markup", format.markup()},
               {"several", several}};
  for (const CallableTool& tool : tools) {
    Json& entry = list["tools"].emplace_back(Json{{"name", tool.name}, {"path", tool.path}});
    if (tool.schema) entry["json_schema"] = *tool.schema;
  }
  std::vector parts{fixed_text(opening), list,
                    fixed_text(fmt::format("{}{}", format.padding, format.block_end))};
  if (format.reply_tags->wrap_content()) parts.push_back(optional_text(format.reply_tags->end));
  return sequence(parts);
}

}  // namespace

Pattern schema_pattern(Json schema, const std::string& path) {
  return {{"type", "json_schema"}, {"json_schema", std::move(schema)}, {"path", path}};
}

Pattern content_pattern(Json schema, const std::string& path) {
  Pattern pattern = schema_pattern(std::move(schema), path);
  pattern["is_content"] = true;
  return pattern;
}

Pattern regex_pattern(const std::string& regex) { return {{"type", "regex"}, {"pattern", regex}}; }

Pattern ebnf_pattern(const std::string& ebnf) { return {{"type", "grammar"}, {"grammar", ebnf}}; }

Pattern either(Pattern first, Pattern second) {
  return {{"type", "or"}, {"elements", Json::array({std::move(first), std::move(second)})}};
}

Pattern closed_content(const ReplyTags& tags, Pattern content) {
  if (!tags.wrap_content()) return content;
  return sequence(
      {std::move(content), optional_text(fmt::format("{}{}", tags.content_end, tags.end))});
}

Pattern calls_pattern(const ToolFormat& format, std::span<const CallableTool> tools, bool several) {
  const ReplyTags& tags = *format.reply_tags;
  return sequence({tags.wrap_content() ? optional_text(tags.content_end) : line_breaks(),
                   rest_of_block(format, tools, several, format.opening())});
}

// Whatever would make the parser start a call is either the trigger or forbidden in the text.
Pattern text_or_calls_pattern(const ToolFormat& format, std::span<const CallableTool> tools,
                              bool several) {
  std::string_view trigger = format.call_begin;
  std::string opening;
  Json forbidden = Json::array();
  if (format.tags != nullptr && !format.tags->reserved_token.empty()) {
    trigger = kDsmlOpen;
    opening = format.opening().substr(trigger.size());
  } else if (format.syntax != ToolFormat::Syntax::kTagged && !format.block_begin.empty()) {
    trigger = format.block_begin;
    opening = format.opening().substr(trigger.size());
    forbidden.push_back(format.call_begin);
  }
  const Json rule = Json::array({trigger, rest_of_block(format, tools, several, opening)});
  return {{"type", "dispatch"},
          {"rules", Json::array({rule})},
          {"loop", false},
          {"excludes", std::move(forbidden)}};
}

Pattern through_reasoning(const ReplyTags& tags, Pattern text_or_calls) {
  text_or_calls["markup"] = tags.markup();
  return text_or_calls;
}

Pattern after_reasoning(ReasoningStart start, std::string_view also_end, const ReplyTags& tags,
                        Pattern answer) {
  if (start == ReasoningStart::kNever) return answer;
  Pattern thoughts{{"type", "any_text"}, {"excludes", Json::array()}};
  if (!also_end.empty()) thoughts["excludes"].push_back(also_end);
  const bool tagged = start == ReasoningStart::kTagged;
  const Pattern block{{"type", "tag"},
                      {"begin", tagged ? tags.think_begin : ""},
                      {"content", std::move(thoughts)},
                      {"end", tags.think_end},
                      {"markup", tags.think_begin}};  // The model may write it even if it need not.
  Pattern reasoning =
      sequence({block, tags.wrap_content() ? fixed_text(tags.content_begin) : line_breaks()});
  if (tagged) reasoning = Pattern{{"type", "optional"}, {"content", reasoning}};
  return sequence({std::move(reasoning), std::move(answer)});
}

}  // namespace shoal
