#include "request/request.h"

#include <algorithm>
#include <ranges>

namespace shoal {

Request Request::after(std::span<const TokenId> drawn) const {
  Request rest = *this;
  if (drawn.empty()) return rest;
  const int64_t count = std::ssize(drawn);
  rest.prompt.insert(rest.prompt.end(), drawn.begin(), drawn.end());
  rest.resumed += count;
  rest.sampling.max_new_tokens -= count;
  rest.sampling.min_new_tokens = std::max<int64_t>(sampling.min_new_tokens - count, 0);
  if (rest.logprobs) rest.logprobs->prompt_start.reset();
  if (experts_from) rest.experts_from = std::max(*experts_from, std::ssize(rest.prompt) - 1);
  return rest;
}

bool Request::fits(int64_t vocab, int64_t max_length) const {
  const auto valid = [&](const auto& tokens, int64_t limit) {
    return std::ranges::ssize(tokens) <= limit &&
           std::ranges::all_of(tokens, [&](TokenId token) { return token >= 0 && token < vocab; });
  };
  return resumed >= 0 && resumed < std::ssize(prompt) && sampling.max_new_tokens >= 0 &&
         experts_from.value_or(0) >= 0 && valid(prompt, max_length - sampling.max_new_tokens) &&
         valid(sampling.stop_tokens, RequestLimits::kStopTokens) &&
         valid(std::views::keys(sampling.logit_bias), RequestLimits::kLogitBiases) &&
         (!logprobs ||
          (logprobs->top >= 0 && logprobs->top <= std::min(vocab, RequestLimits::kTopLogprobs) &&
           valid(logprobs->tokens, RequestLimits::kScoredTokens)));
}

}  // namespace shoal
