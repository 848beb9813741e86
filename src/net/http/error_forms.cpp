#include "net/http/error_forms.h"

#include <algorithm>

#include "net/http/events.h"

namespace shoal::http {
namespace {

struct AnthropicError {
  int status;
  std::string_view type;
};

constexpr AnthropicError kAnthropicErrors[] = {
    {400, "invalid_request_error"}, {401, "authentication_error"}, {403, "permission_error"},
    {404, "not_found_error"},       {429, "rate_limit_error"},     {500, "api_error"},
    {503, "overloaded_error"},      {504, "timeout_error"}};

Json anthropic_body(const Error& error, int status) {
  const auto find = [](int wanted) {
    return std::ranges::find(kAnthropicErrors, wanted, &AnthropicError::status);
  };
  const auto* kind =
      find(status) != std::end(kAnthropicErrors) ? find(status) : find(status / 100 * 100);
  // Agents search for these words, and then shorten their conversation.
  const bool overflows = dynamic_cast<const ContextOverflow*>(&error) != nullptr;
  const std::string message = (overflows ? "prompt is too long: " : "") + error.one_line();
  Json body{{"type", "error"}, {"error", {{"type", kind->type}, {"message", message}}}};
  // On this code, the SDK's tool runner sends whole conversations instead.
  if (error.field() == "thread")
    body["error"]["details"]["error_code"] = "thread_unsupported_request";
  return body;
}

// The types of OpenAI's client have the fields at the top level, and its code looks under `error`.
Json responses_event(std::string_view body, int64_t number) {
  Json error = Json::parse(body, nullptr, false);
  if (!error.contains("error") || !error["error"].is_object()) {
    error = error_body(failure(std::string(body)), 500);
  }
  error = Json(error["error"]);
  return {{"type", "error"},
          {"sequence_number", number},
          {"code",
           error["code"] >= 500 && error["code"].is_number() ? "server_error" : "invalid_prompt"},
          {"message", error["message"]},
          {"param", error["param"]},
          {"error", error}};
}

}  // namespace

ErrorForm error_form_of(std::string_view path) {
  return path.starts_with("/v1/messages")    ? ErrorForm::kAnthropic
         : path.starts_with("/v1/responses") ? ErrorForm::kResponses
                                             : ErrorForm::kOpenAi;
}

Piece error_piece(ErrorForm form, const Error& error, std::optional<int> status) {
  Piece piece = error_piece(error, status);
  if (form == ErrorForm::kAnthropic) piece.bytes = to_text(anthropic_body(error, piece.status));
  return piece;
}

std::string error_events(ErrorForm form, std::string_view body, int64_t earlier) {
  if (form == ErrorForm::kOpenAi) return event_of(body) + event_of(kLastEvent);
  if (form == ErrorForm::kAnthropic) return event_of("error", body);
  return event_of("error", to_text(responses_event(body, earlier)));
}

std::optional<int> status_of_anthropic_error(std::string_view type) {
  const auto* kind = std::ranges::find(kAnthropicErrors, type, &AnthropicError::type);
  return kind == std::end(kAnthropicErrors) ? std::nullopt : std::optional(kind->status);
}

}  // namespace shoal::http
