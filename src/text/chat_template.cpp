#include "text/chat_template.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "base/text_file.h"
#include "text/deepseek_v32_prompt.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/parser.h"
#include "text/tokenizer_config.h"
#include "text/unicode.h"

namespace shoal {
namespace {

namespace fs = std::filesystem;
using jinja::Value;

// transformers appends this and a space to the text to continue, and cuts the prompt there.
constexpr std::string_view kContinueTag = "CONTINUE_FINAL_MESSAGE_TAG";

jinja::Block parse_template(std::string_view source, const fs::path& origin) {
  try {
    return jinja::parse(source);
  } catch (const Error& error) {
    throw invalid(fmt::format("the chat template in {}: {}", origin.string(), error.what()),
                  "correct it, or give another with --chat-template");
  }
}

Value field_value(const nlohmann::ordered_json& json, const char* field) {
  try {
    return Value::from_json(json);
  } catch (const Error& error) {
    throw invalid_field(field, fmt::format("is not usable: {}", error.what()));
  }
}

Value with_sorted_keys(const Value& value) {
  if (value.has_items()) {
    jinja::Items items = value.items();
    std::ranges::transform(items, items.begin(), with_sorted_keys);
    return Value(std::move(items));
  }
  if (!value.is(Value::Type::kDict)) return value;
  jinja::Entries entries = value.entries();
  for (auto& [key, item] : entries) item = with_sorted_keys(item);
  std::ranges::sort(entries, {},
                    [](auto& entry) { return std::string_view(entry.first.string()); });
  return Value(std::move(entries));
}

Error cannot_continue(const char* reason) {
  return invalid_field("continue_final_message", fmt::format("is set, but {}", reason));
}

// The last message's text, or its last part that has text.
nlohmann::ordered_json& text_to_continue(nlohmann::ordered_json& messages) {
  if (messages.back().contains("content")) {
    nlohmann::ordered_json& content = messages.back()["content"];
    if (content.is_string()) return content;
    for (auto& part : std::views::reverse(content)) {
      if (part.contains("text") && part["text"].is_string()) return part["text"];
    }
  }
  throw cannot_continue("the last message has no text");
}

std::string cut_at_tag(std::string_view prompt, std::string_view text) {
  const size_t tag = prompt.rfind(kContinueTag);
  text = strip_left(strip_right(text, is_python_space), is_python_space);
  if (tag == std::string::npos || prompt.find(text) == std::string::npos) {
    throw cannot_continue("the chat template drops some of the last message");
  }
  // A template that trimmed the tag's space would have trimmed the text's too.
  const bool trims = prompt.substr(tag + kContinueTag.size(), 1) != " ";
  prompt = prompt.substr(0, tag);
  return std::string(trims ? strip_right(prompt, is_python_space) : prompt);
}

}  // namespace

struct ChatTemplate::Program {
  jinja::Block plain;
  std::optional<jinja::Block> with_tools;
  jinja::Variables special_tokens;
  bool sort_tool_keys = false;  // Kimi's tokenizer class does so before it renders.
};

std::optional<ChatTemplate> ChatTemplate::load(const fs::path& folder,
                                               const std::optional<fs::path>& override_file) {
  const TokenizerConfig config = read_tokenizer_config(folder);
  Program program{.special_tokens = {config.named_tokens.begin(), config.named_tokens.end()},
                  .sort_tool_keys = config.is_kimi()};
  const auto parse_file = [](const fs::path& file) {
    return parse_template(read_text_file(file), file);
  };
  if (override_file) {
    program.plain = parse_file(*override_file);
  } else if (const fs::path file = folder / "chat_template.jinja"; exists(file)) {
    program.plain = parse_file(file);
    const fs::path tool_file = folder / "additional_chat_templates" / "tool_use.jinja";
    if (exists(tool_file)) program.with_tools = parse_file(tool_file);
  } else if (config.chat_templates.contains("default")) {
    const auto parse_named = [&](const char* name) {
      return parse_template(config.chat_templates.at(name), folder / "tokenizer_config.json");
    };
    program.plain = parse_named("default");
    if (config.chat_templates.contains("tool_use")) program.with_tools = parse_named("tool_use");
  } else {
    return std::nullopt;
  }
  return ChatTemplate(std::make_shared<const Program>(std::move(program)));
}

std::string ChatTemplate::render(const ChatInput& input) const {
  if (!input.messages.is_array() || input.messages.empty()) {
    throw invalid_field("messages", "must be a list of at least one message");
  }
  if (!input.variables.is_null() && !input.variables.is_object()) {
    throw invalid_field("chat_template_kwargs", "must be an object");
  }
  if (!program_) return deepseek_v32_prompt(input);
  jinja::Variables variables = program_->special_tokens;
  variables["documents"] = nullptr;
  variables["add_generation_prompt"] = input.add_generation_prompt && !input.continue_final_message;
  if (const Value extra = field_value(input.variables, "chat_template_kwargs"); extra.truthy()) {
    for (const auto& [name, value] : extra.entries()) variables[name.string()] = value;
  }
  const Value tools = field_value(input.tools, "tools");
  variables["tools"] = program_->sort_tool_keys ? with_sorted_keys(tools) : tools;
  variables["messages"] = field_value(input.messages, "messages");

  std::string continued;
  if (input.continue_final_message) {
    nlohmann::ordered_json messages = input.messages;  // Its depth is known to be bounded by now.
    nlohmann::ordered_json& text = text_to_continue(messages);
    continued = text;
    text = fmt::format("{}{} ", continued, kContinueTag);
    variables["messages"] = field_value(messages, "messages");
  }

  const bool use_tools = program_->with_tools && !tools.is_none();
  std::string prompt;
  try {
    prompt =
        jinja::render(use_tools ? *program_->with_tools : program_->plain, std::move(variables));
  } catch (const Error& error) {
    throw invalid_field("messages", fmt::format("failed in the chat template, {}", error.what()));
  }
  return input.continue_final_message ? cut_at_tag(prompt, continued) : prompt;
}

}  // namespace shoal
