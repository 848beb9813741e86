#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/ids.h"

namespace shoal {

// What one request may ask for. The memory plan counts on these.
struct RequestLimits {
  static constexpr int64_t kTopLogprobs = 128;
  static constexpr int64_t kScoredTokens = 256;
  static constexpr int64_t kLogitBiases = 1024;
  static constexpr int64_t kStopTokens = 128;
};

struct SamplingParams {
  int64_t max_new_tokens = 128;  // 0 computes the prompt alone.
  int64_t min_new_tokens = 0;    // Stop tokens are forbidden until there are this many.
  float temperature = 1;         // 0 is greedy.
  int32_t top_k = 0;             // 0 keeps all.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  uint64_t seed = 0;
  std::map<TokenId, float> logit_bias;
  std::vector<TokenId> stop_tokens;  // The model's own included.
};

struct LogprobParams {
  std::optional<int64_t> prompt_start;  // Score the prompt's tokens after this position.
  int64_t top = 0;                      // Also give this many likeliest tokens at each position,
  std::vector<TokenId> tokens;          // and these.
};

struct Request {
  std::vector<TokenId> prompt;
  SamplingParams sampling;
  std::optional<LogprobParams> logprobs;
  std::string cache_salt;  // Only requests with the same salt share cached prefixes.
  int64_t priority = 0;    // Higher is served sooner.
  // The prompt ends with this many tokens of the request's own output, from an earlier run. They
  // count as output for penalties, and `sampling` limits only what is still to come.
  int64_t resumed = 0;
  std::optional<int64_t> experts_from;  // Give the routed experts of each position from this one.

  int32_t adapter = 0;  // Its LoRA adapter's slot plus 1. The salt then tells adapters apart.

  // What is left to do once it has given these tokens, and with the first its prompt's scores.
  Request after(std::span<const TokenId> drawn) const;

  // Whether the device can take it: every id is below `vocab`, every list within its limit, and
  // prompt and output together within `max_length`.
  bool fits(int64_t vocab, int64_t max_length) const;
};

}  // namespace shoal
