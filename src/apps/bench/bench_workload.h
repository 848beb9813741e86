#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// The requests that `shoal bench` sends.
namespace shoal::client {

enum class PromptForm { kTokens, kText, kMessages };

struct BenchRequest {
  PromptForm form = PromptForm::kText;
  std::string prompt;  // As JSON.
  int64_t new_tokens = 0;
  std::string sampling;  // Empty, or a JSON object of SGLang's sampling_params.
  // Set for a later turn of a session. It follows the request before it by this many seconds, and
  // its prompt follows that one's prompt and reply.
  std::optional<double> pause;
};

// Random prompts. Those of one group start with the same prefix.
struct RandomWorkload {
  int64_t prefix_tokens = 0;
  int64_t groups = 1;
  int64_t input_tokens = 512;  // After the prefix.
  int64_t output_tokens = 128;
  double range_ratio = 1;  // Those two are drawn from this share of themselves upward.
  int64_t vocabulary = 32000;
};

// What makes sessions of a RandomWorkload, whose input_tokens are then each later turn's.
struct AgentWorkload {
  int64_t sessions = 16;
  int64_t turns = 8;
  int64_t first_input_tokens = 0;  // After the prefix.
  double pause_seconds = 1;        // The mean of an exponential distribution.
};

// The most tokens in the prompt of a session's last turn.
int64_t longest_turn(const RandomWorkload& workload, const AgentWorkload& agents);

// With `as_text`, each token is a short English word, which most tokenizers keep as one.
std::vector<BenchRequest> random_requests(const RandomWorkload& workload, int64_t count,
                                          uint64_t seed, bool as_text);
// Each session's turns, in order, and then the next one's.
std::vector<BenchRequest> agent_requests(const RandomWorkload& workload,
                                         const AgentWorkload& agents, uint64_t seed, bool as_text);

}  // namespace shoal::client
