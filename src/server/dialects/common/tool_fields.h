#pragma once

// A chat request's tools, and what it asks the model to do with them.

#include "server/dialects/common/fields.h"
#include "server/generation/generation_request.h"

namespace shoal::api {

inline constexpr int64_t kMaxTools = 1024;

// Checks `tools`, and gives them with their types' usual nicknames, such as "str", corrected.
std::pair<std::vector<Tool>, Json> read_tools(const Field& tools);

// Reads tools, tool_choice and parallel_tool_calls.
ToolUse read_tool_use(const Service& service, const Field& body);

// The parts of those two, for an API that spells tools otherwise.

struct ToolFields {
  Field name;
  std::string description;
  Field parameters;
  bool strict = false;
  std::string name_prefix;
};

void check_tool_name(const Field& field);
// Lets the model call it, and gives its declaration in the form that templates take.
Json add_tool(const ToolFields& tool, ToolUse& use);
bool has_tool(const ToolUse& use, const std::string& name);
void allow_tool(const Field& from, const std::string& name, ToolUse& use);
// Whether a tool that the conversation gains is declared at the prompt's head. Templates teach the
// format of calls only there, but a change there costs the prefix cache.
inline bool declares_at_head(const ToolUse& use, bool has_answers) {
  return !has_answers || use.declarations.empty();
}
// Takes away the tool of that name, if there is one, so that another can replace it.
void remove_tool(const std::string& name, bool from_head, ToolUse& use);
// Throws an Error for what can only be a function, spelt wrongly. `usual` are its right fields.
void check_hosted_tool(const Field& tool, const char* usual);
// What the model reads where a conversation gains a tool.
inline std::string loaded_tool_text(const Json& declaration) {
  return "This tool is now available: " + to_text(declaration["function"]);
}
inline Error hosted_tool_forced(const Field& choice) {
  return choice.error(
      "forces a hosted tool, and this server runs none; offer it as a function, or let the model "
      "choose");
}
// Once its tools and its choice are known.
ToolUse settled(const Service& service, ToolUse use, bool may_call);

}  // namespace shoal::api
