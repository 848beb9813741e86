#include "server/dialects/openai_responses/input_items.h"

#include <algorithm>

namespace shoal::api {
namespace {

// Nothing for media.
std::optional<std::string> text_of_part(const Field& part) {
  if (part.json().is_string()) return part.text();
  const std::string type = part["type"].text();
  if (type == "refusal") return part["refusal"].text();
  if (type == "text" || type.ends_with("_text")) return part["text"].text();
  return std::nullopt;
}

std::string joined_text(const Field& parts, const char* separator) {
  std::string joined;
  for (const Field& part : parts.one_or_more(kMaxParts)) {
    const std::optional<std::string> text = text_of_part(part);
    if (!text) {
      throw part.error(fmt::format(
          "is a part of type {:.40}, and only text is served; leave it out", part["type"].text()));
    }
    append_part(joined, separator, *text);
  }
  return joined;
}

std::string arguments_text(const Field& arguments) {
  return arguments && arguments.json().is_object() ? to_text(arguments.json()) : arguments.text("");
}

// Of a conversation that began on OpenAI's servers.
bool is_hosted_item(const std::string& type) {
  constexpr std::array kStarts{"apply_patch_", "clock_",       "code_interpreter_",
                               "computer_",    "file_search_", "image_generation_",
                               "local_shell_", "mcp_",         "shell_",
                               "video_",       "web_search_"};
  return std::ranges::any_of(kStarts, [&](const char* start) { return type.starts_with(start); });
}

}  // namespace

void ItemReader::read(const Field& input) {
  if (input && input.json().is_string()) {
    transcript_.user_text(input, input.text());
    return;
  }
  for (const Field& item : input.items(kMaxMessages)) read_item(item);
}

void ItemReader::read_item(const Field& item) {
  const std::string type =
      item["type"].text(item["id"] && !item["role"] ? "item_reference" : "message");
  const auto call = [&](const std::string& name, std::string arguments) {
    transcript_.call(item, item["call_id"].text(""), name, std::move(arguments));
  };
  if (type == "message") {
    read_message(item);
  } else if (type == "reasoning") {
    read_reasoning(item);
  } else if (type == "function_call") {
    call(flat_name(item), arguments_text(item["arguments"]));
  } else if (type == "custom_tool_call") {
    call(flat_name(item), to_text({{kCustomInput, item["input"].text()}}));
  } else if (type == "tool_search_call") {
    call(kToolSearch, arguments_text(item["arguments"]));
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    transcript_.result(item, item["call_id"].text(""), output_of(item));
  } else if (type == "tool_search_output") {
    const std::string found = tools_.load(item["tools"], transcript_.has_answers());
    transcript_.result(item, item["call_id"].text(""),
                       item["tools"].is_set() ? found : "No tool was found.");
  } else if (type == "additional_tools") {
    transcript_.instruction(item, tools_.load(item["tools"], transcript_.has_answers()));
  } else if (is_hosted_item(type)) {
    left_out_.add(type);
  } else if (type == "item_reference") {
    throw item.error(
        "refers to an item by its id; send the item itself, as clients do with store: false, or "
        "use previous_response_id");
  } else {
    throw item["type"].must_be(
        "message, reasoning, or a function's or custom tool's call or output");
  }
}

void ItemReader::read_message(const Field& item) {
  const std::string role = item["role"].text();
  if (item["tool_calls"].is_set()) throw item["tool_calls"].error("must be function_call items");
  if (!item["content"]) throw item["content"].error("is required");
  if (role == "user") {
    transcript_.user_text(item, joined_text(item["content"], "\n\n"));
  } else if (role == "assistant") {
    transcript_.answer(item, joined_text(item["content"], ""));
  } else if (role == "system" || role == "developer") {
    transcript_.instruction(item, joined_text(item["content"], "\n\n"));
  } else {
    throw item["role"].must_be("user, assistant, system or developer");
  }
}

// Clients differ in which of its three forms they send back.
void ItemReader::read_reasoning(const Field& item) {
  std::string text = joined_text(item["content"], "\n");
  if (text.empty()) text = carried_reasoning(item["encrypted_content"]).value_or("");
  if (text.empty()) text = joined_text(item["summary"], "\n");
  if (text.empty() && item["encrypted_content"].is_set())
    left_out_.add("reasoning.encrypted_content");
  transcript_.reasoning(item, text);
}

std::string ItemReader::output_of(const Field& item) {
  if (const Field output = item["output"];
      output && !output.json().is_string() && !output.is_list()) {
    throw output.must_be("a string or a list of parts");
  }
  std::string text;
  for (const Field& part : item["output"].one_or_more(kMaxParts)) {
    const std::optional<std::string> more = text_of_part(part);
    if (!more) left_out_.add("output." + part["type"].text());
    append_part(text, "\n", more.value_or(kMediaPlaceholder));
  }
  return text;
}

}  // namespace shoal::api
