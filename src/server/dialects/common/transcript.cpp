#include "server/dialects/common/transcript.h"

#include "base/trim.h"

namespace shoal::api {

std::optional<std::string> carried_reasoning(const Field& opaque) {
  const std::string text = opaque.text("");
  if (!text.starts_with(kCarriedReasoning)) return std::nullopt;
  return text.substr(kCarriedReasoning.size());
}

void append_part(std::string& text, const char* separator, const std::string& part) {
  if (!part.empty()) text += (text.empty() ? "" : separator) + part;
}

void Transcript::instruction(const Field& from, const std::string& text) {
  if (trimmed(text).empty()) return;
  if (chat_.input.messages.empty() || service_.shows_late_instructions || ends_with("system")) {
    append(extend(from, "system")["content"], "\n\n", text);
    return;
  }
  // A new user turn would make many templates drop the reasoning of the calls before it.
  Json& message = extend(from, ends_with("tool") ? "tool" : "user");
  append(message["content"], "\n\n", "<system>" + text + "</system>");
}

void Transcript::user_text(const Field& from, const std::string& text) {
  // Claude Code's notes beside a result are no new turn either.
  const bool is_note = ends_with("tool") && text.starts_with("<system-reminder>");
  append(extend(from, is_note ? "tool" : "user")["content"], "\n\n", text);
}

void Transcript::reasoning(const Field& from, const std::string& text) {
  if (!text.empty()) append(extend(from, "assistant")["reasoning_content"], "\n", text);
}

void Transcript::answer(const Field& from, const std::string& text, bool goes_on) {
  append(extend(from, "assistant")["content"], goes_on || text.starts_with('\n') ? "" : "\n\n",
         text);
}

void Transcript::call(const Field& from, const std::string& id, const std::string& name,
                      std::string arguments) {
  if (name.empty()) throw from["name"].error("must not be empty");
  if (trimmed(arguments).empty()) arguments = "{}";
  Json& calls = extend(from, "assistant")["tool_calls"];
  if (std::ssize(calls) == kMaxParts) {
    throw from.error(fmt::format("is past the limit of {} calls in a row", kMaxParts));
  }
  calls.push_back({{"id", id},
                   {"type", "function"},
                   {"function", {{"name", name}, {"arguments", std::move(arguments)}}}});
}

void Transcript::result(const Field& from, const std::string& id, std::string text) {
  Json& message = start(from, "tool");
  message["tool_call_id"] = id;
  message["content"] = std::move(text);
}

bool Transcript::ends_with(std::string_view role) const {
  const Json& messages = chat_.input.messages;
  return !messages.empty() && messages.back()["role"] == role;
}

Json& Transcript::start(const Field& from, const char* role) {
  if (std::ssize(chat_.message_fields) == kMaxMessages) {
    throw from.error(fmt::format("is past the limit of {} messages", kMaxMessages));
  }
  has_answers_ |= std::string_view(role) == "assistant";
  chat_.message_fields.push_back(from.name());
  return chat_.input.messages.emplace_back(Json{{"role", role}, {"content", ""}});
}

Json& Transcript::extend(const Field& from, const char* role) {
  return ends_with(role) ? chat_.input.messages.back() : start(from, role);
}

void Transcript::append(Json& text, const char* separator, const std::string& part) {
  if (text.is_null()) text = "";
  append_part(text.get_ref<std::string&>(), separator, part);
}

}  // namespace shoal::api
