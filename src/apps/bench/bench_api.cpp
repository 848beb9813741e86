#include "apps/bench/bench_api.h"

#include <fmt/ranges.h>

#include "apps/shared/server_reply.h"

namespace shoal::client {
namespace {

using nlohmann::json;

// Null if it is absent.
const json& member(const json& object, const char* key) {
  static const json kNull;
  return object.contains(key) ? object[key] : kNull;
}

std::optional<int64_t> count_at(const json& object, const char* key) {
  const json& count = member(object, key);
  if (count.is_null()) return std::nullopt;
  if (!count.is_number_unsigned() || count > INT32_MAX) {
    throw Malformed(fmt::format("{} is not a count", key));
  }
  return count.get<int64_t>();
}

BenchEvent native_event(const json& event) {
  const json& meta = event.at("meta_info");
  const json& finish = member(meta, "finish_reason");
  if (member(finish, "type") == "abort") {
    throw failure("the server aborted it: " + quoted_reason(finish.dump()));
  }
  return {.prompt_tokens = count_at(meta, "prompt_tokens"),
          .cached_tokens = count_at(meta, "cached_tokens"),
          .new_tokens = count_at(meta, "completion_tokens"),
          .has_choice = true,
          .finishes = !finish.is_null()};
}

BenchEvent openai_event(const json& chunk) {
  const json& usage = member(chunk, "usage");
  BenchEvent event{
      .prompt_tokens = count_at(usage, "prompt_tokens"),
      .cached_tokens = count_at(member(usage, "prompt_tokens_details"), "cached_tokens"),
      .new_tokens = count_at(usage, "completion_tokens")};
  if (member(chunk, "choices").empty()) return event;
  const json& choice = chunk["choices"].at(0);
  if (member(choice, "finish_reason") == "abort") throw failure("the server aborted it");
  const json& delta = member(choice, "delta");
  event.has_choice = true;
  event.has_text = !text_or_empty(choice, "text").empty() || !member(delta, "tool_calls").empty();
  for (const char* key : {"content", "reasoning_content", "reasoning"}) {
    event.has_text |= !text_or_empty(delta, key).empty();
  }
  event.finishes = !text_or_empty(choice, "finish_reason").empty();
  return event;
}

void gather_reply(Api api, const json& chunk, const BenchEvent& event, BenchReply& reply) {
  if (!event.has_choice) return;
  if (api != Api::kNative) {
    const json& choice = chunk["choices"][0];
    reply.text += text_or_empty(choice, "text") + text_or_empty(member(choice, "delta"), "content");
    return;
  }
  // An event has all the tokens so far, or only the new ones.
  const json& ids = chunk.at("output_ids");
  const int64_t fresh = event.new_tokens.value_or(0) - std::ssize(reply.tokens);
  if (fresh > std::ssize(ids)) throw Malformed("output_ids lacks some of the reply's tokens");
  for (int64_t i = std::ssize(ids) - fresh; i < std::ssize(ids); ++i) {
    reply.tokens.push_back(read_token(ids.at(i)));
  }
}

// A line's sampling_params, under the names that the route knows.
json sampling_for(Api api, const std::string& sampling) {
  json settings = json::parse(sampling);
  if (api == Api::kNative) return settings;
  for (const auto& [native, openai] :
       {std::pair("min_new_tokens", "min_tokens"), {"sampling_seed", "seed"}}) {
    if (!settings.contains(native)) continue;
    settings[openai] = settings[native];
    settings.erase(native);
  }
  if (const std::string schema = text_or_empty(settings, "json_schema");
      api == Api::kChat && json::accept(schema)) {
    settings["response_format"] = {
        {"type", "json_schema"},
        {"json_schema", {{"name", "reply"}, {"schema", json::parse(schema)}}}};
    settings.erase("json_schema");
  }
  return settings;
}

// Prompts stay as JSON text, so that a long one holds up the timing of no other request.

std::string_view inside(std::string_view array_or_string) {
  return array_or_string.substr(1, array_or_string.size() - 2);
}

std::string messages_in(const BenchRequest& request) {
  if (request.form == PromptForm::kMessages) return std::string(inside(request.prompt));
  return fmt::format(R"({{"role":"user","content":{}}})", request.prompt);
}

}  // namespace

const char* route_of(Api api) {
  if (api == Api::kNative) return "/generate";
  return api == Api::kChat ? "/v1/chat/completions" : "/v1/completions";
}

void check_form(Api api, PromptForm form) {
  if (form == (api == Api::kChat ? PromptForm::kTokens : PromptForm::kMessages)) {
    throw invalid(fmt::format("{} cannot take {}", route_of(api),
                              api == Api::kChat ? "token ids" : "chat messages"),
                  "use another --backend, and do not mix messages with token ids in one file");
  }
}

std::string body_of(const BenchRequest& request, const Asking& asking) {
  json settings{{"temperature", 0}};
  if (asking.ignore_eos) settings["ignore_eos"] = true;
  if (!request.sampling.empty()) settings.merge_patch(sampling_for(asking.api, request.sampling));
  json body;
  const char* key = asking.api == Api::kChat ? "messages" : "prompt";
  if (asking.api == Api::kNative) {
    settings["max_new_tokens"] = request.new_tokens;
    body["sampling_params"] = std::move(settings);
    key = request.form == PromptForm::kText ? "text" : "input_ids";
  } else {
    body = std::move(settings);
    body["model"] = asking.model;
    body["max_tokens"] = request.new_tokens;
    body["stream_options"] = {{"include_usage", true}, {"continuous_usage_stats", true}};
  }
  body["stream"] = true;
  body.merge_patch(asking.extra);
  std::string rest = body.dump(-1, ' ', false, json::error_handler_t::replace);
  if (asking.extra.contains(key)) return rest;
  return fmt::format(R"({{"{}":{}{}{}}})", key,
                     asking.api == Api::kChat ? "[" + messages_in(request) + "]" : request.prompt,
                     body.empty() ? "" : ",", inside(rest));
}

BenchEvent read_event(Api api, std::string_view data, BenchReply* reply) {
  return read_body("the server", data, [&](const json& chunk) {
    if (!member(chunk, "error").is_null())
      throw failure("the stream failed: " + quoted_reason(data));
    const BenchEvent event = api == Api::kNative ? native_event(chunk) : openai_event(chunk);
    if (reply != nullptr) gather_reply(api, chunk, event, *reply);
    return event;
  });
}

BenchRequest continued(Api api, const BenchRequest& last, const BenchReply& reply,
                       BenchRequest turn) {
  const std::string text = json(reply.text).dump();
  if (api == Api::kNative) {
    turn.prompt = fmt::format("[{},{}{}{}]", inside(last.prompt), fmt::join(reply.tokens, ","),
                              reply.tokens.empty() ? "" : ",", inside(turn.prompt));
  } else if (api == Api::kCompletions) {
    turn.prompt =
        fmt::format(R"("{}{} {}")", inside(last.prompt), inside(text), inside(turn.prompt));
  } else {
    turn.prompt = fmt::format(R"([{},{{"role":"assistant","content":{}}},{}])", messages_in(last),
                              text, messages_in(turn));
    turn.form = PromptForm::kMessages;
  }
  return turn;
}

}  // namespace shoal::client
