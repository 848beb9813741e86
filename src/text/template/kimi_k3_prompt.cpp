#include "text/template/kimi_k3_prompt.h"

#include <map>
#include <utility>

#include "text/template/jinja/printing.h"
#include "text/tokenizer/unicode.h"

namespace shoal {
namespace xtml {
namespace {

using jinja::Value;
using Attributes = std::vector<std::pair<std::string_view, MarkedText>>;

// The model was trained on these exact words.
constexpr std::string_view kFirstTools =
    "# Tools\nHere are the available tools, described in JSONSchema.\n\n";
constexpr std::string_view kLaterTools =
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n";
constexpr std::string_view kEffortNote =
    "`thinking_effort` guides on how much to think in your thinking channel (not including the "
    "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort=";
constexpr std::string_view kCallNote =
    "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.";
constexpr std::string_view kRawJson =
    "`.\nYour response must be raw JSON data without markdown code blocks (```json) or any "
    "additional formatting.";

// The model's encoder tokenises each part of a tag by itself.
MarkedText apart(std::string text) { return {std::move(text), {.apart = true}}; }

std::string escaped(std::string_view value) {
  std::string text;
  for (const char c : value) text += c == '&' ? "&amp;" : c == '"' ? "&quot;" : std::string(1, c);
  return text;
}

MarkedText opening(std::string_view name, const Attributes& attributes = {}) {
  MarkedText text = concatenated(apart("<|open|>"), name);
  for (const auto& [key, value] : attributes) {
    text.append(concatenated(apart(fmt::format(" {}", key)), apart("=\""), value.changed(escaped),
                             apart("\"")));
  }
  return text.append(apart("<|sep|>"));
}

MarkedText element(std::string_view name, const Attributes& attributes, const MarkedText& inside) {
  return concatenated(opening(name, attributes), inside, apart("<|close|>"), name,
                      apart("<|sep|>"));
}

MarkedText turn(const Attributes& attributes, const MarkedText& inside) {
  return element("message", attributes, inside).append(apart("<|end_of_msg|>"));
}

// A system turn that the request's settings make.
MarkedText note(std::string_view type, const MarkedText& text) {
  return turn({{"role", concatenated("system")}, {"type", concatenated(type)}}, text);
}

MarkedText fenced(const Value& json) {
  return concatenated(
      "```json\n", to_json(with_sorted_keys(json), {.item_separator = ",", .key_separator = ":"}),
      "\n```");
}

MarkedText declaration(std::string_view lead, const Value& tools) {
  return note("tool-declare", concatenated(lead, fenced(tools)));
}

MarkedText format_note(const Value& schema) {
  constexpr std::string_view kLead = "The system is invoked with `response_format=";
  return note(
      "response-format",
      allows_any_object(schema)
          ? concatenated(kLead, "json_object", kRawJson)
          : concatenated(kLead, "json_schema", kRawJson,
                         "\nThe JSON data must match the following schema:\n", fenced(schema)));
}

Value variable(const jinja::Variables& variables, const char* name) {
  const auto found = variables.find(name);
  return found != variables.end() ? found->second : nullptr;
}

std::string_view effort_level(const jinja::Variables& variables) {
  const bool is_own = !variable(variables, "thinking_effort").is_none();
  const std::string effort =
      text_of(variable(variables, is_own ? "thinking_effort" : "reasoning_effort")).str();
  if (effort == "minimal" || effort == "low") return "low";
  if (effort == "medium" || effort == "high") return "high";
  for (const char* name : {"", "none", "xhigh", "ultra", "max"}) {
    if (effort == name) return "max";
  }
  throw invalid_field(is_own ? "chat_template_kwargs.thinking_effort" : "reasoning_effort",
                      "must be the name of a level for this model; use low, high or max");
}

std::string_view type_name(const Value& value) {
  if (value.is_none()) return "null";
  if (value.is(Value::Type::kBool)) return "boolean";
  if (value.is_number()) return "number";
  if (value.is_string()) return "string";
  return value.is(Value::Type::kDict) ? "object" : "array";
}

bool is_blank(const MarkedText& text) { return strip_left(text.str(), is_python_space).empty(); }

// Those that are no object stay as they were written.
MarkedText argument_elements(const Value& arguments) {
  if (!arguments.is(Value::Type::kDict)) {
    const MarkedText written = text_of(arguments);
    return is_blank(written) ? MarkedText()
                             : element("json", {{"type", concatenated("object")}}, written);
  }
  MarkedText text;
  for (const auto& [key, value] : arguments.entries()) {
    text.append(element("argument", {{"key", key.text()}, {"type", concatenated(type_name(value))}},
                        value.is_string() ? value.text() : python_json(value)));
  }
  return text;
}

MarkedText name_of_call(const Value& call) {
  return text_of(member(member(call, "function"), "name"));
}

class K3Encoder {
 public:
  explicit K3Encoder(const EncoderInput& input) : input_(input) {
    const Value thinking = variable(input.variables, "thinking");
    thinks_ = thinking.is_none() || thinking.truthy();
  }

