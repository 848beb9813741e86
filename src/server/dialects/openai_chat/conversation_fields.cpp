#include "server/dialects/openai_chat/conversation_fields.h"

#include <algorithm>

#include "base/ascii.h"
#include "base/trim.h"
#include "server/dialects/common/template_variables.h"
#include "server/dialects/common/transcript.h"

namespace shoal::api {
namespace {

// Templates test for keys such as tool_calls by presence, and clients send them empty.
bool is_nothing(const Json& value) {
  return value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
}

bool is_media(const std::string& part_type) {
  return std::ranges::any_of(std::array{"audio", "image", "video"}, [&](const char* medium) {
    return part_type.find(medium) != std::string::npos;
  });
}

// Templates of text models expect a string. `reasoning` is null where none may be.
std::string read_content(const Field& content, std::string* reasoning) {
  if (!content.is_list()) return content.text("");
  std::string text;
  for (const Field& part : content.items(kMaxParts)) {
    if (part && part.json().is_string()) {
      append_part(text, " ", part.text());
      continue;
    }
    const std::string type = part["type"].text();
    if (type == "text" || type == "input_text" || type == "output_text") {
      append_part(text, " ", part["text"].text());
    } else if (is_media(type)) {
      throw part["type"].error(
          fmt::format("is {:.40}, and only text is served; leave the part out", type));
    } else if (reasoning == nullptr) {
      throw part["type"].must_be("\"text\" for this model and role");
    } else if (type == "refusal") {
      append_part(text, " ", part["refusal"].text());
    } else if (type == "thinking" || type == "reasoning") {
      const Field thought = part[part[type] ? type : "text"];
      append_part(*reasoning, "\n", read_content(thought, nullptr));
    } else {
      throw part["type"].must_be("text, refusal or thinking for this model");
    }
  }
  return text;
}

Json read_function(const Field& function) {
  if (function["name"].text().empty()) throw function["name"].error("must not be empty");
  Json clean = function.json();
  const Field arguments = function["arguments"];
  const bool is_text = arguments && arguments.json().is_string();
  if (!arguments || (is_text && trimmed(arguments.text()).empty())) clean["arguments"] = "{}";
  return clean;
}

Json read_calls(const Field& message) {
  Json calls = Json::array();
  if (const Field list = message["tool_calls"]; list && !is_nothing(list.json())) {
    for (const Field& call : list.items(kMaxParts)) {
      Json function = read_function(call["function"]);
      Json& clean = calls.emplace_back(call.json());
      clean["function"] = std::move(function);
      if (!call["type"].is_set()) clean["type"] = "function";
    }
  }
  // Some clients give the first call in both the older form and the newer.
  if (const Field older = message["function_call"]; older.is_set() && calls.empty()) {
    calls.push_back({{"type", "function"}, {"function", read_function(older)}});
  }
  return calls;
}

void read_answer(const Field& message, Json& clean) {
  std::string reasoning = message["reasoning_content"].text("");
  if (const Field alias = message["reasoning"]; reasoning.empty() && alias.is_set()) {
    reasoning = alias.text();
  }
  std::string thoughts;
  std::string content = read_content(message["content"], &thoughts);
  if (thoughts != reasoning) append_part(reasoning, "\n", thoughts);
  append_part(content, " ", message["refusal"].text(""));
  clean.erase("refusal");
  clean["content"] = std::move(content);
  if (!reasoning.empty()) clean["reasoning_content"] = std::move(reasoning);
}

Json read_message(const Field& message) {
  constexpr std::array kRoles{"system", "developer", "user", "assistant", "tool", "function"};
  const std::string role = lower_case(message["role"].text());
  if (std::ranges::count(kRoles, role) == 0) {
    throw message["role"].must_be("system, developer, user, assistant or tool");
  }
  if (role == "user" && !message["content"]) throw message["content"].error("is required");
  for (const char* media : {"audio", "images"}) {
    if (message[media].is_set()) throw message[media].error("is not supported; send text");
  }

  Json clean = Json::object();
  for (const auto& [key, value] : message.json().items()) {
    if (!is_nothing(value) && key != "function_call") clean[key] = value;
  }
  clean["role"] = role == "function" ? "tool" : role;
  if (role == "tool" && message["tool_call_id"])
    clean["tool_call_id"] = message["tool_call_id"].json();
  if (Json calls = read_calls(message); !calls.empty()) clean["tool_calls"] = std::move(calls);
  if (role == "assistant") {
    read_answer(message, clean);
  } else {
    clean["content"] = read_content(message["content"], nullptr);
  }
  return clean;
}

}  // namespace

ChatInput read_conversation(const Field& body) {
  const Field list = body["messages"];
  if (list.json().empty()) throw list.must_be("a list of one or more messages");
  const std::vector<Field> messages = list.items(kMaxMessages);
  ChatInput input;
  for (const Field& message : messages) input.messages.push_back(read_message(message));
  input.variables = read_template_variables(body);
  input.add_generation_prompt = body["add_generation_prompt"].flag(true);
  // DeepSeek's API and Moonshot's ask for this in the message.
  const bool continues = body["continue_final_message"].flag(false) ||
                         messages.back()["prefix"].flag(false) ||
                         messages.back()["partial"].flag(false);
  input.continue_final_message = continues && input.messages.back()["role"] == "assistant";
  return input;
}

}  // namespace shoal::api
