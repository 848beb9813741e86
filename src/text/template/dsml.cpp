#include "text/template/dsml.h"

#include "text/template/jinja/operators.h"
#include "text/template/jinja/printing.h"

namespace shoal::dsml {

using jinja::Value;

Value member(const Value& object, const char* key) {
  const Value* found = object.is(Value::Type::kDict) ? find_entry(object.entries(), key) : nullptr;
  return found != nullptr ? *found : nullptr;
}

jinja::Items items_of(const Value& list) {
  return list.has_items() ? list.items() : jinja::Items();
}

MarkedText python_json(const Value& value) { return to_json(value, {}); }

MarkedText text_of(const Value& value) {
  return value.is_string() ? value.text() : value.is_none() ? MarkedText() : python_json(value);
}

std::string role_of(const Value& message) { return text_of(member(message, "role")).str(); }

bool asks_for_thinking(const jinja::Variables& variables) {
  return variables.contains("thinking") && variables.at("thinking").truthy();
}

Error wrong_message(size_t index, const std::string& problem) {
  return invalid_field(fmt::format("messages[{}]", index), problem);
}

Error unknown_role(size_t index) {
  return wrong_message(
      index, "has a role that this model lacks; use system, developer, user, assistant or tool");
}

void check_results(const jinja::Items& messages) {
  size_t calls = 0;
  size_t results = 0;
  for (size_t index = 0; index <= messages.size(); ++index) {
    const Value message = index < messages.size() ? messages[index] : nullptr;
    const std::string role = role_of(message);
    if (role == "tool") {
      if (++results <= calls) continue;
      throw wrong_message(index, "is a tool's result, but no call is waiting for one");
    }
    if (results > 0 && results < calls) {
      throw wrong_message(
          index - results - 1,
          fmt::format("makes {} calls, but results follow for only {}; send one for each", calls,
                      results));
    }
    calls = role == "assistant" ? items_of(member(message, "tool_calls")).size() : 0;
    results = 0;
  }
}

MarkedText schema_section(const Value& schema) {
  return concatenated(
      "\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n",
      python_json(schema));
}

MarkedText parameters(const Value& arguments) {
  MarkedText text;
  for (const auto& [key, value] : arguments.entries()) {
    text.append(concatenated("<｜DSML｜parameter name=\"", key.text(),
                             fmt::format(R"(" string="{}">)", value.is_string()),
                             value.is_string() ? value.text() : python_json(value),
                             "</｜DSML｜parameter>\n"));
  }
  return text;
}

MarkedText call_block(const jinja::Items& calls, std::string_view block_name,
                      MarkedText (*body)(const Value& arguments)) {
  if (calls.empty()) return {};
  MarkedText text = concatenated("\n\n<｜DSML｜", block_name, ">\n");
  for (const Value& call : calls) {
    const Value function = member(call, "function");
    text.append(concatenated("<｜DSML｜invoke name=\"", text_of(member(function, "name")), "\">\n",
                             body(member(function, "arguments")), "</｜DSML｜invoke>\n"));
  }
  return text.append(concatenated("</｜DSML｜", block_name, ">"));
}

}  // namespace shoal::dsml
