#pragma once

#include <atomic>

#include "base/memory_budget.h"
#include "net/http/json_body.h"
#include "runtime/engine/engine.h"
#include "server/service/monitoring_options.h"
#include "server/service/priority_rules.h"
#include "server/service/reply_options.h"
#include "text/grammar/compiler.h"
#include "text/template/chat_template.h"

namespace shoal::api {

using http::Json;

class AdapterList;
class ExpertRecorder;
class Metrics;
class RequestLog;
class ResponseStore;
class WeightControl;

// The reasons that aborted requests are given.
inline constexpr const char* kAbortedOnRequest = "aborted through /abort_request";
inline constexpr const char* kAbortedForShutdown = "the server is shutting down";

enum class StreamStyle {
  kCumulative,      // Each /generate event repeats all that came before.
  kIncrementalIds,  // Only its output_ids are new.
  kIncremental,     // Its text and log-probabilities too.
};

struct ServiceOptions {
  std::string model_name;
  int64_t vocab = 0;
  int64_t context_length = 0;
  int64_t kv_tokens = 0;
  int64_t page_size = 0;
  int64_t groups = 1;
  bool has_host_tier = false;
  bool has_disk_tier = false;
  std::vector<TokenId> eos_tokens;
  SamplingParams chat_defaults;
  ReplyOptions replies;
  uint64_t seed = 0;  // Seeds the requests that bring none.
  bool caches_tokens = true;
  bool truncate_prompts = false;
  bool report_cached_tokens = false;
  PriorityRules priorities;
  int64_t stream_interval = 1;
  StreamStyle stream_style = StreamStyle::kCumulative;
  MonitoringOptions monitoring;
  DisaggregationRole role = DisaggregationRole::kNone;
  std::optional<std::filesystem::path> expert_dumps;  // Where the recorder writes, if there is one.
  // Switches every rank, and then gives what went wrong, if anything did. Empty without GPUs.
  std::function<void(bool on, std::function<void(std::string problem)>)> set_profiling;
  WeightControl* weights = nullptr;
  const AdapterList* adapters = nullptr;  // Null without --enable-lora.
  std::optional<Error> weight_refusal;    // Why no one may call its routes.
  int64_t experts_per_token = 0;          // Over all layers. 0 unless they are recorded.
  Json model_info;
  Json server_info;  // Lacks the figures that change.
};

// What the routes work with.
class Service {
 public:
  Service(ServiceOptions settings, Engine& running, std::optional<Tokenizer> text_model,
          std::optional<ChatTemplate> chat, MemoryBudget& budget, spdlog::logger& log);
  ~Service();

  // Throws an Error that names `field` if the server has no tokenizer.
  const Tokenizer& tokenizer_for(const std::string& field) const;
  // For Tokenizer::encode. Nothing if the server keeps no prompts.
  std::optional<TokenCache::Path> token_path(std::string_view salt, bool stores) const;
  // Empties the caches that only save work. Returns whether they held any memory.
  bool give_back_memory() const;
  int64_t longest_request() const { return std::min(options.context_length, options.kv_tokens); }
  uint64_t fresh_seed() const;
  uint64_t fresh_salt() const;  // For one reply's ids.

  const ServiceOptions options;
  Engine& engine;
  MemoryBudget& memory;
  const std::optional<Tokenizer> tokenizer;
  const std::optional<ChatTemplate> chat_template;
  const bool shows_late_instructions;  // The template leaves a later system message in its place.
  const std::optional<GrammarCompiler> grammars;  // With a tokenizer.
  const int64_t longest_token_bytes;
  const int64_t started_at;  // Unix seconds.
  const std::unique_ptr<ResponseStore> responses;
  const std::unique_ptr<TokenCache> token_cache;
  // Each is null unless it was asked for.
  const std::unique_ptr<Metrics> metrics;
  const std::unique_ptr<const RequestLog> request_log;
  const std::shared_ptr<ExpertRecorder> expert_recorder;

 private:
  uint64_t id_salt_;
  mutable std::atomic<uint64_t> seeds_ = 0;
  mutable std::atomic<uint64_t> ids_ = 0;
};

int64_t unix_seconds();

}  // namespace shoal::api
