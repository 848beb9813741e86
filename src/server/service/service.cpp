#include "server/service/service.h"

#include <random>

#include "base/arithmetic.h"
#include "server/service/expert_recorder.h"
#include "server/service/metrics.h"
#include "server/service/request_log.h"
#include "server/service/response_store.h"

namespace shoal::api {
namespace {

constexpr int64_t kTokenCacheShare = 16;  // Of the request memory.

int64_t longest_token(const std::optional<Tokenizer>& tokenizer) {
  int64_t longest = 1;
  for (TokenId id = 0; tokenizer && id < tokenizer->size(); ++id) {
    longest = std::max(longest, std::ssize(tokenizer->token_bytes(id)));
  }
  return longest;
}

// Some templates gather all system messages at the head, some drop later ones, and some refuse.
bool keeps_system_in_place(const ChatTemplate& chat_template) {
  ChatInput input;
  for (const char* role : {"system", "user", "assistant", "user", "system"}) {
    input.messages.push_back(
        {{"role", role}, {"content", fmt::format("@{}@", input.messages.size())}});
  }
  try {
    const ChatPrompt prompt = chat_template.render(input);
    return prompt.dropped.empty() && prompt.text.str().find("@4@") > prompt.text.str().find("@3@");
  } catch (const Error&) {
    return false;
  }
}

std::optional<GrammarCompiler> grammar_compiler(const ServiceOptions& options,
                                                const std::optional<Tokenizer>& tokenizer,
                                                MemoryBudget& memory) {
  if (!tokenizer) return std::nullopt;
  return GrammarCompiler(*tokenizer,
                         {options.vocab, options.eos_tokens, options.replies.compact_json,
                          options.replies.json_whitespace},
                         memory);
}

}  // namespace

int64_t unix_seconds() {
  return std::chrono::system_clock::to_time_t(std::chrono::system_clock::now());
}

Service::Service(ServiceOptions settings, Engine& running, std::optional<Tokenizer> text_model,
                 std::optional<ChatTemplate> chat, MemoryBudget& budget, spdlog::logger& log)
    : options(std::move(settings)),
      engine(running),
      memory(budget),
      tokenizer(std::move(text_model)),
      chat_template(std::move(chat)),
      shows_late_instructions(chat_template && keeps_system_in_place(*chat_template)),
      grammars(grammar_compiler(options, tokenizer, budget)),
      longest_token_bytes(longest_token(tokenizer)),
      started_at(unix_seconds()),
      responses(std::make_unique<ResponseStore>(budget)),
      token_cache(std::make_unique<TokenCache>(budget, budget.bytes() / kTokenCacheShare)),
      metrics(options.monitoring.metrics ? std::make_unique<Metrics>(options) : nullptr),
      request_log(
          options.monitoring.request_log
              ? std::make_unique<RequestLog>(*options.monitoring.request_log, log, tokenizer)
              : nullptr),
      expert_recorder(options.expert_dumps ? std::make_shared<ExpertRecorder>() : nullptr),
      id_salt_(mix_bits(std::random_device{}()) ^ static_cast<uint64_t>(started_at)) {}

Service::~Service() = default;

const Tokenizer& Service::tokenizer_for(const std::string& field) const {
  if (tokenizer) return *tokenizer;
  throw invalid_field(
      field,
      "needs a tokenizer, and the server was started with --skip-tokenizer-init; use token ids");
}

std::optional<TokenCache::Path> Service::token_path(std::string_view salt, bool stores) const {
  if (!options.caches_tokens) return std::nullopt;
  return TokenCache::Path(*token_cache, salt, stores);
}

bool Service::give_back_memory() const {
  const bool held_tokens = token_cache->clear();
  return (grammars && grammars->give_back_memory()) || held_tokens;
}

uint64_t Service::fresh_seed() const { return mix_bits(mix_bits(options.seed) + seeds_++); }

uint64_t Service::fresh_salt() const { return mix_bits(id_salt_ + ids_++); }

}  // namespace shoal::api
