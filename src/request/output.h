#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/ids.h"

namespace shoal {

struct TokenLogprob {
  TokenId token = 0;
  float logprob = 0;
};

// The model's log-probabilities at one position, before temperature, penalties and biases.
struct PositionScores {
  TokenLogprob chosen;
  std::vector<TokenLogprob> top;
  std::vector<TokenLogprob> requested;
};

struct Finish {
  enum class Reason { kStopToken, kStopText, kLength, kAborted, kFailed };

  Reason reason = Reason::kLength;
  TokenId token = 0;  // For kStopToken.
  std::string text;   // The stop that matched, or the cause.
  std::string field;  // For kFailed: the request's field at fault, if one is.
};

// What is new in one request since its last Output.
struct Output {
  std::vector<TokenId> tokens;
  std::vector<PositionScores> scores;         // One a token, if asked for.
  std::vector<PositionScores> prompt_scores;  // All of them, in the first Output.
  std::string text;
  int64_t cached_tokens = 0;  // These two are totals.
  int64_t preemptions = 0;
  std::optional<Finish> finish;  // Set in the last Output.
};

}  // namespace shoal
