#pragma once

#include <array>
#include <deque>
#include <map>
#include <set>

#include "compute/ops/recurrent_ops.h"
#include "runtime/scheduler/scheduler.h"
#include "runtime/step/page_tables.h"

namespace shoal {

// A model whose every answer depends on the whole prefix. Each KV slot holds a hash of the tokens
// up to it, and is read back through the step's page tables, so a wrong page, an early release or
// a false cache hit changes the tokens. Its MTP layer checks each of its own slots against the next
// token, and drafts the true continuation with about one token in four wrong.
//
// kBadToken's embedding is NaN. As in a kernel that masks by multiplying, that spoils every slot
// of its row, earlier ones too, and every row that reads one of them.
//
// With a window, a row's first hash continues from a state in a window page, and its answers depend
// on the window's slots too. All rows of a step read those before any writes.
//
// With recurrent state, its answers depend on a hash of the prefix that only slots and checkpoints
// carry, in rings as short as the real ops'. These too are read before any row writes.
class HashModel {
 public:
  static constexpr TokenId kVocab = 5;  // Small, so that outputs often repeat other prompts.
  static constexpr TokenId kBadToken = 9999;
  static constexpr int64_t kKeptStates = 8;
  static constexpr int64_t kMostDraftsWithWindow = kKeptStates - 2;

  explicit HashModel(const SchedulerOptions& options)
      : page_size_(options.page_size),
        window_tokens_(options.window_tokens),
        mtp_(options.drafts.mtp()),
        slots_((options.pages + 1) * page_size_),
        window_slots_((options.window_pages + 1) * page_size_),
        states_((options.window_pages + 1) * kKeptStates),
        recurrences_(options.recurrent ? options.max_running + 1 : 0),
        checkpoints_(options.checkpoints + 1),
        host_pages_(options.host.pages + 1, std::vector<Slot>(page_size_)),
        host_windows_(options.host.window_pages + 1, {std::vector<Slot>(page_size_)}),
        host_checkpoints_(options.host.checkpoints + 1),
        disk_ranks_(options.disk.ranks) {}
  // The row of `unmasked` draws other tokens than it should.
  StepResult run(const StepPlan& step, std::optional<RequestId> unmasked = {});
  void spoil(const StepPlan& step);  // All that it would write gets wrong values.
  void copy_page(HashModel& source, PageId from, PageId into);
  void copy_window_page(HashModel& source, PageId from, PageId into);
  void copy_recurrence(const HashModel& source, PageId from, PageId into);
  void draft_bad_tokens() { drafts_bad_tokens_ = true; }  // Now and then.

  // The disk finishes an order in about one step of this many, and no sooner than it must.
  void slow_disk_down(uint64_t steps) { disk_steps_ = steps; }
  void lose_reports() { late_reports_.clear(); }
  void damage_file(uint64_t which);  // It is still found, but cannot be read.
  int64_t files() const { return std::ssize(files_); }
  void take_files_of(const HashModel& other) { files_ = other.files_; }

  // What a request must give, computed with no scheduler.
  static Output expected(const Request& request);

 private:
  struct Slot {
    uint64_t hash = 0;
    TokenId token = -1;
    TokenId next_token = -1;  // As the MTP layer saw it.
    bool is_nan = false;
  };

  // A hash of some positions' slots, in order.
  struct Digest {
    uint64_t hash = 0;
    bool is_nan = false;

    void add(const Slot& slot) { *this = {mix_bits(hash + slot.hash), is_nan || slot.is_nan}; }
  };

  // What a checkpoint holds.
  struct Carried {
    Digest state;
    std::array<Slot, kConvTaps - 1> inputs;  // The oldest first.
  };

  // What one of the scheduler's slots holds.
  struct Recurrence {
    Digest settled{.hash = 1};
    std::array<Slot, kLoggedPositions> log;
    std::array<Slot, kRecentInputs> inputs;
  };

  // Of the positions before a row's first.
  struct WindowRead {
    std::vector<Slot> slots;
    std::optional<uint64_t> state;
  };

  struct StateRead {
    Carried carried;
    Digest settled;  // Before the row's `to`, if that is not past its first position.
  };

  struct WindowPage {
    std::vector<Slot> slots;
    std::array<uint64_t, kKeptStates> states{};
  };

