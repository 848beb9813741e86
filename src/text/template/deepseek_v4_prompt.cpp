#include "text/template/deepseek_v4_prompt.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "text/template/dsml.h"

namespace shoal {
namespace dsml {
namespace {

using jinja::Value;

constexpr Tags kV4Tags{"tool_calls", ""};
constexpr Tags kV41Tags{"calls", " "};
constexpr std::string_view kSystem = "<｜System｜>";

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

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "<｜DSML｜{0}{1}>" block like the following:

<｜DSML｜{0}{1}>
<｜DSML｜{0}invoke name="$TOOL_NAME">
<｜DSML｜{0}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜{0}parameter>
...
</｜DSML｜{0}invoke>
<｜DSML｜{0}invoke name="$TOOL_NAME2">
...
</｜DSML｜{0}invoke>
</｜DSML｜{0}{1}>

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

Value effort_of(const jinja::Variables& variables) {
  return variables.contains("reasoning_effort") ? variables.at("reasoning_effort") : nullptr;
}

// 0 is low, 1 high and 2 max. `remedy` says what else the model takes.
size_t level_of(const Value& given, std::string_view remedy) {
  const std::string effort(given.is_none() ? "high" : text_of(given).str());
  if (effort == "minimal" || effort == "low") return 0;
  if (effort == "none" || effort == "medium" || effort == "high" || effort == "xhigh") return 1;
  if (effort == "ultra" || effort == "max") return 2;
  throw invalid_field("reasoning_effort", std::string(remedy));
}

std::string_view v4_effort(const Value& given) {
  constexpr std::array<std::string_view, 3> kSections{"", kHighEffort, kMaxEffort};
  return kSections[level_of(given,
                            "must be the name of a level for this model; use low, high or max")];
}

std::string v41_effort(const Value& given) {
  constexpr std::array kBudgets{50.0, 75.0, 100.0};
  const double number = given.is_number() ? given.number() : -1;
  double budget = number;
  if (given.is(Value::Type::kFloat) && number >= 0 && number <= 1) {
    budget = std::max(std::nearbyint(number * 100), 1.0);
  } else if (!given.is(Value::Type::kInteger) || number < 1 || number > 100) {
    budget = kBudgets[level_of(
        given, "must be low, high, max, a whole number from 1 to 100, or a fraction of 1")];
  }
  return fmt::format(
      "Reasoning Effort: {} (range 1-100, the higher the value, the more thorough the "
      "reasoning)\n\n",
      budget);
}

MarkedText tools_section(const jinja::Items& tools, const Tags& tags) {
  if (tools.empty()) return {};
  MarkedText text = concatenated(fmt::format(kBeforeTools, tags.lead, tags.block));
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

bool instructs(const Value& message) {
  const std::string role = role_of(message);
  return role == "system" || role == "developer";
}

// V4 has one place for instructions, before the first turn.
MarkedText v4_opening(const EncoderInput& input, const jinja::Items& tools) {
  MarkedText text;
  for (const Value& message : input.variables.at("messages").items()) {
    if (instructs(message)) add_paragraph(text, text_of(member(message, "content")));
  }
  text.append(tools_section(tools, kV4Tags));
  if (allows_any_object(input.response_schema)) {
    text.append(kAnyObject);
  } else if (!input.response_schema.is_none()) {
    text.append(schema_section(input.response_schema));
  }
  return concatenated(
      asks_for_thinking(input.variables) ? v4_effort(effort_of(input.variables)) : "", text);
}

// Empty instructions do not count.
size_t first_message(const jinja::Items& messages) {
  const auto counts = [](const Value& message) {
    return !instructs(message) || text_of(member(message, "content")).size() > 0;
  };
  return std::ranges::find_if(messages, counts) - messages.begin();
}

// It takes in the first message, if that instructs.
MarkedText v41_opening(const EncoderInput& input, const jinja::Items& tools) {
  const jinja::Items& messages = input.variables.at("messages").items();
  MarkedText text;
  if (asks_for_thinking(input.variables)) text.append(v41_effort(effort_of(input.variables)));
  if (const size_t first = first_message(messages);
      first < messages.size() && instructs(messages[first]))
    text.append(text_of(member(messages[first], "content")));
  text.append(tools_section(tools, kV41Tags));
  if (allows_any_object(input.response_schema)) {
    text.append(schema_section(
        Value(jinja::Entries{{Value(MarkedText("type")), Value(MarkedText("json_object"))}})));
  } else if (!input.response_schema.is_none()) {
    text.append(schema_section(input.response_schema));
  }
  return text.size() > 0 ? concatenated(kSystem, text) : text;
}

// Arguments that are no object become the one member of one.
MarkedText v4_arguments(const Value& arguments, const Tags& tags) {
  if (&tags == &kV41Tags && arguments.is(Value::Type::kDict) && !arguments.truthy())
    return MarkedText("\n");
  if (arguments.is(Value::Type::kDict)) return parameters(arguments, tags);
  return parameters(
      Value(jinja::Entries{{Value(MarkedText("arguments")), Value(text_of(arguments))}}), tags);
}

// A turn that is continued with nothing said yet is still reasoning.
MarkedText assistant_turn(const Value& message, const Tags& tags, bool shows_reasoning,
                          bool is_continued) {
  const MarkedText said = concatenated(
      text_of(member(message, "content")),
      call_block(items_of(member(message, "tool_calls")), tags,
                 [&](const Value& arguments) { return v4_arguments(arguments, tags); }));
  MarkedText text = concatenated(kAssistant);
  if (shows_reasoning) text.append("<think>").append(text_of(member(message, "reasoning_content")));
  if (shows_reasoning && is_continued && said.size() == 0) return text;
  return text.append(concatenated("</think>", said, is_continued ? "" : kEnd));
}

// All that comes between two of the assistant's turns: any results, and then any user messages.
class UserTurn {
 public:
  // In V4.1 an empty message is a paragraph too.
  void add(const MarkedText& content, bool is_result, bool is_v41) {
    if (is_result) {
      add_paragraph(results_, concatenated("<tool_result>", content, "</tool_result>"));
    } else if (is_v41 && said_) {
      said_->append("\n\n").append(content);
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

MarkedText v4_prompt(const EncoderInput& input, bool is_v41) {
  const jinja::Variables& variables = input.variables;
  const jinja::Items& messages = variables.at("messages").items();
  const jinja::Items tools = items_of(variables.at("tools"));
  const bool thinks = asks_for_thinking(variables);
  check_results(messages);
  MarkedText prompt = concatenated(kBegin, (is_v41 ? v41_opening : v4_opening)(input, tools));
  const size_t first = first_message(messages);
  UserTurn user_turn;
  for (size_t index = 0; index < messages.size(); ++index) {
    const Value& message = messages[index];
    const std::string role = role_of(message);
    if (role == "assistant") {
      prompt.append(std::exchange(user_turn, {}).text());
      // Earlier reasoning is kept only where there are tools.
      const bool is_continued = input.continues && index + 1 == messages.size();
      prompt.append(assistant_turn(message, is_v41 ? kV41Tags : kV4Tags,
                                   thinks && (is_continued || !tools.empty()), is_continued));
    } else if (role == "user" || role == "tool") {
      user_turn.add(text_of(member(message, "content")), role == "tool", is_v41);
    } else if (!instructs(message)) {
      throw unknown_role(index);
    } else if (const MarkedText said = text_of(member(message, "content"));
               is_v41 && index > first && said.size() > 0) {
      prompt.append(concatenated(std::exchange(user_turn, {}).text(), kSystem, said));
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
  return dsml::v4_prompt(input, /*is_v41=*/false);
}

MarkedText deepseek_v41_prompt(const EncoderInput& input) {
  return dsml::v4_prompt(input, /*is_v41=*/true);
}

}  // namespace shoal