  MarkedText encode() {
    const jinja::Variables& variables = input_.variables;
    const jinja::Items& messages = variables.at("messages").items();
    MarkedText prompt;
    if (variables.at("tools").truthy())
      prompt.append(declaration(kFirstTools, variables.at("tools")));
    if (thinks_)
      prompt.append(
          note("thinking-effort", concatenated(kEffortNote, effort_level(variables), "`.")));
    const size_t whole = messages.size() - (input_.continues ? 1 : 0);
    for (size_t index = 0; index < whole; ++index)
      prompt.append(whole_turn(messages[index], index));
    if (input_.requires_call) prompt.append(note("tool-choice", concatenated(kCallNote)));
    if (!input_.response_schema.is_none()) prompt.append(format_note(input_.response_schema));
    if (input_.continues) return prompt.append(open_turn(messages.back()));
    if (variables.at("add_generation_prompt").truthy()) prompt.append(open_turn(nullptr));
    return prompt;
  }

 private:
  static Attributes speaker(std::string_view role, const Value& message) {
    Attributes attributes{{"role", concatenated(role)}};
    if (const Value name = member(message, "name"); name.truthy())
      attributes.emplace_back("name", text_of(name));
    return attributes;
  }

  MarkedText whole_turn(const Value& message, size_t index) {
    const std::string role = role_of(message);
    const MarkedText content = text_of(member(message, "content"));
    if (role == "user") return turn(speaker(role, message), content);
    if (role == "tool") return turn(result_of(message, index), content);
    if (role == "assistant") {
      return turn(
          speaker(role, message),
          concatenated(thoughts(message), element("response", {}, content), calls(message)));
    }
    if (role != "system" && role != "developer") throw unknown_role(index);
    const Value tools = member(message, "tools");
    MarkedText said = turn(speaker("system", message), content);
    if (!tools.truthy()) return said;
    return concatenated(is_blank(content) ? MarkedText() : said, declaration(kLaterTools, tools));
  }

  // The assistant's, as far as the message goes. With nothing said yet, it is still reasoning.
  MarkedText open_turn(const Value& message) const {
    if (!message.is_none() &&
        (role_of(message) != "assistant" || member(message, "tool_calls").truthy())) {
      throw invalid_field("continue_final_message",
                          "is set, but the last message is not an assistant's text");
    }
    const MarkedText head = opening("message", speaker("assistant", message));
    const MarkedText content = text_of(member(message, "content"));
    if (thinks_ && content.size() == 0)
      return concatenated(head, opening("think"), text_of(member(message, "reasoning_content")));
    return concatenated(head, thoughts(message), opening("response"), content);
  }

  MarkedText thoughts(const Value& message) const {
    if (!thinks_) return {};
    const MarkedText reasoning = text_of(member(message, "reasoning_content"));
    return element("think", {}, is_blank(reasoning) ? MarkedText() : reasoning);
  }

  MarkedText calls(const Value& message) {
    calls_ = items_of(member(message, "tool_calls"));
    places_.clear();
    results_ = 0;
    MarkedText text;
    for (size_t i = 0; i < calls_.size(); ++i) {
      const Value& call = calls_[i];
      if (const Value id = member(call, "id"); id.truthy()) {
        const auto [place, is_new] = places_.emplace(text_of(id).str(), i);
        if (!is_new) place->second.reset();
      }
      text.append(element(
          "call", {{"tool", name_of_call(call)}, {"index", concatenated(std::to_string(i + 1))}},
          argument_elements(member(member(call, "function"), "arguments"))));
    }
    return calls_.empty() ? text : element("tools", {}, text);
  }

  // Its tool is that of the call with its id, or else the one that it names, or else that of the
  // call in its place.
  Attributes result_of(const Value& message, size_t index) {
    const size_t place = results_++;
    const auto by_id = places_.find(text_of(member(message, "tool_call_id")).str());
    const std::optional<size_t> call = by_id != places_.end() ? by_id->second : std::nullopt;
    MarkedText tool = call ? name_of_call(calls_[*call]) : text_of(member(message, "name"));
    if (tool.size() == 0) {
      if (place >= calls_.size())
        throw wrong_message(index, "is a tool's result, but no call is waiting for one");
      tool = name_of_call(calls_[place]);
    }
    return {{"role", concatenated("tool")},
            {"tool", tool},
            {"index", concatenated(std::to_string(place + 1))}};
  }

  const EncoderInput& input_;
  bool thinks_ = true;
  // Of the assistant's last turn.
  jinja::Items calls_;
  std::map<std::string, std::optional<size_t>> places_;  // By id. Unset for one that is repeated.
  size_t results_ = 0;
};

}  // namespace
}  // namespace xtml

MarkedText kimi_k3_prompt(const EncoderInput& input) { return xtml::K3Encoder(input).encode(); }

}  // namespace shoal
