#include "server/generation/tool_use.h"

#include <algorithm>

#include "text/grammar/schema/signature.h"

namespace shoal::api {

std::shared_ptr<const std::vector<ToolSignature>> signatures_of(const std::vector<Tool>& tools) {
  auto signatures = std::make_shared<std::vector<ToolSignature>>();
  for (const Tool& tool : tools)
    signatures->push_back(grammar::signature_of(tool.name, tool.schema));
  return signatures;
}

std::optional<Constraint> with_calls(const Conversation& chat, std::optional<Constraint> content) {
  const ToolUse& use = chat.tools;
  const bool constrains = use.required || std::ranges::any_of(use.tools, &Tool::strict) ||
                          !use.parallel || !use.allowed.empty() || content;
  if (use.format == nullptr || !constrains) return content;
  std::vector<CallableTool> callable;
  for (const Tool& tool : use.tools) {
    if (!use.allowed.empty() && !use.allowed.contains(tool.name)) continue;
    CallableTool& entry = callable.emplace_back(tool.name, std::nullopt, tool.path);
    if (use.required || tool.strict) entry.schema.emplace(tool.schema);
  }
  Constraint constraint{.field = "tools",
                        .forces_a_call = use.required,
                        .finds_calls_in_reasoning = !chat.separate_reasoning};
  constraint.tools = signatures_of(use.tools);
  if (use.required) {
    constraint.pattern = calls_pattern(*use.format, callable, use.parallel);
  } else if (!content) {
    constraint.pattern = text_or_calls_pattern(*use.format, callable, use.parallel);
    constraint.free_until = use.format->opening();
  } else {
    constraint.field = content->field;
    constraint.pattern =
        either(calls_pattern(*use.format, callable, use.parallel), std::move(content->pattern));
  }
  return constraint;
}

std::string numbered_call_id(const ToolFormat& format, const std::string& name, int64_t number) {
  return fmt::format("{}{}{}{}", format.before_name, name, format.before_number, number);
}

int64_t renumber_calls(const ToolFormat& format, Json& messages) {
  int64_t calls = 0;
  std::multimap<std::string, std::string> unanswered;  // The last turn's ids, old to new.
  for (Json& message : messages) {
    if (const auto id = message.find("tool_call_id"); id != message.end() && id->is_string()) {
      const auto [found, end] = unanswered.equal_range(id->get<std::string>());
      if (found != end) *id = unanswered.extract(found).mapped();
    }
    if (!message.contains("tool_calls")) continue;
    unanswered.clear();
    for (Json& call : message["tool_calls"]) {
      const std::string id = numbered_call_id(format, call["function"]["name"], calls++);
      if (call["id"].is_string()) unanswered.emplace(call["id"].get<std::string>(), id);
      call["id"] = id;
    }
  }
  return calls;
}

}  // namespace shoal::api
