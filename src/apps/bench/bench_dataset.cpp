#include "apps/bench/bench_dataset.h"

#include <numeric>
#include <random>

namespace shoal::client {
namespace {

constexpr int64_t kLeastUsualRequests = 16;
constexpr int64_t kWarmUpTokens = 8;

}  // namespace

BenchDataset::BenchDataset(const BenchOptions& options) : options_(options) {
  if (!options.dataset_file) return;
  file_ = read_requests(*options.dataset_file, {options.random.output_tokens, options.fixes_output,
                                                options.longest_conversation});
}

bool BenchDataset::has(PromptForm form) const {
  return std::ranges::count(file_.requests, form, &BenchRequest::form) > 0;
}

// `count` is of sessions, if there are any.
std::vector<BenchRequest> BenchDataset::draw(int64_t count, uint64_t seed, Api api) const {
  if (options_.has_agents()) {
    AgentWorkload agents = options_.agents;
    agents.sessions = count;
    // A reply joins the history, and only the native route gives its token ids.
    return agent_requests(options_.random, agents, seed, api != Api::kNative);
  }
  if (file_.requests.empty())
    return random_requests(options_.random, count, seed, api == Api::kChat);
  std::vector<size_t> order(file_.requests.size());
  std::iota(order.begin(), order.end(), 0);
  if (file_.has_conversations) std::ranges::shuffle(order, std::mt19937_64(seed));
  std::vector<BenchRequest> requests(count);
  for (size_t i = 0; i < requests.size(); ++i)
    requests[i] = file_.requests[order[i % order.size()]];
  return requests;
}

std::vector<BenchRequest> BenchDataset::requests(const Pace& pace, Api api) const {
  if (options_.has_agents()) return draw(options_.agents.sessions, pace.seed, api);
  const int64_t busy = pace.rate ? std::lround(30 * *pace.rate) : 4 * *pace.concurrency;
  int64_t usual = std::clamp(busy, kLeastUsualRequests, kMostRequests);
  if (const int64_t rows = std::ssize(file_.requests); rows > 0) {
    usual = file_.has_conversations ? std::min(usual, rows) : rows;
  }
  return draw(options_.prompts.value_or(usual), pace.seed, api);
}

std::vector<BenchRequest> BenchDataset::warm_ups(int64_t count, Api api) const {
  std::vector<BenchRequest> requests = draw(count, options_.seed, api);
  std::erase_if(requests, [](const BenchRequest& request) { return request.pause.has_value(); });
  for (BenchRequest& request : requests) {
    request.new_tokens = std::min(request.new_tokens, kWarmUpTokens);
  }
  return requests;
}

nlohmann::ordered_json BenchDataset::json() const {
  const RandomWorkload& random = options_.random;
  nlohmann::ordered_json workload{{"seed", options_.seed}};
  if (options_.dataset_file) {
    workload["dataset_path"] = *options_.dataset_file;
    if (options_.fixes_output) workload["output_len"] = random.output_tokens;
    if (const auto most = options_.longest_conversation) workload["sharegpt_context_len"] = *most;
    return workload;
  }
  workload.update({{"prefix_len", random.prefix_tokens},
                   {"prefix_groups", random.groups},
                   {"input_len", random.input_tokens},
                   {"output_len", random.output_tokens},
                   {"range_ratio", random.range_ratio},
                   {"vocab_size", random.vocabulary}});
  if (options_.has_agents()) {
    const AgentWorkload& agents = options_.agents;
    workload.update({{"sessions", agents.sessions},
                     {"turns", agents.turns},
                     {"first_input_len", agents.first_input_tokens},
                     {"pause", agents.pause_seconds}});
  }
  return workload;
}

std::string BenchDataset::title() const {
  if (const auto& file = options_.dataset_file) return std::filesystem::path(*file).filename();
  const RandomWorkload& random = options_.random;
  if (options_.has_agents()) {
    return fmt::format("{} sessions of {} turns, up to {} tokens in", options_.agents.sessions,
                       options_.agents.turns, longest_turn(random, options_.agents));
  }
  return fmt::format("{}{} tokens in, {} out", random.range_ratio < 1 ? "Up to " : "",
                     random.prefix_tokens + random.input_tokens, random.output_tokens);
}

}  // namespace shoal::client
