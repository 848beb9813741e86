#include "text/template/dsml.h"

namespace shoal::dsml {

using jinja::Value;

bool asks_for_thinking(const jinja::Variables& variables) {
  return variables.contains("thinking") && variables.at("thinking").truthy();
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

MarkedText parameters(const Value& arguments, const Tags& tags) {
  MarkedText text;
  for (const auto& [key, value] : arguments.entries()) {
    text.append(concatenated("<｜DSML｜", tags.lead, "parameter name=\"", key.text(),
                             fmt::format(R"(" string="{}">)", value.is_string()),
                             value.is_string() ? value.text() : python_json(value), "</｜DSML｜",
                             tags.lead, "parameter>\n"));
  }
  return text;
}

MarkedText call_block(const jinja::Items& calls, const Tags& tags,
                      const std::function<MarkedText(const Value& arguments)>& body) {
  if (calls.empty()) return {};
  MarkedText text = concatenated("\n\n<｜DSML｜", tags.lead, tags.block, ">\n");
  for (const Value& call : calls) {
    const Value function = member(call, "function");
    text.append(concatenated(
        "<｜DSML｜", tags.lead, "invoke name=\"", text_of(member(function, "name")), "\">\n",
        body(member(function, "arguments")), "</｜DSML｜", tags.lead, "invoke>\n"));
  }
  return text.append(concatenated("</｜DSML｜", tags.lead, tags.block, ">"));
}

}  // namespace shoal::dsml
