#include "text/deepseek_v32_prompt.h"

#include "base/error.h"
#include "text/jinja/printing.h"

namespace shoal {
namespace {

using Json = nlohmann::ordered_json;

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
constexpr std::string_view kSchemaPreamble =
    "## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n";
constexpr std::string_view kDeveloperLeadIn = "\n\n# The user's message is: ";

// Null if there is none.
const Json& member(const Json& object, const char* key) {
  static const Json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

std::string python_json(const Json& value) {
  return jinja::to_json(jinja::Value::from_json(value), {});
}

std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.is_null() ? "" : python_json(value);
}

std::string declarations(const Json& tools, const Json& response_format) {
  std::string text;
  if (!tools.empty()) {
    text = fmt::format("\n\n{}<functions>\n", kToolsPreamble);
    for (const Json& tool : tools) text += python_json(member(tool, "function")) + "\n";
    text += "</functions>\n";
  }
  if (!response_format.empty()) {
    text += fmt::format("\n\n{}{}", kSchemaPreamble, python_json(response_format));
  }
  return text;
}

// Arguments that are no object were written so by the model, and are shown as they are.
std::string parameters(const Json& arguments) {
  if (!arguments.is_object()) return text_of(arguments);
  std::string text;
  for (const auto& [key, value] : arguments.items()) {
    text += fmt::format(R"({}<｜DSML｜parameter name="{}" string="{}">{}</｜DSML｜parameter>)",
                        text.empty() ? "" : "\n", key, value.is_string(),
                        value.is_string() ? text_of(value) : python_json(value));
  }
  return text;
}

std::string call_block(const Json& calls) {
  if (calls.empty()) return "";
  std::string text = "\n\n<｜DSML｜function_calls>\n";
  for (const Json& call : calls) {
    const Json& function = member(call, "function");
    text +=
        fmt::format("<｜DSML｜invoke name=\"{}\">\n{}\n</｜DSML｜invoke>\n",
                    text_of(member(function, "name")), parameters(member(function, "arguments")));
  }
  return text + "</｜DSML｜function_calls>";
}

class Encoder {
 public:
  explicit Encoder(const ChatInput& input) : input_(input) {
    if (!jinja::Value::from_json(member(input.variables, "thinking")).truthy()) return;
    thinks_from_ = 0;
    for (size_t i = 0; i < input.messages.size(); ++i) {
      const Json& role = member(input.messages[i], "role");
      if (role == "user" || role == "developer") thinks_from_ = i;
    }
  }

  std::string encode() {
    std::string prompt = "<｜begin▁of▁sentence｜>";
    if (member(input_.messages[0], "role") != "system") prompt += declarations(input_.tools, {});
    for (index_ = 0; index_ < input_.messages.size(); ++index_) {
      prompt += turn(input_.messages[index_]);
    }
    if (results_ > 0) require_all_results();
    return prompt;
  }

 private:
  std::string turn(const Json& message) {
    const std::string role = text_of(member(message, "role"));
    const std::string content = text_of(member(message, "content"));
    if (role == "tool") return result(content);
    if (results_ > 0) require_all_results();
    calls_ = results_ = 0;
    if (role == "assistant") return assistant(message, content);
    if (role == "user") return user(content);
    const bool takes_tools = role == "system" && index_ == 0 && !input_.tools.empty();
    const std::string declared = declarations(takes_tools ? input_.tools : member(message, "tools"),
                                              member(message, "response_format"));
    if (role == "system") return content + declared;
    if (role == "developer")
      return user(fmt::format("{}{}{}", declared, kDeveloperLeadIn, content));
    throw wrong("has a role that this model lacks; use system, developer, user, assistant or tool");
  }

  // Reasoning is kept only since the last user turn.
  bool thinks() const { return index_ >= thinks_from_; }
  const char* reply_start() const { return thinks() ? "<think>" : "</think>"; }

  std::string user(const std::string& content) const {
    return fmt::format("<｜User｜>{}<｜Assistant｜>{}", content, reply_start());
  }

  std::string assistant(const Json& message, const std::string& content) {
    const Json& calls = member(message, "tool_calls");
    const std::string reasoning = text_of(member(message, "reasoning_content"));
    const bool continued = input_.continue_final_message && index_ + 1 == input_.messages.size();
    if (thinks() && reasoning.empty() && calls.empty() && !continued) {
      throw wrong(
          "follows the last user turn, so in thinking mode it needs reasoning_content or "
          "tool_calls");
    }
    calls_ = calls.size();
    return fmt::format("{}{}{}{}", thinks() ? reasoning + "</think>" : "", content,
                       call_block(calls), continued ? "" : "<｜end▁of▁sentence｜>");
  }

  // Results are matched to calls by position.
  std::string result(const std::string& content) {
    if (++results_ > calls_) throw wrong("is a tool's result, but no call is waiting for one");
    return fmt::format(
        "{}\n<result>{}</result>{}", results_ == 1 ? "\n\n<function_results>" : "", content,
        results_ == calls_ ? fmt::format("\n</function_results>\n\n{}", reply_start()) : "");
  }

  void require_all_results() const {
    if (results_ == calls_) return;
    throw invalid_field(
        fmt::format("messages[{}]", index_ - results_ - 1),
        fmt::format("makes {} calls, but results follow for only {}; send one for each", calls_,
                    results_));
  }

  Error wrong(const std::string& problem) const {
    return invalid_field(fmt::format("messages[{}]", index_), problem);
  }

  const ChatInput& input_;
  size_t thinks_from_ = SIZE_MAX;
  size_t index_ = 0;
  size_t calls_ = 0;  // Of the last assistant turn.
  size_t results_ = 0;
};

}  // namespace

std::string deepseek_v32_prompt(const ChatInput& input) { return Encoder(input).encode(); }

}  // namespace shoal
