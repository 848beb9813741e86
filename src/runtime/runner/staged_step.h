#pragma once

#include <vector>

#include "compute/ops/device.h"
#include "model/layers/pass.h"
#include "model/plan/buffers.h"
#include "runtime/step/page_tables.h"
#include "runtime/step/step.h"

namespace shoal {

// Names a decode graph. The default names none.
struct Bucket {
  bool verifies = false;  // Its sequences may have drafts.
  int64_t rows = 0;       // Of tokens.

  auto operator<=>(const Bucket&) const = default;
};

// How a step's token rows fall into runs.
struct RunCuts {
  // Above 0, the step is padded to twice this many tokens, and no run spans the middle.
  int64_t half = 0;
  std::vector<int64_t> rows;  // Rising. No run spans one of these either.
  std::vector<Range> own;     // If there are any, this rank attends only for these rows.
  bool allows_long = true;    // See StepLimits::long_row_tokens.
  bool borrows = false;       // See Borrowing.
};

StepToken step_token(const StepRow& row, TokenRef token, int64_t position, int64_t page_size);

// A StepPlan written out as the arrays that kernels read, and their answers read back.
//
// Logit rows are numbered with the sampling rows first, then the scored prompt positions. They are
// computed in tiles of limits.logit_rows.
class StagedStep {
 public:
  // `host` is this step's own copy of the arrays. With a bucket, the plan must be a decode that
  // fits in it, and is padded to it.
  StagedStep(StepPlan plan, Bucket bucket, RunCuts cuts, const StepLimits& limits,
             PageTables& page_tables, const StepArrays& host, const StepArrays& device);

  const StepPlan& plan() const { return plan_; }
  Bucket bucket() const { return bucket_; }
  const StepArrays& host() const { return host_; }
  View<const StepToken, 1> tokens() const { return device_.tokens.rows(0, tokens_); }
  // The second half's count their tokens from the middle.
  std::span<const AttentionRun> runs(int half) const { return runs_[half]; }
  const Borrowing* borrowing() const { return cuts_.borrows ? &borrowing_ : nullptr; }
  int64_t sampling_rows() const { return sampling_rows_; }
  int64_t logit_rows() const { return std::ssize(first_query_) - 1; }
  int64_t first_row_with_logits() const;  // Among the token rows. The last, if none has any.
  // The log-probability queries of logit rows from `row` on start here.
  int64_t first_query(int64_t row) const { return first_query_[row]; }
  int64_t top_logprobs() const { return top_logprobs_; }

  void upload(Device& device) const;
  void upload_masks(Device& device) const;  // Waits for them, if any row is masked.
  void download(Device& device) const;
  // Once the download has finished.
  StepResult result() const;

 private:
  void add_row(const StepRow& row, std::span<const PageId> page_table);
  void add_window_pages(const StepRow& row, Range pages);
  void add_saves(const StepRow& row, Range pages);
  void add_padding_row();
  void widen_run();
  int64_t cut_after(int64_t token_row) const;
  bool is_long(int64_t tokens) const {
    return cuts_.allows_long && tokens >= limits_.long_row_tokens;
  }
  void renumber_pages();
  void add_sequence(Sequence sequence);
  void add_sampling_rows(const StepRow& row, int64_t first_page);
  void add_logit_row(int64_t token_row, const LogprobParams* params, TokenRef chosen);
  PositionScores scores_at(int64_t logit_row, TokenId chosen, const LogprobParams& params) const;

  StepPlan plan_;
  Bucket bucket_;
  RunCuts cuts_;
  const StepLimits& limits_;
  const StepArrays& host_;
  const StepArrays& device_;
  std::array<std::vector<AttentionRun>, 2> runs_;
  std::vector<AttentionRun> borrowed_runs_;
  Borrowing borrowing_;
  std::vector<int64_t> first_query_{0};
  int64_t tokens_ = 0;
  int64_t sequences_ = 0;
  int64_t pages_ = 0;
  int64_t sampling_rows_ = 0;
  int64_t biases_ = 0;
  int64_t masks_ = 0;
  int64_t top_logprobs_ = 0;
};

}  // namespace shoal
