#include "request/request.h"

#include <algorithm>
#include <ranges>

namespace shoal {

bool Request::fits(int64_t vocab, int64_t max_length) const {
  const auto valid = [&](const auto& tokens, int64_t limit) {
    return std::ranges::ssize(tokens) <= limit &&
           std::ranges::all_of(tokens, [&](TokenId token) { return token >= 0 && token < vocab; });
  };
  return !prompt.empty() && sampling.max_new_tokens >= 0 &&
         valid(prompt, max_length - sampling.max_new_tokens) &&
         valid(sampling.stop_tokens, RequestLimits::kStopTokens) &&
         valid(std::views::keys(sampling.logit_bias), RequestLimits::kLogitBiases) &&
         (!logprobs ||
          (logprobs->top >= 0 && logprobs->top <= std::min(vocab, RequestLimits::kTopLogprobs) &&
           valid(logprobs->tokens, RequestLimits::kScoredTokens)));
}

}  // namespace shoal
