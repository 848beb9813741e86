#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "runtime/engine/fair_workers.h"
#include "runtime/scheduler/scheduler.h"
#include "text/grammar/matcher.h"

namespace shoal {

// Builds the masks of one group's steps on a thread of its own, while their forward passes run.
// Its methods are called by one thread at a time, and none waits for a mask.
//
// A step's masks have a bounded time. A request whose mask does not fit is late: its draw is
// discarded, and it is then paced. A paced request's masks are built apart from any step, and it
// gets a row only once its mask is ready, until they have been quick for a while.
class MaskBuilder {
 public:
  // `slow_workers` build the masks of paced requests, and call `on_paced_mask` after each.
  MaskBuilder(int64_t vocab, FairWorkers& slow_workers, std::function<void()> on_paced_mask);

  // All of a request's choices share one `queue`. The matcher has yet to take the `resumed` tokens.
  void add(RequestId id, std::shared_ptr<GrammarMatcher> matcher, FairWorkers::QueuePtr queue,
           std::span<const TokenId> resumed);
  // These two ignore a request that has no grammar.
  void take_tokens(RequestId id, std::span<const TokenId> drawn);
  void remove(RequestId id);

  // For the scheduler, before it plans a step.
  std::vector<LimitOutput> take_limits();
  // Marks the step's rows that draw under a grammar, and promises their masks.
  void order(StepPlan& step);
  // Starts on what was ordered for the steps up to this one. The tokens of those before it must
  // have been taken, unless no result will be.
  void start(StepId last = StepId{INT64_MAX});
  // The requests whose grammars failed. Their rows drew freely, so they must end before that
  // step's result is applied.
  std::vector<std::pair<RequestId, Error>> take_failures();
  // For the scheduler, before the result of the step that was started last.
  std::vector<DiscardDraws> take_late();
  // The steps that were ordered are lost. A launch that waits for their masks still gets some.
  void forget_steps();
  // Drops what a row drew after a draft past which its grammar leads nowhere. Its next step fails.
  void cut_at_dead_ends(StepResult& result);

 private:
  using MaskPtr = std::shared_ptr<const std::vector<MaskWord>>;

  struct Guide {
    std::shared_ptr<GrammarMatcher> matcher;
    FairWorkers::QueuePtr queue;
    std::vector<TokenId> drawn;  // Since its last mask.
    int64_t tokens = 0;
    // What its last mask took. The builder's thread alone uses it.
    std::shared_ptr<double> seconds = std::make_shared<double>();

    bool is_paced = false;
    MaskPtr ready;
    int quick_masks = 0;         // In a row, while it is paced.
    int quick_masks_needed = 0;  // More each time that it is late.
  };

  struct Row {
    RequestId id{};
    size_t index = 0;       // In its step.
    size_t first_mask = 0;  // In its order.
    std::vector<TokenId> drafts;
    // It has one of these two, unless its request has ended or it is late already.
    MaskPtr ready;
    std::shared_ptr<GrammarMatcher> matcher;
    std::vector<TokenId> drawn;
    std::shared_ptr<double> seconds;
    const void* siblings = nullptr;  // Equal for the choices of one request.
  };

  struct DeadEnd {
    StepId step{};
    size_t row = 0;
    size_t sound_draws = 0;
  };

  struct Order {
    StepId step{};
    std::vector<Row> rows;
    size_t mask_count = 0;
    std::promise<std::vector<MaskWord>> masks;
  };

  struct PacedMask {
    RequestId id{};
    MaskPtr mask;
    double seconds = 0;
  };

  void start(Order order);
  void pace(RequestId id, Guide& guide);
  void build_paced(RequestId id, GrammarMatcher& matcher, std::span<const TokenId> drawn);
  void serve(const std::stop_token& stop);
  std::vector<MaskWord> build(Order& order);
  bool build_row(StepId step, const Row& row, std::span<MaskWord> masks, double until);

  const int64_t words_;  // Of one mask.
  FairWorkers& slow_workers_;
  const std::function<void()> on_paced_mask_;
  std::map<RequestId, Guide> guides_;
  std::deque<Order> ordered_;
  std::vector<LimitOutput> limits_;

  std::mutex mutex_;
  std::condition_variable_any order_started_;
  std::deque<Order> started_;
  std::vector<std::pair<RequestId, Error>> failures_;
  std::vector<DiscardDraws> late_;
  std::vector<DeadEnd> dead_ends_;
  std::vector<PacedMask> paced_masks_;
  std::jthread thread_;
};

}  // namespace shoal
