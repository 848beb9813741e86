#include "text/template/deepseek_v32_prompt.h"

#include "text/template/dsml.h"

namespace shoal {
namespace dsml {
namespace {

using jinja::Value;

constexpr Tags kV32Tags{"function_calls", ""};

// The model was trained on these exact words. Some copies of its encoder lose the blank lines.
constexpr std::string_view kToolsPreamble = R"(## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
)";
constexpr std::string_view kDeveloperLeadIn = "\n\n# The user's message is: ";

MarkedText declarations(const Value& tools, const Value& response_format) {
  MarkedText text;
  if (tools.truthy()) {
    text = concatenated("\n\n", kToolsPreamble, "<functions>\n");
    for (const Value& tool : items_of(tools))
      text.append(python_json(member(tool, "function"))).append("\n");
    text.append("</functions>\n");
  }
  if (response_format.truthy()) text.append(schema_section(response_format));
  return text;
}

// Arguments that are no object were written so by the model, and are shown as they are.
MarkedText v32_arguments(const Value& arguments) {
  if (!arguments.is(Value::Type::kDict)) return concatenated(text_of(arguments), "\n");
  return arguments.truthy() ? parameters(arguments, kV32Tags) : MarkedText("\n");
}

class V32Encoder {
 public:
  V32Encoder(const jinja::Variables& variables, bool continues)
      : messages_(variables.at("messages").items()),
        tools_(variables.at("tools")),
        opens_reply_(variables.at("add_generation_prompt").truthy()),
        continues_(continues) {
    if (!asks_for_thinking(variables)) return;
    thinks_from_ = 0;
    for (size_t i = 0; i < messages_.size(); ++i) {
      const std::string role = role_of(messages_[i]);
      if (role == "user" || role == "developer") thinks_from_ = i;
    }
  }

  MarkedText encode() {
    check_results(messages_);
    MarkedText prompt = concatenated(kBegin);
    if (role_of(messages_[0]) != "system") prompt.append(declarations(tools_, nullptr));
    for (index_ = 0; index_ < messages_.size(); ++index_) prompt.append(turn(messages_[index_]));
    return prompt;
  }

 private:
  MarkedText turn(const Value& message) {
    const std::string role = role_of(message);
    const MarkedText content = text_of(member(message, "content"));
    if (role == "tool") return result(content);
    calls_ = results_ = 0;
    if (role == "assistant") return assistant(message, content);
    if (role == "user") return user(content);
    const bool takes_tools = role == "system" && index_ == 0 && tools_.truthy();
    const MarkedText declared = declarations(takes_tools ? tools_ : member(message, "tools"),
                                             member(message, "response_format"));
    if (role == "system" && index_ > 0 && role_of(messages_[index_ - 1]) != "assistant" &&
        role_of(messages_[index_ - 1]) != "system") {
      throw wrong_message(index_,
                          "is a system message where the model would take it for its own words");
    }
    if (role == "system") return concatenated(content, declared);
    if (role == "developer") return user(concatenated(declared, kDeveloperLeadIn, content));
    throw unknown_role(index_);
  }

  bool is_last() const { return index_ + 1 == messages_.size(); }
  // Reasoning is kept only since the last user turn.
  bool thinks() const { return index_ >= thinks_from_; }

  std::string reply_start(std::string_view lead) const {
    if (is_last() && !opens_reply_) return "";
    return fmt::format("{}{}", lead, thinks() ? "<think>" : "</think>");
  }

  MarkedText user(const MarkedText& content) const {
    return concatenated(kUser, content, reply_start(kAssistant));
  }

  MarkedText assistant(const Value& message, const MarkedText& content) {
    const jinja::Items calls = items_of(member(message, "tool_calls"));
    const MarkedText reasoning = text_of(member(message, "reasoning_content"));
    const bool continued = continues_ && is_last();
    if (thinks() && reasoning.size() == 0 && calls.empty() && !continued) {
      throw wrong_message(
          index_,
          "follows the last user turn, so in thinking mode it needs reasoning_content or "
          "tool_calls");
    }
    calls_ = calls.size();
    return concatenated(thinks() ? concatenated(reasoning, "</think>") : MarkedText(), content,
                        call_block(calls, kV32Tags, v32_arguments), continued ? "" : kEnd);
  }

  MarkedText result(const MarkedText& content) {
    ++results_;
    return concatenated(results_ == 1 ? "\n\n<function_results>" : "", "\n<result>", content,
                        "</result>",
                        results_ == calls_ ? "\n</function_results>" + reply_start("\n\n") : "");
  }

  const jinja::Items& messages_;
  const Value& tools_;
  bool opens_reply_;
  bool continues_;
  size_t thinks_from_ = SIZE_MAX;
  size_t index_ = 0;
  size_t calls_ = 0;  // Of the last assistant turn.
  size_t results_ = 0;
};

}  // namespace
}  // namespace dsml

MarkedText deepseek_v32_prompt(const EncoderInput& input) {
  return dsml::V32Encoder(input.variables, input.continues).encode();
}

}  // namespace shoal
