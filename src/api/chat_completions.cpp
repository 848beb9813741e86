#include <algorithm>

#include "api/chat_format.h"
#include "api/grammar_wait.h"
#include "api/rendezvous.h"
#include "api/request_fields.h"
#include "api/routes.h"
#include "api/tools.h"

namespace shoal::api {
namespace {

constexpr int64_t kMaxMessages = 65536;
constexpr int64_t kMaxParts = 4096;
constexpr int64_t kMaxCalls = 4096;
constexpr std::array kThinkingVariables{"thinking", "enable_thinking"};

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
    for (const Field& call : message["tool_calls"].items(kMaxCalls)) {
      call["function"]["name"]
          .text();  // Throws unless the call has the shape that later steps read.
    }
    // Templates test for keys such as tool_calls by presence, and clients send them as null.
    Json& entry = clean.emplace_back(Json::object());
    for (const std::string& key : message.keys()) {
      if (message[key]) entry[key] = message[key].json();
    }
    entry["content"] = read_content(message["content"]);
  }
  return clean;
}

// Returns whether any call's arguments, which clients send as JSON text, became an object.
bool parse_call_arguments(Json& messages) {
  bool changed = false;
  for (Json& message : messages) {
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) {
      if (!call["function"].contains("arguments")) continue;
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

ChatInput read_input(const Field& body) {
  ChatInput input;
  input.messages = read_messages(body["messages"]);
  input.variables = Json::object();
  input.add_generation_prompt = body["add_generation_prompt"].flag(true);
  input.continue_final_message =
      body["continue_final_message"].flag(false) && input.messages.back()["role"] == "assistant";
  const Field variables = body["chat_template_kwargs"];
  if (!variables.keys().empty()) input.variables = variables.json();
  if (const Field effort = body["reasoning_effort"]) {
    input.variables.emplace("reasoning_effort", effort.text());
  }

  if (const Field enabled = body["reasoning"]["enabled"]) {
    for (const char* name : kThinkingVariables) {
      input.variables.emplace(name, enabled.flag(false));
    }
  }
  return input;
}

std::string render_prompt(const Service& service, const Field& messages, const ChatInput& input) {
  service.tokenizer_for(messages);
  if (!service.chat_template) {
    throw messages.error(
        "needs a chat template, and this model has none; use /v1/completions, or start the server "
        "with --chat-template");
  }
  return render(*service.chat_template, input);
}

// The prompt knows best, as templates differ in whether they write the opening tag.
ReasoningStart reasoning_start(const ReasoningFormat& format, const ChatInput& input,
                               std::string_view prompt) {
  if (const std::optional<ReasoningStart> start = reasoning_start_after(prompt)) return *start;
  if (input.continue_final_message) {
    ReasoningSplitter written(ReasoningStart::kTagged, format.also_end);
    written.push(input.messages.back()["content"].get_ref<const std::string&>());
    return written.has_reasoning() && !written.is_over() ? ReasoningStart::kInside
                                                         : ReasoningStart::kNever;
  }
  for (const char* name : kThinkingVariables) {
    const Json thinking = input.variables.value(name, Json());
    if (!format.switchable || !thinking.is_boolean()) continue;
    return thinking == true ? ReasoningStart::kInside : ReasoningStart::kTagged;
  }
  return format.start;
}

ReplyFormat reply_format(const Service& service, const ToolUse& use, const ChatInput& input,
                         std::string_view prompt) {
  ReplyFormat reply;
  reply.calls = use.format;
  reply.tools = signatures_of(use.tools);
  if (const ReasoningFormat* format = service.options.replies.reasoning_format) {
    reply.reasoning = reasoning_start(*format, input, prompt);
    reply.also_ends_reasoning = format->also_end;
  }
  return reply;
}

std::set<TokenId> marker_tokens(const Tokenizer& tokenizer, const ReplyFormat& reply) {
  std::string markup = reply.calls != nullptr ? reply.calls->markup() : "";
  if (reply.reasoning != ReasoningStart::kNever) markup.append(kThinkOpen).append(kThinkClose);
  const std::vector<TokenId> tokens = tokenizer.special_tokens_in(markup);
  return {tokens.begin(), tokens.end()};
}

}  // namespace

ReplyPtr chat_completions(const Service& service, const Field& body, http::Wake wake) {
  const ToolUse use = read_tool_use(service, body);
  ChatInput input = read_input(body);
  input.tools = use.declarations;
  const ToolFormat* calls = service.options.replies.tool_format;
  const bool numbered = calls != nullptr && calls->syntax == ToolFormat::Syntax::kNumbered;
  const int64_t earlier_calls = numbered ? renumber_calls(*calls, input.messages) : 0;
  const std::string prompt = render_prompt(service, body["messages"], input);
  const ReplyFormat reply = reply_format(service, use, input, prompt);

  auto format = std::make_unique<ChatFormat>(service, body, reply, earlier_calls);
  Task common{.id = format->id()};
  common.request.cache_salt = read_cache_salt(body["cache_salt"], body["extra_key"]);
  common.request.priority = read_priority(service.options.priorities, body["priority"]);
  common.group = read_group(service, body);
  const int64_t top = body["top_logprobs"].integer(0, max_top_logprobs(service), 0);
  if (body["logprobs"].flag(false)) common.request.logprobs = {.top = top};
  common.request.prompt = encode_prompt(service, body["messages"], prompt, false);
  common.text.shown_special_tokens = marker_tokens(*service.tokenizer, reply);
  if (std::optional<Constraint> constraint = with_calls(use, read_constraint(body))) {
    constrain(service, std::move(*constraint), reply.reasoning, common);
  }

  const Dialect dialect{
      .max_tokens = body["max_completion_tokens"] ? "max_completion_tokens" : "max_tokens",
      .min_tokens = "min_tokens",
      .seed = "seed",
      .defaults = service.options.chat_defaults};
  TaskList list;
  add_tasks(service, body, dialect, body["messages"], std::move(common), list);
  read_rendezvous(service, body, list.tasks);
  return generate_when_compiled(service, std::move(list.tasks), std::move(format),
                                body["stream"].flag(false), std::move(wake));
}

}  // namespace shoal::api
