#include "apps/bench/bench_workload.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <ranges>

#include "base/error.h"

namespace shoal::client {
namespace {

constexpr int64_t kMostTokens = int64_t{1} << 28;
constexpr std::array kWords{"time",  "year",  "way",   "day",   "man",   "world", "life",  "hand",
                            "part",  "child", "eye",   "place", "work",  "week",  "case",  "point",
                            "home",  "water", "room",  "area",  "money", "story", "fact",  "month",
                            "book",  "job",   "word",  "side",  "kind",  "head",  "house", "power",
                            "game",  "line",  "end",   "law",   "car",   "city",  "name",  "team",
                            "idea",  "body",  "back",  "face",  "level", "door",  "art",   "war",
                            "party", "air",   "force", "light", "food",  "road",  "tree",  "river",
                            "music", "paper", "table", "field", "plan",  "star",  "sea",   "night"};

// Everything is drawn in the same way for both forms of prompt, so that they have the same lengths.
class RandomPrompts {
 public:
  RandomPrompts(const RandomWorkload& workload, int64_t count, uint64_t seed, bool as_text)
      : workload_(workload),
        as_text_(as_text),
        random_(seed),
        prefixes_(std::min(workload.groups, count)) {
    for (std::vector<int64_t>& prefix : prefixes_) prefix = extended({}, workload.prefix_tokens);
  }

  std::mt19937_64& random() { return random_; }
  const std::vector<int64_t>& prefix(int64_t index) const {
    return prefixes_[index % prefixes_.size()];
  }

  BenchRequest request(const std::vector<int64_t>& prefix, int64_t most_input_tokens) {
    const std::vector<int64_t> draws = extended(prefix, length_up_to(most_input_tokens));
    const int64_t new_tokens = length_up_to(workload_.output_tokens);
    if (!as_text_) {
      return {PromptForm::kTokens, fmt::format("[{}]", fmt::join(draws, ",")), new_tokens};
    }
    const auto words = std::views::transform(draws, [](int64_t draw) { return kWords[draw]; });
    return {PromptForm::kText, fmt::format("\"{}\"", fmt::join(words, " ")), new_tokens};
  }

 private:
  int64_t length_up_to(int64_t most) {
    const int64_t least = std::lround(workload_.range_ratio * static_cast<double>(most));
    return std::uniform_int_distribution<int64_t>(std::max(1L, least), most)(random_);
  }

  std::vector<int64_t> extended(std::vector<int64_t> draws, int64_t tokens) {
    const uint64_t choices = as_text_ ? kWords.size() : workload_.vocabulary;
    while (tokens-- > 0) draws.push_back(static_cast<int64_t>(random_() % choices));
    return draws;
  }

  RandomWorkload workload_;
  bool as_text_;
  std::mt19937_64 random_;
  std::vector<std::vector<int64_t>> prefixes_;
};

void check_tokens(int64_t count, const char* things, int64_t longest, const char* remedy) {
  if (longest <= kMostTokens / count) return;
  throw invalid(fmt::format("{} {} of {} tokens are over the limit of {} tokens in a run", count,
                            things, longest, kMostTokens),
                remedy);
}

}  // namespace

std::vector<BenchRequest> random_requests(const RandomWorkload& workload, int64_t count,
                                          uint64_t seed, bool as_text) {
  check_tokens(count, "prompts", workload.prefix_tokens + workload.input_tokens,
               "lower --num-prompts or --input-len");
  RandomPrompts prompts(workload, count, seed, as_text);
  std::vector<BenchRequest> requests(count);
  for (int64_t i = 0; i < count; ++i) {
    requests[i] = prompts.request(prompts.prefix(i), workload.input_tokens);
  }
  std::ranges::shuffle(requests, prompts.random());
  return requests;
}

int64_t longest_turn(const RandomWorkload& workload, const AgentWorkload& agents) {
  return workload.prefix_tokens + agents.first_input_tokens +
         (agents.turns - 1) * (workload.output_tokens + workload.input_tokens);
}

std::vector<BenchRequest> agent_requests(const RandomWorkload& workload,
                                         const AgentWorkload& agents, uint64_t seed, bool as_text) {
  check_tokens(agents.sessions, "sessions", longest_turn(workload, agents),
               "lower --sessions, --turns or the lengths");
  RandomPrompts prompts(workload, agents.sessions, seed, as_text);
  std::vector<BenchRequest> requests;
  for (int64_t session = 0; session < agents.sessions; ++session) {
    requests.push_back(prompts.request(prompts.prefix(session), agents.first_input_tokens));
    for (int64_t turn = 1; turn < agents.turns; ++turn) {
      requests.push_back(prompts.request({}, workload.input_tokens));
      requests.back().pause =
          agents.pause_seconds * std::exponential_distribution<double>()(prompts.random());
    }
  }
  return requests;
}

}  // namespace shoal::client
