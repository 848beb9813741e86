#include "server/generation/reply_writer.h"

namespace shoal::api {

Usage usage_of(std::span<const Choice> choices) {
  Usage usage;
  const PreparedPrompt* counted = nullptr;
  for (const Choice& choice : choices) {
    usage.completion += std::ssize(choice.total.tokens);
    usage.reasoning += choice.parsed ? choice.parsed->reasoning_tokens() : 0;
    if (std::exchange(counted, choice.prompt.get()) == choice.prompt.get()) continue;
    usage.prompt += std::ssize(choice.prompt->tokens);
    usage.cached += choice.total.cached_tokens;
  }
  return usage;
}

size_t weight_of(std::span<const Choice> choices) {
  constexpr size_t kFixedValues = 32;
  size_t weight = 0;
  for (const Choice& choice : choices) {
    const size_t positions = choice.prompt->tokens.size() + choice.total.tokens.size();
    weight = std::max(weight, positions * (1 + 4 * choice.prompt->scores_per_position()) +
                                  choice.total.experts.size());
  }
  return kFixedValues + weight;
}

}  // namespace shoal::api
