#include "apps/router/request_body.h"

#include <fmt/ranges.h>

#include <random>

#include "base/trim.h"
#include "net/http/json_reply.h"
#include "request/endpoints.h"

namespace shoal::router {
namespace {

constexpr size_t kMostPrompts = 1 << 16;
constexpr size_t kShortestProse = 24;  // Longer than any key or type.

// Nothing for one prompt, which may itself be a list of token ids.
std::optional<size_t> batch_size(const JsonOutline& body) {
  for (const char* key : {"text", "input_ids", "prompt"}) {
    if (!body[key].starts_with('[')) continue;
    const std::string_view first = trimmed(body[key].substr(1));
    if (first.starts_with('"') || first.starts_with('[')) return count_items(body[key]);
  }
  return std::nullopt;
}

// From 0 to 2^63 - 1. Whoever knows a room can claim its KV, so it must not be guessable.
uint64_t new_room() {
  thread_local std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>(0, INT64_MAX)(entropy);
}

}  // namespace

std::vector<PromptBlock> prompt_blocks(std::string_view path, const JsonOutline& body) {
  // Its agents move cache_control and respell blocks from turn to turn, so only the prose counts.
  if (path.starts_with(path_of(Endpoint::kMessages))) {
    return blocks_of(long_strings(body["messages"], kShortestProse, kMostComparedBytes));
  }
  for (const char* key : {"input", "text", "input_ids", "messages", "prompt"}) {
    if (!body[key].empty()) return blocks_of(body[key].substr(1));
  }
  return {};
}

bool wants_logprobs(const JsonOutline& body) {
  return body["return_logprob"].find("true") != std::string_view::npos;
}

std::vector<http::LiveIds::Id> ids_of(const JsonOutline& body) {
  constexpr size_t kMostBytes = 1 << 20;
  const std::string_view text = body["rid"];
  if (text.empty() || text.size() > kMostBytes) return {};
  const auto rid = nlohmann::json::parse(text, nullptr, false);
  std::vector<http::LiveIds::Id> ids;
  int64_t index = 0;
  for (const nlohmann::json& id : rid) {  // One, or a list of them.
    const std::string field = rid.is_array() ? fmt::format("rid[{}]", index++) : "rid";
    const auto* name = id.get_ptr<const std::string*>();
    if (name != nullptr && !name->empty()) ids.emplace_back(field, *name);
  }
  return ids;
}

std::string with_bootstrap(const JsonOutline& body, const WorkerSpec& prefill) {
  const std::optional<size_t> batch = batch_size(body);
  if (batch > kMostPrompts) {
    throw invalid(fmt::format("the request has {} prompts", *batch),
                  fmt::format("send at most {} at a time", kMostPrompts));
  }
  const auto for_each_prompt = [&](const auto& value) {
    std::vector<std::string> values(batch.value_or(1));
    std::ranges::generate(values, value);
    return batch ? fmt::format("[{}]", fmt::join(values, ",")) : values[0];
  };

  const std::optional<uint16_t> port = prefill.bootstrap_port;
  const std::string added =
      fmt::format(R"("bootstrap_host":{},"bootstrap_port":{},"bootstrap_room":{}}})",
                  for_each_prompt([&] { return fmt::format("{:?}", prefill.url.host); }),
                  for_each_prompt([&] { return port ? std::to_string(*port) : "null"; }),
                  for_each_prompt([] { return std::to_string(new_room()); }));
  std::string text = "{";
  text.reserve(body.text().size() + added.size());  // A long prompt is copied once.
  for (const auto& [key, value] : body.members()) {
    if (key == "bootstrap_host" || key == "bootstrap_port" || key == "bootstrap_room" ||
        key == kContextField)
      continue;
    text.append("\"").append(key).append("\":").append(value).append(",");
  }
  return std::move(text) + added;
}

std::string with_context(std::string_view body, std::string_view context) {
  return fmt::format(R"({{"{}":{},{})", kContextField, context, body.substr(1));
}

}  // namespace shoal::router
