#include "bench/host/stand_in.h"

#include <unistd.h>

#include "base/arithmetic.h"
#include "cluster/control/handshake.h"

namespace shoal::bench {
namespace {

class TimedExecutor final : public Executor {
 public:
  explicit TimedExecutor(const StandIn& model) : model_(model) {}

  PendingStep launch(StepPlan plan) override {
    busy_until_ = model_.step_end_after(std::max(busy_until_, StandIn::Clock::now()));
    StepResult result{.id = plan.id};
    for (const StepRow& row : plan.rows) result.rows.push_back(draw(row));
    return [end = busy_until_, result = std::move(result)]() mutable {
      std::this_thread::sleep_until(end);
      return std::move(result);
    };
  }

 private:
  RowResult draw(const StepRow& row) const {
    RowResult result;
    if (!row.samples) return result;
    uint64_t bits = row.request->sampling.seed + row.length();
    const auto scored = [&]() -> TokenLogprob {
      bits = mix_bits(bits);
      return {model_.words[bits % model_.words.size()], -static_cast<float>(bits >> 40) / 0x1p21F};
    };
    PositionScores scores{scored()};
    result.tokens = {scores.chosen.token};
    if (const auto& logprobs = row.request->logprobs) {
      std::generate_n(std::back_inserter(scores.top), logprobs->top, scored);
      result.scores = {scores};
    }
    return result;
  }

  const StandIn& model_;
  StandIn::Clock::time_point busy_until_;
};

void run_rank(const StandIn& model, uint16_t leader_port, int64_t rank) {
  cluster::Member member({"127.0.0.1", leader_port}, model.rules, cluster::Seconds(60),
                         {true, rank, "stand-in"}, [](const cluster::Stop& /*stop*/) { _exit(0); });
  member.send(cluster::Ready{});
  TimedExecutor executor(model);
  cluster::StepReceiver receiver(model.bounds);
  cluster::run_steps(
      member, executor, receiver, true, [](const cluster::RankCall& /*call*/) {},
      [](const std::function<void()>& loop) { loop(); });
}

}  // namespace

StandIn make_stand_in(const Tokenizer& tokenizer, int64_t groups, StandIn::Clock::duration step,
                      const cluster::StepBounds& bounds) {
  StandIn model{groups, step, bounds};
  model.rules.secret = {cluster::random_secret(), "this process"};
  for (TokenId id = 0; id < tokenizer.size(); ++id) {
    if (!tokenizer.is_special(id) && tokenizer.decode({&id, 1}, false) == tokenizer.token_bytes(id))
      model.words.push_back(id);
  }
  return model;
}

void run_ranks(const StandIn& model, const Line& parent) {
  const auto leader_port = parent.receive().get<uint16_t>();
  for (int64_t rank = 0; rank < model.groups; ++rank) {
    std::thread(run_rank, std::cref(model), leader_port, rank).detach();
  }
  parent.send(true);
  parent.receive();
}

}  // namespace shoal::bench
