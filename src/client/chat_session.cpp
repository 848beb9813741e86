#include "client/chat_session.h"

#include "client/server_reply.h"

namespace shoal::client {
namespace {

using nlohmann::json;
using Clock = std::chrono::steady_clock;

constexpr const char* kChatRoute = "/v1/chat/completions";
constexpr const char* kIfRefused = "if the conversation is too long, type /clear";

double seconds_between(Clock::time_point from, Clock::time_point to) {
  return std::chrono::duration<double>(to - from).count();
}

// Calls `take` with the data of each whole server-sent event, and leaves the rest in `bytes`.
void take_events(std::string& bytes, const std::function<void(const std::string&)>& take) {
  constexpr std::string_view kData = "data:";
  size_t begin = 0;
  for (size_t end = 0; (end = bytes.find('\n', begin)) != std::string::npos; begin = end + 1) {
    const std::string_view line = std::string_view(bytes).substr(begin, end - begin);
    if (line.starts_with(kData) && line.find('{') != std::string_view::npos) {
      take(std::string(line.substr(kData.size())));
    }
  }
  bytes.erase(0, begin);
}

// Notes a chunk's finish and usage in `turn`.
ChatDelta read_chunk(const json& chunk, ChatTurn& turn) {
  if (chunk.contains("usage") && chunk["usage"].is_object()) {
    turn.tokens = chunk["usage"].at("completion_tokens").get<int64_t>();
  }
  if (chunk.at("choices").empty()) return {};
  const json& choice = chunk["choices"].at(0);
  turn.finish_reason += text_or_empty(choice, "finish_reason");
  const json& delta = choice.at("delta");
  return {text_or_empty(delta, "reasoning_content"), text_or_empty(delta, "content")};
}

}  // namespace

ChatSession::ChatSession(http::Client client, ChatSettings settings)
    : client_(std::move(client)), settings_(std::move(settings)) {
  const std::string source = client_.url().text() + "/v1/models";
  const http::Response reply = client_.get("/v1/models");
  require_success(source, reply, kCheckKind);
  model_ = read_body(source, reply.body, [](const json& list) {
    return list.at("data").at(0).at("id").get<std::string>();
  });
  clear();
}

void ChatSession::clear() {
  messages_ = json::array();
  if (settings_.system) messages_.push_back({{"role", "system"}, {"content", *settings_.system}});
}

json ChatSession::request_for(const json& message) const {
  json request{{"model", model_}, {"messages", messages_}, {"stream", true}};
  request["messages"].push_back(message);
  request["stream_options"]["include_usage"] = true;
  if (settings_.temperature) request["temperature"] = *settings_.temperature;
  if (settings_.max_tokens) request["max_tokens"] = *settings_.max_tokens;
  if (const std::optional<bool> thinking = settings_.thinking) {
    request["chat_template_kwargs"] = {{"thinking", *thinking}, {"enable_thinking", *thinking}};
  }
  return request;
}

ChatTurn ChatSession::say(const std::string& text,
                          const std::function<void(const ChatDelta&)>& show,
                          const std::function<bool()>& interrupted) {
  const std::string source = client_.url().text() + kChatRoute;
  const json message{{"role", "user"}, {"content", text}};
  const Clock::time_point asked = Clock::now();
  std::optional<Clock::time_point> first_token;
  ChatTurn turn;
  std::string content;
  const auto take_event = [&](const std::string& data) {
    const ChatDelta delta = read_body(source, data, [&](const json& chunk) {
      if (chunk.contains("error")) throw failure("the reply failed: " + quoted_reason(data));
      return read_chunk(chunk, turn);
    });
    if (delta.reasoning.empty() && delta.content.empty()) return;
    if (!first_token) first_token = Clock::now();
    content += delta.content;
    show(delta);
  };

  std::string unread;
  const auto take_bytes = [&](std::string_view bytes) { take_events(unread += bytes, take_event); };
  const std::string body =
      request_for(message).dump(-1, ' ', false, json::error_handler_t::replace);
  if (const auto reply = client_.post_streamed(kChatRoute, body, take_bytes, interrupted)) {
    require_success(source, *reply, kIfRefused);
    if (turn.finish_reason.empty()) throw failure(source + " ended its reply early", kCheckKind);
  }
  const Clock::time_point ended = Clock::now();
  turn.first_token_seconds = seconds_between(asked, first_token.value_or(ended));
  turn.later_seconds = seconds_between(first_token.value_or(ended), ended);
  if (!turn.finish_reason.empty() || !content.empty()) {
    messages_.push_back(message);
    messages_.push_back({{"role", "assistant"}, {"content", content}});
  }
  return turn;
}

}  // namespace shoal::client
