#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "base/token_mask.h"
#include "request/output.h"
#include "request/request.h"

namespace shoal {

// One step runs while the next is queued behind it.
inline constexpr int64_t kMaxStepsInFlight = 2;

// Computes the next few positions of one request. Prefill and decode differ only in how many.
struct StepRow {
  std::shared_ptr<const Request> request;
  int32_t seat = 0;
  int64_t first_position = 0;
  std::vector<TokenRef> tokens;
  std::vector<PageId> pages;  // Enough for every position up to the last of `tokens`.
  bool samples = false;       // The row reaches the request's last token, and draws the next.
  // It draws under one of the step's masks, which then also answers for min_new_tokens.
  bool masked = false;
  // The prompt tokens to score, each from the logits of the position before it.
  int64_t first_scored = 0;
  int64_t scored = 0;
  RequestId owner{};  // Executors do not need it.

  int64_t length() const { return first_position + std::ssize(tokens); }
};

// What other attention groups must know of a group's step, to size what they exchange with it.
struct StepSize {
  int64_t tokens = 0;
  int64_t logit_rows = 0;
  bool decodes = true;  // Every row feeds one token and draws the next.
};

// A step with no rows still runs, because a rank's experts serve other ranks.
// A row may read pages that an earlier row of the same step writes.
struct StepPlan {
  StepId id{};
  std::vector<StepRow> rows;
  std::vector<RequestId> started;  // Those that leave the queue for the first time.
  // [masked rows, mask_words(vocab)], in the rows' order; valid only if some row is masked. A mask
  // depends on the step before, so it is awaited between queuing the forward pass and sampling.
  std::shared_future<std::vector<MaskWord>> masks;
  std::vector<StepSize> groups;  // Of every group in the replica, or empty if there is only one.

  StepSize size() const {
    StepSize size;
    for (const StepRow& row : rows) {
      size.tokens += std::ssize(row.tokens);
      size.logit_rows += row.scored + (row.samples ? 1 : 0);
      size.decodes &= row.tokens.size() == 1 && row.samples && row.scored == 0;
    }
    return size;
  }
};

struct RowResult {
  std::vector<TokenId> tokens;  // Those accepted: one if the row samples, else none.
  std::vector<PositionScores> scores;
  std::vector<PositionScores> prompt_scores;
  bool non_finite = false;  // The logits held NaN or infinity, so the rest means nothing.
};

struct StepResult {
  StepId id{};
  std::vector<RowResult> rows;  // In the plan's order.
};

// Blocks until its step is done. It may be called on another thread than Executor::launch.
using PendingStep = std::function<StepResult()>;

// Runs steps in the order given.
class Executor {
 public:
  virtual ~Executor() = default;
  // At most kMaxStepsInFlight steps may be launched and not yet collected. On a CPU the work is
  // done in this call; on a GPU it is only queued. Either way the call waits for the plan's masks.
  virtual PendingStep launch(StepPlan plan) = 0;
};

}  // namespace shoal
