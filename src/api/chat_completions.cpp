#include <algorithm>

#include "api/openai.h"
#include "api/request_fields.h"
#include "api/routes.h"

namespace shoal::api {
namespace {

constexpr int64_t kMaxMessages = 65536;
constexpr int64_t kMaxParts = 4096;
constexpr int64_t kMaxTools = 1024;

// Templates of text models expect a string.
std::string read_content(const Field& content) {
  if (!content.is_list()) return content.text("");
  std::string text;
  for (const Field& part : content.items(kMaxParts)) {
    if (part["type"].text() != "text") throw part["type"].must_be("\"text\" for this model");
    text += (text.empty() ? "" : " ") + part["text"].text();
  }
  return text;
}

Json read_messages(const Field& messages) {
  constexpr std::array kRoles{"system", "developer", "user", "assistant", "tool", "function"};
  if (messages.json().empty()) throw messages.must_be("a list of one or more messages");
  Json clean = Json::array();
  for (const Field& message : messages.items(kMaxMessages)) {
    const std::string role = message["role"].text();
    if (std::ranges::count(kRoles, role) == 0) {
      throw message["role"].must_be("system, developer, user, assistant or tool");
    }
    if (role == "user" && !message["content"]) throw message["content"].error("is required");
    // Templates test for keys such as tool_calls by presence, and clients send them as null.
    Json& entry = clean.emplace_back(Json::object());
    for (const std::string& key : message.keys()) {
      if (message[key]) entry[key] = message[key].json();
    }
    entry["content"] = read_content(message["content"]);
  }
  return clean;
}

Json read_tools(const Field& body) {
  const std::vector<Field> tools = body["tools"].items(kMaxTools);
  for (const Field& tool : tools) tool["function"]["name"].text();
  const Field choice = body["tool_choice"];
  if (choice && choice.json() != "auto" && choice.json() != "none") {
    throw choice.error("is not supported unless it is auto or none");
  }
  return tools.empty() || (choice && choice.json() == "none") ? Json() : body["tools"].json();
}

// Returns whether any call's arguments, which clients send as JSON text, became an object.
bool parse_call_arguments(Json& messages) {
  bool changed = false;
  for (Json& message : messages) {
    if (!message.contains("tool_calls") || !message["tool_calls"].is_array()) continue;
    for (Json& call : message["tool_calls"]) {
      if (!call.contains("function") || !call["function"].contains("arguments")) continue;
      Json& arguments = call["function"]["arguments"];
      if (!arguments.is_string()) continue;
      try {
        arguments = parse_body(arguments.get_ref<const std::string&>());
        changed = true;
      } catch (const Error&) {
        continue;  // Models do write broken JSON, and the conversation must still go on.
      }
    }
  }
  return changed;
}

// Most templates expect arguments as an object. DeepSeek's join them to text, and reject one.
std::string render(const ChatTemplate& chat_template, const ChatInput& input) {
  ChatInput parsed = input;
  if (!parse_call_arguments(parsed.messages)) return chat_template.render(input);
  try {
    return chat_template.render(parsed);
  } catch (const Error&) {
    return chat_template.render(input);
  }
}

std::vector<TokenId> render_prompt(const Service& service, const Field& body) {
  const Field messages = body["messages"];
  ChatInput input{.messages = read_messages(messages),
                  .tools = read_tools(body),
                  .variables = Json::object(),
                  .add_generation_prompt = body["add_generation_prompt"].flag(true)};
  input.continue_final_message =
      body["continue_final_message"].flag(false) && input.messages.back()["role"] == "assistant";
  const Field variables = body["chat_template_kwargs"];
  if (!variables.keys().empty()) input.variables = variables.json();
  if (const Field effort = body["reasoning_effort"]) {
    input.variables.emplace("reasoning_effort", effort.text());
  }

  if (const Field enabled = body["reasoning"]["enabled"]) {
    for (const char* name : {"thinking", "enable_thinking"}) {
      input.variables.emplace(name, enabled.flag(false));
    }
  }

  service.tokenizer_for(messages);
  if (!service.chat_template) {
    throw messages.error(
        "needs a chat template, and this model has none; use /v1/completions, or start the server "
        "with --chat-template");
  }
  std::string text;
  try {
    text = render(*service.chat_template, input);
  } catch (const Error& error) {
    throw messages.error("cannot be rendered: " + error.one_line());
  }
  return encode_prompt(service, messages, text, false);
}

class ChatFormat final : public OpenAiFormat {
 public:
  ChatFormat(const Service& service, const Field& body)
      : OpenAiFormat(service, body, {"chat.completion", "chat.completion.chunk", "chatcmpl-"}) {}

 private:
  Json whole_choice(const Choice& choice) override {
    return {{"message",
             {{"role", "assistant"},
              {"content", choice.total.text},
              {"reasoning_content", nullptr},
              {"tool_calls", nullptr}}},
            {"logprobs", logprobs(choice, {})}};
  }

  std::vector<Json> chunk_choices(const Choice& choice, const Sent& sent) override {
    std::vector<Json> chunks;
    const auto add = [&](Json delta, Json scores) {
      chunks.push_back({{"delta", std::move(delta)}, {"logprobs", std::move(scores)}});
    };
    const Output& total = choice.total;
    if (sent.events == 0) add({{"role", "assistant"}, {"content", ""}}, nullptr);
    if (total.text.size() > sent.text_bytes || total.scores.size() > sent.tokens) {
      add({{"content", total.text.substr(sent.text_bytes)}}, logprobs(choice, sent));
    }
    if (total.finish) add(Json::object(), nullptr);
    return chunks;
  }

  Json entry(const TokenLogprob& scored) const {
    const std::string_view bytes = service().tokenizer->token_bytes(scored.token);
    return {{"token", token_text(scored.token)},
            {"logprob", scored.logprob},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  }

  Json logprobs(const Choice& choice, const Sent& sent) const {
    if (!choice.logprobs) return nullptr;
    Json content = Json::array();
    for (const PositionScores& scores : std::span(choice.total.scores).subspan(sent.tokens)) {
      Json& top = content.emplace_back(entry(scores.chosen))["top_logprobs"] = Json::array();
      for (const TokenLogprob& scored : scores.top) top.push_back(entry(scored));
    }
    return {{"content", std::move(content)}};
  }
};

}  // namespace

ReplyPtr chat_completions(const Service& service, const Field& body, http::Wake wake) {
  require_plain_text(body);
  auto format = std::make_unique<ChatFormat>(service, body);
  Task common{.id = format->id()};
  common.request.cache_salt = read_cache_salt(body["cache_salt"], body["extra_key"]);
  common.request.priority = read_priority(service.options.priorities, body["priority"]);
  common.group = read_group(service, body);
  const int64_t top = body["top_logprobs"].integer(0, max_top_logprobs(service), 0);
  if (body["logprobs"].flag(false)) common.request.logprobs = {.top = top};
  common.request.prompt = render_prompt(service, body);

  const Dialect dialect{
      .max_tokens = body["max_completion_tokens"] ? "max_completion_tokens" : "max_tokens",
      .min_tokens = "min_tokens",
      .seed = "seed",
      .defaults = service.options.chat_defaults};
  TaskList list;
  add_tasks(service, body, dialect, body["messages"], std::move(common), list);
  return start_generation(service, std::move(list.tasks), std::move(format),
                          body["stream"].flag(false), std::move(wake));
}

}  // namespace shoal::api
