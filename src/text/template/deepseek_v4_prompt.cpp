#include "text/template/deepseek_v4_prompt.h"

#include <optional>
#include <utility>

#include "text/template/dsml.h"

namespace shoal {
namespace dsml {
namespace {

using jinja::Value;

// The model was trained on these exact words.
constexpr std::string_view kHighEffort =
    "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
    "You MUST be very thorough in your thinking and comprehensively decompose the problem to "
    "resolve the root cause, rigorously stress-testing your logic against all potential paths, "
    "edge cases, and adversarial scenarios.\n"
    "Explicitly write out your entire deliberation process, documenting every intermediate step, "
    "considered alternative, and rejected hypothesis to ensure absolutely no assumption is left "
    "unchecked.\n\n";
constexpr std::string_view kMaxEffort =
    "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\n"
    "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: "
    "exhaustively decompose the problem into its most fundamental components, trace every causal "
    "chain to its root, and resolve the underlying cause rather than any surface symptom.\n"
    "Do not stop reasoning until you have independently verified the solution from multiple angles "
    "and are certain that no assumption remains unchecked and no error remains undiscovered.\n\n";
constexpr std::string_view kBeforeTools = R"(

## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "<｜DSML｜tool_calls>" block like the following:

<｜DSML｜tool_calls>
<｜DSML｜invoke name="$TOOL_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$TOOL_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

)";
constexpr std::string_view kAfterTools =
    "\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool "
    "calls.\n";
constexpr std::string_view kAnyObject =
    "\n\nYou are a helpful assistant designed to output JSON.\n"
    "## Response Format:\n\nReply with JSON object ONLY.";

std::string_view effort_section(const jinja::Variables& variables) {
  const auto given = variables.find("reasoning_effort");
  if (given == variables.end() || given->second.is_none()) return kHighEffort;
  const std::string effort = text_of(given->second).str();
  if (effort == "minimal" || effort == "low") return "";
  if (effort == "ultra" || effort == "max") return kMaxEffort;
  if (effort == "none" || effort == "medium" || effort == "high" || effort == "xhigh")
    return kHighEffort;
  throw invalid_field("reasoning_effort",
                      "must be the name of a level for this model; use low, high or max");
}

MarkedText tools_section(const jinja::Items& tools) {
  MarkedText text = concatenated(kBeforeTools);
  for (const Value& tool : tools) {
    const Value function = member(tool, "function");
    const auto field = [&](const char* key, const char* otherwise) {
      const Value value = member(function, key);
      return value.is_none() ? MarkedText(otherwise) : python_json(value);
    };
    text.append(concatenated("{\"name\": ", field("name", "\"\""),
                             ", \"description\": ", field("description", "\"\""),
                             ", \"parameters\": ", field("parameters", "{}"), "}\n"));
  }
  return text.append(kAfterTools);
}

void add_paragraph(MarkedText& text, const MarkedText& more) {
  text.append(text.size() > 0 && more.size() > 0 ? "\n\n" : "").append(more);
}

// The format has one place for instructions, before the first turn.
MarkedText instructions(const jinja::Items& messages, const jinja::Items& tools,
                        const Value& schema) {
  MarkedText text;
  for (const Value& message : messages) {
    const std::string role = role_of(message);
    if (role == "system" || role == "developer")
      add_paragraph(text, text_of(member(message, "content")));
  }
  if (!tools.empty()) text.append(tools_section(tools));
  if (allows_any_object(schema)) {
    text.append(kAnyObject);
  } else if (!schema.is_none()) {
    text.append(schema_section(schema));
  }
  return text;
}

// Arguments that are no object become the one member of one.
MarkedText v4_arguments(const Value& arguments) {
  if (arguments.is(Value::Type::kDict)) return parameters(arguments);
  return parameters(
      Value(jinja::Entries{{Value(MarkedText("arguments")), Value(text_of(arguments))}}));
}

// A turn that is continued with nothing said yet is still reasoning.
MarkedText assistant_turn(const Value& message, bool shows_reasoning, bool is_continued) {
  const MarkedText said =
      concatenated(text_of(member(message, "content")),
                   call_block(items_of(member(message, "tool_calls")), "tool_calls", v4_arguments));
  MarkedText text = concatenated(kAssistant);
  if (shows_reasoning) text.append("<think>").append(text_of(member(message, "reasoning_content")));
  if (shows_reasoning && is_continued && said.size() == 0) return text;
  return text.append(concatenated("</think>", said, is_continued ? "" : kEnd));
}

// All that comes between two of the assistant's turns: any results, and then any user messages.
class UserTurn {
 public:
  void add(const MarkedText& content, bool is_result) {
    if (is_result) {
      add_paragraph(results_, concatenated("<tool_result>", content, "</tool_result>"));
    } else {
      add_paragraph(said_ ? *said_ : said_.emplace(), content);
    }
  }

  MarkedText text() const {
    if (!said_) return results_.size() > 0 ? concatenated(kUser, results_) : MarkedText();
    return concatenated(kUser, results_, results_.size() > 0 ? "\n\n" : "", *said_);
  }

 private:
  MarkedText results_;
  std::optional<MarkedText> said_;
};

MarkedText v4_prompt(const jinja::Variables& variables, bool continues, const Value& schema) {
  const jinja::Items& messages = variables.at("messages").items();
  const jinja::Items tools = items_of(variables.at("tools"));
  const bool thinks = asks_for_thinking(variables);
  check_results(messages);
  MarkedText prompt = concatenated(kBegin, thinks ? effort_section(variables) : "",
                                   instructions(messages, tools, schema));
  UserTurn user_turn;
  for (size_t index = 0; index < messages.size(); ++index) {
    const Value& message = messages[index];
    const std::string role = role_of(message);
    if (role == "assistant") {
      prompt.append(std::exchange(user_turn, {}).text());
      // Earlier reasoning is kept only where there are tools.
      const bool is_continued = continues && index + 1 == messages.size();
      prompt.append(
          assistant_turn(message, thinks && (is_continued || !tools.empty()), is_continued));
    } else if (role == "user" || role == "tool") {
      user_turn.add(text_of(member(message, "content")), role == "tool");
    } else if (role != "system" && role != "developer") {
      throw unknown_role(index);
    }
  }
  prompt.append(std::exchange(user_turn, {}).text());
  if (variables.at("add_generation_prompt").truthy())
    prompt.append(kAssistant).append(thinks ? "<think>" : "</think>");
  return prompt;
}

}  // namespace
}  // namespace dsml

MarkedText deepseek_v4_prompt(const EncoderInput& input) {
  return dsml::v4_prompt(input.variables, input.continues, input.response_schema);
}

}  // namespace shoal
