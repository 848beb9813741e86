#include "server/app/weight_ranks.h"

#include <numeric>

#include "base/sleep.h"
#include "cluster/control/wire.h"
#include "cluster/launch/member_rank.h"

namespace shoal {
namespace {

constexpr std::chrono::milliseconds kHoldPoll{20};

}  // namespace

std::vector<WeightAnswer> WeightRanks::ask(const WeightOrder& order, const std::stop_token& stop) {
  if (leader_ == nullptr) return {only_rank_->obey(order, stop)};
  std::vector<int64_t> all(ranks_);
  std::iota(all.begin(), all.end(), 0);
  std::vector<WeightAnswer> answers = ask(all, order, stop);
  if (stop.stop_requested()) throw stopped_by_shutdown();
  if (answers.empty()) throw Error(ErrorKind::kUnavailable, "every rank has been lost");
  return answers;
}

// Reading files has no time limit, as at the start. Heartbeats tell if a rank is dead.
std::vector<WeightAnswer> WeightRanks::ask(const std::vector<int64_t>& ranks,
                                           const WeightOrder& order, const std::stop_token& stop) {
  const auto inbox = std::make_shared<Channel<std::pair<int64_t, std::string>>>();
  const std::stop_callback closer(stop, [&] { inbox->close(); });
  const std::string bytes = encode_order(order);
  for (const int64_t rank : ranks) {
    leader_->ask(
        rank, bytes, [inbox, rank](std::string answer) { inbox->push({rank, std::move(answer)}); },
        !runs_beside_steps(order));
  }
  std::map<int64_t, std::string> heard;
  while (heard.size() < ranks.size()) {
    auto answer = inbox->pop();
    if (!answer) return {};
    heard.insert(std::move(*answer));
  }
  std::vector<WeightAnswer> answers;
  for (const auto& [rank, text] : heard) {
    if (text == cluster::kRankIsLost) continue;
    std::optional<std::string>& problem =
        answers.emplace_back(wire::decode<WeightAnswer>(text)).problem;
    if (problem) problem = fmt::format("rank {}: {}", rank, *problem);
  }
  return answers;
}

WeightRanks::Hold WeightRanks::hold_for_recovery(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    if (Hold hold(mutex_, kHoldPoll); hold) return hold;
  }
  return {};
}

WeightRanks::Hold WeightRanks::hold_once_settled(const std::stop_token& stop) {
  for (;; sleep_unless_stopped(kHoldPoll, stop)) {
    Hold hold = hold_for_recovery(stop);
    if (!hold || leader_ == nullptr || leader_->is_settled()) return hold;
  }
}

void WeightRanks::serve(const WeightSet& weights) {
  served_ = weights;
  if (leader_ != nullptr) leader_->tell_late_ranks(wire::encode(weights));
}

void WeightRanks::catch_up(const std::vector<int64_t>& joined, const std::stop_token& stop) {
  if (served_.number > 0) ask(joined, LoadWeights{served_, /*must_succeed=*/true}, stop);
}

std::optional<std::string> WeightRanks::install_again(const api::ServedAdapter& adapter,
                                                      const std::vector<int64_t>& ranks,
                                                      const std::stop_token& stop) {
  return first_problem(
      ask(ranks, InstallAdapter{adapter.path, adapter.identity, adapter.slot}, stop));
}

std::optional<std::string> first_problem(const std::vector<WeightAnswer>& answers) {
  const auto found = std::ranges::find_if(
      answers, [](const WeightAnswer& answer) { return answer.problem.has_value(); });
  return found != answers.end() ? found->problem : std::nullopt;
}

}  // namespace shoal
