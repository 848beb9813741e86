#include "bench/length/turns.h"

#include <sstream>

#include "apps/router/request_body.h"
#include "base/files.h"
#include "bench/timing.h"
#include "net/http/client.h"
#include "server/dialects/openai_chat/chat_completions.h"
#include "server/generation/chat_prompt.h"
#include "server/generation/prepare.h"

namespace shoal::bench {
namespace {

constexpr int64_t kMessageTokens = 200;
constexpr int64_t kAddedTokens = 100;
constexpr int64_t kMarkupTokens = 5;  // Around each message.
constexpr int64_t kReplyTokens = 1000;
constexpr const char* kChatPath = "/v1/chat/completions";

StandIn instant_model(const Tokenizer& tokenizer, int64_t longest_prompt) {
  constexpr int64_t kChunkTokens = 8192;
  return make_stand_in(tokenizer, 1, std::chrono::microseconds(1),
                       {tokenizer.size(), 2 * longest_prompt, 1, kChunkTokens + 1, 0});
}

}  // namespace

Turns::Turns(const std::filesystem::path& folder, int64_t longest_prompt)
    : tokenizer_(Tokenizer::load(folder)),
      model_(instant_model(tokenizer_, longest_prompt)),
      ranks_([this](const Line& parent) { run_ranks(model_, parent); }),
      router_(run_router),
      server_(model_, folder, ranks_),
      router_port_(router_.ask(server_.port()).get<uint16_t>()) {
  server_.use_style(api::StreamStyle::kIncremental);
  std::istringstream words(read_file(SHOAL_PROSE_FILE));
  for (std::string word; words >> word;) {
    prose_.push_back(" " + word);
    prose_tokens_.push_back(std::ssize(tokenizer_.encode(prose_.back(), false)));
  }
}

std::string Turns::draw_text(int64_t tokens) {
  std::string text;
  while (tokens > 0) {
    const size_t word = random_() % prose_.size();
    text += prose_[word];
    tokens -= prose_tokens_[word];
  }
  return text;
}

std::array<std::string, 2> Turns::draw_bodies(int64_t tokens) {
  Json body{
      {"stream", true}, {"max_tokens", kReplyTokens}, {"stop", {"\nObservation:", "</answer>"}}};
  Json& messages = body["messages"];
  const auto add = [&](const char* role, int64_t length) {
    messages.push_back({{"role", role}, {"content", draw_text(length - kMarkupTokens)}});
  };
  for (int64_t left = tokens / kMessageTokens; left > 0; --left)
    add(left % 2 == 1 ? "user" : "assistant", kMessageTokens);
  const std::string first = http::to_text(body);
  add("assistant", kAddedTokens / 2);
  add("user", kAddedTokens / 2);
  return {first, http::to_text(body)};
}

Costs Turns::by_stage(int64_t tokens) {
  const api::Service& service = server_.service(api::StreamStyle::kIncremental);
  router::PrefixMemory remembered(kGiB);
  Costs costs;
  const char* turn = "First turn";
  for (const std::string& body : draw_bodies(tokens)) {
    const auto note = [&](const char* stage, double seconds) {
      costs.emplace_back(fmt::format("{}: {}", turn, stage), seconds);
    };
    note("the router's choice", seconds_of([&] {
           const auto blocks =
               router::prompt_blocks(kChatPath, router::JsonOutline::of(body).value());
           SHOAL_CHECK(remembered.match(blocks) <= 1);
           remembered.remember(blocks);
         }));
    api::GenerationRequest request;
    note("parsing", seconds_of([&] {
           SHOAL_CHECK(http::parsed_bytes(body) > 0);
           api::Origin origin;
           request = api::kOpenAiChat.parse(service, api::Field(http::parse_body(body)), origin)
                         .generation;
         }));
    auto chat = std::get<api::Conversation>(request.prompts[0].content.value);
    const double rendering = seconds_of([&] { api::render_chat(service, chat, "messages", {}); });
    note("the chat template", rendering);
    const double preparing =
        seconds_of([&] { api::prepare(service, std::move(request), MemoryClaim(service.memory)); });
    note("tokenising", preparing - rendering);
    turn = "Next turn";
  }
  return costs;
}

Costs Turns::through_http(int64_t tokens, bool routed) {
  using Clock = std::chrono::steady_clock;
  const http::Client client({"127.0.0.1", routed ? router_port_ : server_.port()}, "",
                            std::chrono::minutes(1));
  const char* way = routed ? "through the router" : "over HTTP";
  Costs costs;
  std::chrono::duration<double> streaming{};
  for (std::string& body : draw_bodies(tokens)) {
    const Clock::time_point start = Clock::now();
    std::optional<Clock::time_point> first;
    const auto take = [&](std::string_view /*events*/) { first = first.value_or(Clock::now()); };
    const http::Response response =
        client.post_streamed(kChatPath, std::move(body), take, [] { return false; }).value();
    if (response.status != 200) throw failure("the server answered " + response.body);
    streaming = Clock::now() - first.value();
    costs.emplace_back(
        fmt::format("{} turn: to the first token, {}", costs.empty() ? "First" : "Next", way),
        std::chrono::duration<double>(first.value() - start).count());
  }
  costs.emplace_back(fmt::format("Each later token, {}", way), streaming.count() / kReplyTokens);
  return costs;
}

}  // namespace shoal::bench