  using FileName = std::tuple<std::string, std::vector<TokenId>, size_t>;  // And File's index.
  using File = std::variant<std::vector<Slot>, WindowPage, Carried, std::monostate>;

  void take_disk_orders(const TierOrders& orders);
  std::vector<DiskReport> work_on_disk(StepId step);
  DiskReport carry_out(const DiskOrder& order);
  void copy(const PageCopies& copies, bool loads);
  void spoil(const TierOrders& orders);
  Slot& slot_at(const StepRow& row, int64_t position);
  Slot& window_slot_at(const StepRow& row, int64_t position);
  uint64_t& state_at(const StepRow& row, int64_t position);
  WindowRead read_window(const StepRow& row);
  StateRead read_state(const StepRow& row) const;
  Digest error_of(const Carried& carried, const StepRow& row);
  void write_state(const StepRow& row, StateRead read);
  RowResult run(const StepRow& row, const WindowRead& window, Digest error, bool is_unmasked);
  void run_mtp(const StepRow& row, RowResult& out);

  int64_t page_size_;
  int64_t window_tokens_;
  bool mtp_;
  bool drafts_bad_tokens_ = false;
  std::vector<Slot> slots_;
  std::vector<Slot> window_slots_;
  std::vector<uint64_t> states_;
  std::vector<Recurrence> recurrences_;
  std::vector<Carried> checkpoints_;
  std::vector<std::vector<Slot>> host_pages_;
  std::vector<WindowPage> host_windows_;
  std::vector<Carried> host_checkpoints_;
  int64_t disk_ranks_;
  uint64_t disk_steps_ = 1;
  std::deque<DiskOrder> disk_orders_;
  std::vector<DiskReport> late_reports_;  // Of the other ranks.
  std::map<FileName, File> files_;
  std::map<int32_t, TokenId> last_sampled_;
};

// Its prompt counts up from `first`.
Request counting(int64_t length, int64_t max_new_tokens, TokenId first = 0);
// Shares the first `common` tokens of counting(), and makes one more.
Request branching(int64_t common, int64_t length, TokenId tail);
Request with_priority(int64_t priority, Request request);

// A scheduler in front of a HashModel, with the test in charge of time. It checks every step
// against the limits, and that no page in use by a step in flight is written by a stranger.
class Simulation {
 public:
  explicit Simulation(const SchedulerOptions& options);

  RequestId submit(Request request, DisaggregationRole role = DisaggregationRole::kNone);
  void cancel(RequestId id);
  void flush_cache();
  const StepPlan* launch_step(const DraftBudget& terms = {});  // Null if the scheduler has none.
  // The oldest one. The mask of `late` was not ready for it.
  void finish_step(std::optional<RequestId> late = {});
  void lose_steps();
  // The model then runs a step when it is launched, far ahead of its result. Otherwise it is the
  // last stage.
  void be_first_stage() { is_first_stage_ = true; }
  void limit_output(RequestId id, std::optional<int64_t> tokens);
  void run_until_idle();
  Output run_alone(const Request& request);  // And checks its tokens.
  void apply(Event event);
  std::vector<PinnedPages> take_pinned() { return scheduler_.take_pinned(); }
  HashModel& model() { return model_; }

  SchedulerLoad load() const { return scheduler_.load(); }
  int64_t free_pages() const { return options_.pages - load().held_pages; }
  const Output& output(RequestId id) { return outputs_[id]; }
  int64_t computed_positions() const { return computed_positions_; }
  int64_t listed_pages() const { return listed_pages_; }  // By all rows, as they were planned.
  const std::vector<RequestId>& start_order() const { return start_order_; }

 private:
  void check(const StepPlan& step) const;
  void check_window(const StepPlan& step, const StepRow& row) const;
  void check_saves(const StepPlan& step, const StepRow& row) const;

  SchedulerOptions options_;
  Scheduler scheduler_;
  HashModel model_;
  PageTables page_tables_;  // The model's rows list all of their pages.
  std::deque<StepPlan> in_flight_;
  bool is_first_stage_ = false;
  std::deque<StepResult> early_results_;
  std::map<RequestId, Output> outputs_;
  std::set<RequestId> cancelled_;
  std::map<RequestId, std::optional<int64_t>> limits_;
  std::vector<RequestId> start_order_;
  int64_t next_id_ = 0;
  int64_t computed_positions_ = 0;
  int64_t listed_pages_ = 0;
};

}  // namespace shoal
