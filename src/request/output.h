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
  TokenId token = 0;         // For kStopToken.
  std::string text;          // The stop that matched, or the cause.
  std::string field;         // For kFailed: the request's field at fault, if one is.
  bool lacked_room = false;  // For kFailed: it may succeed later.
};

// How speculation has fared. All are 0 without it.
struct DraftCounts {
  int64_t steps = 0;  // Of one request's decoding, with drafts or not.
  int64_t checked = 0;
  int64_t kept = 0;

  double tokens_per_step() const { return steps == 0 ? 0 : 1 + share(kept, steps); }
  double kept_share() const { return checked == 0 ? 0 : share(kept, checked); }
  DraftCounts operator+(const DraftCounts& more) const {
    return {steps + more.steps, checked + more.checked, kept + more.kept};
  }
  DraftCounts operator-(const DraftCounts& less) const {
    return {steps - less.steps, checked - less.checked, kept - less.kept};
  }

 private:
  static double share(int64_t part, int64_t whole) {
    return static_cast<double>(part) / static_cast<double>(whole);
  }
};

// The cached tokens that were not on the device.
struct TierTokens {
  int64_t host = 0;
  int64_t disk = 0;
};

// What is new in one request since its last Output.
struct Output {
  std::vector<TokenId> tokens;
  std::vector<PositionScores> scores;         // One a token, if asked for.
  std::vector<PositionScores> prompt_scores;  // All of them, in the first Output.
  std::string text;
  int64_t cached_tokens = 0;  // These three are totals.
  int64_t preemptions = 0;
  DraftCounts drafts;
  std::optional<Finish> finish;  // Set in the last Output.
  bool pages_void = false;       // From a prefill server: the pages that it sent must not be used.
  TierTokens tier_tokens;        // Among `cached_tokens`.
  // If asked for, [positions, layers, top_k]: those that led to its tokens, and perhaps a few more.
  std::vector<int32_t> experts;
  std::optional<std::string> weight_version;  // Of its tokens. Unset if it is the last Output's.
};

}  // namespace shoal
