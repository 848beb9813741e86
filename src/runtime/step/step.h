#pragma once

#include <algorithm>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "base/recurrent_state.h"
#include "base/token_mask.h"
#include "request/output.h"
#include "request/request.h"
#include "runtime/step/tier_orders.h"

namespace shoal {

// On one rank: a step runs while the next is queued behind it.
inline constexpr int64_t kMaxStepsInFlight = 2;

// Computes the next few positions of one request. Prefill and decode differ only in how many.
struct StepRow {
  std::shared_ptr<const Request> request;
  int32_t request_index = 0;
  int64_t first_position = 0;
  std::vector<TokenRef> tokens;
  std::vector<PageId> pages;  // Those after `kept_pages`, and enough for reach().
  bool samples = false;       // The row reaches the request's last token, and draws the next.
  // It draws under the step's masks, which then also answer for min_new_tokens.
  bool masked = false;
  // The prompt tokens to score, each from the logits of the position before it.
  int64_t first_scored = 0;
  int64_t scored = 0;
  RequestId owner{};  // Executors do not need it.

  // Drafts that follow a lone token. The row draws after each of them too, and its draws must lie
  // all before min_new_tokens or all after.
  std::vector<TokenId> drafts;
  // For a drafter: how many drafts it makes for the next step, and, if the row does not
  // sample, the token after the last of `tokens`.
  int64_t next_drafts = 0;
  TokenId following = 0;
  // If the model has window pages, one beside each of `pages`. Those that lie wholly before the
  // row's window may be the reserved page.
  std::vector<PageId> window_pages;
  // If the model has recurrent state: its span, and the checkpoints that the row writes. Each gets
  // the state at the end of a page whose last position is among the row's tokens and drafts.
  struct Save {
    int64_t page = 0;  // Among all of the request's.
    PageId checkpoint = kReservedPage;
  };
  StateSpan state;
  std::vector<Save> saves;

  int64_t block = 0;  // The positions after its last that a block drafter works on.
  // The request's first so many pages are as the last row with this request index left them, so a
  // row's size does not follow its context. They lie before its first position and its window.
  int64_t kept_pages = 0;

  int64_t page_count() const { return kept_pages + std::ssize(pages); }
  int64_t length() const { return first_position + std::ssize(tokens); }
  int64_t token_rows() const { return std::ssize(tokens) + std::ssize(drafts); }
  int64_t draws() const { return samples ? 1 + std::ssize(drafts) : 0; }
  // The step may write to any position before this.
  int64_t reach() const { return first_position + token_rows() + std::max(next_drafts - 1, block); }
};

// What other attention groups must know of a group's step, to size what they exchange with it.
struct StepSize {
  int64_t tokens = 0;
  int64_t logit_rows = 0;
  bool decodes = true;        // Every row feeds one token and any drafts, and draws after each.
  int64_t drafts = 0;         // Among the tokens.
  int64_t drafting_rows = 0;  // Those with next_drafts,
  int64_t draft_passes = 0;   // and the most that one has.
  int64_t loads = 0;          // These two are as in its TierOrders.
  bool confirms = false;
  int64_t context = 0;  // The positions before its rows, all together.
};

struct LayerPlacement {
  int64_t layer = 0;
  std::vector<int32_t> experts;  // In each slot of the replica.
};

// What a replica's ranks do together once a step is computed, in this order.
struct ExpertOrders {
  bool report_load = false;
  std::vector<LayerPlacement> moves;
};

// A step with no rows still runs, because a rank's experts serve other ranks.
// A row may read pages that an earlier row of the same step writes, but not such window pages or
// checkpoints.
struct StepPlan {
  StepId id{};
  std::vector<StepRow> rows;
  std::vector<RequestId> started;  // Those that leave the queue for the first time.
  // [masked rows' draws, mask_words(vocab)], in order; valid only if some row is masked. A mask
  // depends on the step before, so it is awaited between queuing the forward pass and sampling.
  std::shared_future<std::vector<MaskWord>> masks;
  std::vector<StepSize> groups;  // Of every group in the replica, or empty if there is only one.
  ExpertOrders experts;
  TierOrders tiers;

  bool is_idle() const { return rows.empty() && tiers.empty(); }
  StepSize size() const {
    StepSize size{.loads = tiers.loads.size(), .confirms = tiers.confirms};
    for (const StepRow& row : rows) {
      size.tokens += row.token_rows();
      size.context += row.first_position;
      size.logit_rows += row.scored + row.draws();
      size.decodes &= row.tokens.size() == 1 && row.samples && row.scored == 0;
      size.drafts += std::ssize(row.drafts);
      size.drafting_rows += row.next_drafts > 0 ? 1 : 0;
      size.draft_passes = std::max(size.draft_passes, row.next_drafts);
    }
    return size;
  }
  std::vector<StepSize> sizes() const { return groups.empty() ? std::vector{size()} : groups; }
};

struct RowResult {
  std::vector<TokenId> tokens;  // Its draws, up to the first that differs from its draft.
  std::vector<PositionScores> scores;
  std::vector<PositionScores> prompt_scores;
  bool non_finite = false;  // The logits held NaN or infinity, so the rest means nothing.
  std::vector<TokenId> next_drafts;
  std::vector<int32_t> experts;  // See Output.
};

struct StepResult {
  StepId id{};
  std::vector<RowResult> rows;  // In the plan's order.
  bool was_halved = false;
  // If asked for, from a stage's first rank: [layers, slots] tokens since the last report.
  std::vector<int32_t> slot_tokens;
  std::vector<DiskReport> disk;  // From any of the group's ranks. An idle step brings none.
};

// A step will never finish, because its replica has lost a rank. Nor will those launched behind it.
struct StepLost : std::exception {};

// Blocks until its step is done, or throws StepLost. It may be called on another thread than
// Executor::launch.
using PendingStep = std::function<StepResult()>;

// Runs steps in the order given.
class Executor {
 public:
  virtual ~Executor() = default;
  // A rank takes at most kMaxStepsInFlight steps that are not yet collected. On a CPU the work is
  // done in this call; on a GPU it is only queued. Either way the call waits for the plan's masks.
  virtual PendingStep launch(StepPlan plan) = 0;
};

}  // namespace shoal
