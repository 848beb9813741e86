#pragma once

#include <deque>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>
#include <variant>

#include "base/range.h"
#include "runtime/cache/host_tier.h"
#include "runtime/cache/page_pool.h"
#include "runtime/cache/window_pool.h"
#include "runtime/scheduler/draft_proposer.h"
#include "runtime/step/kv_transfer.h"
#include "runtime/step/step.h"

namespace shoal {

struct DiskTierOptions {
  int64_t ranks = 0;        // That report on each order. 0: there is no such tier.
  int64_t least_pages = 1;  // Fewer are computed sooner than they are fetched.
};

struct SchedulerOptions {
  int64_t pages = 0;
  int64_t page_size = 0;
  int64_t max_running = 0;
  int64_t prefill_tokens = 0;  // In one step. Decode rows come on top.
  bool prefix_cache = true;
  bool caches_only_received = false;  // No page that is computed here joins that cache.
  // A request is admitted only if every running one could still grow by this many tokens.
  // More means fewer preemptions and smaller batches.
  int64_t headroom_tokens = 256;
  // Above 1, the next request is the one with the longest cached prefix among this many at the
  // head of the queue, all of one priority. None is overtaken more often than this.
  int64_t lookahead = 1;
  // A waiting request takes the place of running ones whose priority is lower by more than this.
  std::optional<uint64_t> preemption_margin;
  DraftOptions drafts;
  // A row reads the window pages of this many positions before its first. 0: the model has none.
  int64_t window_tokens = 0;
  int64_t window_pages = 0;  // At least least_window_pages().
  bool recurrent = false;    // See base/recurrent_state.h.
  int64_t checkpoints = 0;
  HostTierOptions host;
  DiskTierOptions disk;  // It needs a host tier.
  // Of a pipeline. Only the last knows a token that the host has not read, so with several no row
  // refers to one.
  int64_t stages = 1;

  int64_t steps_in_flight() const { return stages > 1 ? stages : kMaxStepsInFlight; }
};

// A request's part in disaggregation. Either way, pages are pinned to the transfer until Unpinned.
enum class DisaggregationRole {
  kNone,
  kSends,  // Its prompt's pages are pinned as their steps finish.
  // They are pinned, empty but for a hit, and it waits for Received. Its window and its slot come
  // with them, so a hit needs only full pages.
  kReceives,
};

// The request must fit in the pool by itself.
struct Submit {
  RequestId id{};
  std::shared_ptr<const Request> request;
  DisaggregationRole role = DisaggregationRole::kNone;
};

// A request's next pages.
struct PinnedPages {
  RequestId id{};
  PageLists pages;
};

// The pinned pages now hold the prompt. `first` is what computing it gave.
struct Received {
  RequestId id{};
  Output first;
};

// Ends all of a request's pins, whether or not the request has ended.
struct Unpinned {
  RequestId id{};
};

// Ends a request in any state, with no further Output. An unknown id is ignored.
struct Cancel {
  RequestId id{};
};

// From the next plan on, the request's output grows to no more than this. It keeps its place and
// its pages meanwhile. An unknown id is ignored.
struct LimitOutput {
  RequestId id{};
  std::optional<int64_t> tokens;
};

// What the request draws in the oldest step in flight does not count, and will be drawn again.
struct DiscardDraws {
  RequestId id{};
};

// No step in flight will finish, and whatever they were to write may hold anything. Reports on disk
// orders may be lost too, even if there is no such step.
struct LoseSteps {};

// From now on, the time to bring a page up from each tier to the next, over that to compute it.
struct LoadPrices {
  double host = 0;
  double disk = 0;
};

// Allowed only while no request is waiting or running.
struct FlushCache {};

// Step results must come in the order in which the steps were planned.
using Event = std::variant<Submit, Cancel, FlushCache, StepResult, Received, Unpinned, LimitOutput,
                           DiscardDraws, LoseSteps, LoadPrices>;
using Effects = std::vector<std::pair<RequestId, Output>>;

struct SchedulerLoad {
  int64_t waiting = 0;
  int64_t running = 0;
  int64_t steps_in_flight = 0;
  int64_t pages = 0;
  int64_t held_pages = 0;
  int64_t cached_pages = 0;
  int64_t waiting_tokens = 0;
  int64_t window_pages = 0;
  int64_t held_window_pages = 0;
  int64_t evictable_window_pages = 0;
  int64_t slots = 0;  // 0 if the model has no recurrent state.
  int64_t held_slots = 0;
  int64_t checkpoints = 0;
  int64_t held_checkpoints = 0;
  int64_t evictable_checkpoints = 0;
  int64_t host_pages = 0;
  int64_t held_host_pages = 0;
  int64_t cached_host_pages = 0;

  // Totals since the start. The last three count each request once, when it first runs.
  DraftCounts drafts;
  int64_t preemptions = 0;
  int64_t recovered = 0;  // Requests whose logits were not finite, until they ran in isolation.
  int64_t evicted_pages = 0;
  int64_t stored_pages = 0;   // Full pages, to the host tier,
  int64_t loaded_pages = 0;   // and from it.
  int64_t written_pages = 0;  // To the disk tier,
  int64_t read_pages = 0;     // and from it.
  int64_t disk_failures = 0;
  int64_t generated_tokens = 0;
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t unsaved_tokens = 0;  // Found in the prefix tree, but past the last state saved there.

  // The share of each pool that requests hold. None waits for a checkpoint.
  double full_usage() const;
  double window_usage() const;
  double slot_usage() const;
  double fullest_usage() const { return std::max({full_usage(), window_usage(), slot_usage()}); }
};

// Decides what each step computes. A deterministic state machine with no clock, thread or tensor.
//
// Steps run in order, so a page joins the prefix cache as soon as the step that fills it is
// planned. A page or a request index returns to the pool only when no step in flight and no pin
// refers to it.
//
// A request fails only if its logits are not finite twice, the second time in isolation.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerOptions& options);

  void apply(Event event, Effects& effects);
  // The next step, unless there is nothing to compute, as many are unfinished as may be, or it
  // awaits results.
  std::optional<StepPlan> plan(const DraftBudget& terms = {});
  // Drafts follow tokens that the host has read, so no step is planned behind one that has them.
  bool awaits_results(const DraftBudget& terms) const;
  // Those that events and plans have made since the last call.
  std::vector<PinnedPages> take_pinned() { return std::exchange(newly_pinned_, {}); }
  SchedulerLoad load() const;
  // The one whose result comes next.
  StepId oldest_step() const { return StepId{steps_planned_ - std::ssize(in_flight_)}; }

 private:
  // So many requests at the head of the queue have a say in what is saved and what is evicted.
  static constexpr int64_t kWatchedRequests = 128;
  // A chat template may write a text's last few tokens otherwise once the turn is history.
  static constexpr int64_t kRewrittenTokens = 8;

  // Orders requests by falling priority, then by arrival.
  struct Place {
    int64_t priority = 0;
    RequestId id{};

    bool operator<(const Place& other) const {
      return priority != other.priority ? priority > other.priority : id < other.id;
    }
  };

  // Why a checkpoint is saved.
  enum class SaveReason { kLatest, kPromptEnd, kBranch, kAwaitedBranch };

  // A running request's recurrent state. Places on its path are counted in pages before them.
  struct HeldState {
    struct Unnamed {
      PageId checkpoint = kReservedPage;
      SaveReason reason = SaveReason::kLatest;
    };

    int64_t settled = 0;
    PageId hit = kReservedPage;          // Held until its first row.
    std::map<int64_t, Unnamed> unnamed;  // Held until their pages are in the tree.
    int64_t last_saved = 0;
    int64_t last_branch = 0;  // Or its hit.
    int64_t last_shared = 0;
    std::vector<int64_t> outdated;  // Checkpoints that a later one of its own makes needless.
  };

  struct ScheduledRequest {
    RequestId id{};
    std::shared_ptr<const Request> request;
    DisaggregationRole role = DisaggregationRole::kNone;
    std::vector<TokenId> tokens;  // The prompt, then the output so far.
    std::vector<PositionScores> prompt_scores;
    int64_t next_scored = 0;  // The first prompt token whose score is not yet known.
    std::optional<int64_t> cached_tokens;
    TierTokens tier_tokens;
    int64_t preemptions = 0;
    DraftProposer proposer;
    DraftCounts draft_counts;
    bool isolated = false;  // It shares no page and checks no draft.
    bool on_trial = false;  // It has given no output since it was isolated.
    int64_t pages_pinned = 0;
    bool pages_void = false;  // It took back pages that it had pinned.
    std::optional<int64_t> output_limit;
    int64_t pages_matched = 0;  // Those of its match that it can reuse, or did.

    // While it waits:
    PrefixMatch match;
    // No hit ends after pages_matched and within so many pages, as of that count of refills.
    int64_t pages_searched = 0;
    int64_t refills_seen = 0;
    int64_t overtaken = 0;
    Range from_disk;  // The pages of its `host_path` that were read for it.

    // While it runs:
    StepId first_step{};
    int32_t request_index = 0;
    std::vector<PageId> pages;
    HeldWindow window;
    HeldState state;
    int64_t pages_to_branch = 0;  // Its whole match, with or without a window or a checkpoint.
    int64_t pages_in_tree = 0;
    int64_t pages_listed = 0;  // Those that its rows have given the executor, and are unchanged.
    int64_t planned = 0;       // Positions in the cache, once the steps in flight have finished.
    int64_t unread = 0;        // Tokens that those steps draw.
    std::optional<StepId> last_step;
    std::vector<PageId> host_path;  // The copies of its first pages, which it holds.
    int64_t pages_to_load = 0;      // Where its hit on the host ends.
    int64_t pages_received = 0;     // Or found in their place.

    bool receives() const { return role == DisaggregationRole::kReceives; }
    bool is_loading() const { return pages_in_tree < pages_to_load; }
    bool is_past_prompt() const { return planned >= std::ssize(request->prompt); }
    Place place() const { return {request->priority, id}; }
    int64_t length() const { return std::ssize(tokens) + unread; }
    int64_t final_length() const;
    int64_t allowed_length() const;  // For now.
    // The last token is drawn, but never fed back.
    int64_t positions_to_plan() const;
    int64_t room_for_drafts(int64_t sure_length) const;
  };

  using Requests = std::map<Place, ScheduledRequest>;

  struct RowOwner {
    Place place;
    int64_t preemptions = 0;   // A row planned before a preemption is void.
    bool reaches_end = false;  // Not a middle chunk of a prefill.
    int64_t first_position = 0;
    int64_t end = 0;
    int64_t drafts = 0;
    bool discards_draws = false;
    bool is_void = false;  // It follows a discarded draw.
  };

  struct StepInFlight {
    StepId id{};
    std::vector<RowOwner> owners;
    std::vector<PageId> written_pages;
    std::vector<PageCopy> stores;  // Of full pages.
    std::vector<std::vector<PageId>> pages_to_release;
    std::vector<PageId> window_pages_to_release;
    std::vector<int32_t> indices_to_release;
    bool speculates = false;  // It checks drafts or makes them.
  };

  struct DiskWork {
    DiskOrder order;
    Place owner;
    int64_t after_steps = 0;  // So many must have finished before it is sent.
    bool is_sent = false;
    int64_t reports_owed = 0;
    int64_t pages = INT64_MAX;  // These two are the least of its reports'.
    bool is_whole = true;
    std::map<int64_t, int64_t> written;  // The most of any rank with each share.
  };

  void handle(Submit& submit, Effects& effects);
  void handle(const Cancel& cancel, Effects& effects);
  void handle(FlushCache flush, Effects& effects);
  void handle(StepResult& result, Effects& effects);
  void release_held(const StepInFlight& step);
  ScheduledRequest* still_running(const RowOwner& owner);
  void take_row(ScheduledRequest& job, const RowOwner& owner, RowResult& row, Effects& effects);

  void isolate(ScheduledRequest& job);
  void end_trial(ScheduledRequest& job);

  void handle(const LimitOutput& limit, Effects& effects);
  void handle(const DiscardDraws& discard, Effects& effects);
  void rewind(ScheduledRequest& job);

  void handle(LoseSteps lose, Effects& effects);

  void add_drafts(StepPlan& step, const DraftBudget& terms);
  void keep_drafts(ScheduledRequest& job, const RowOwner& owner, RowResult& row);

  void handle(Received& received, Effects& effects);
  void handle(const Unpinned& unpinned, Effects& effects);
  void prepare_to_receive(ScheduledRequest& job, StepPlan& step);
  void await_pages(ScheduledRequest& job);
  void pin(ScheduledRequest& job, int64_t pages);
  void void_pinned(ScheduledRequest& job);
  bool void_pins_that_block();

  bool has_windows() const { return options_.window_tokens > 0; }
  int64_t window_start(int64_t position) const;
  int64_t window_claim(const ScheduledRequest& job) const;
  bool has_window_after(std::span<const PageId> pages, const SidePool& windows) const;
  std::vector<PageId> window_of_hit(const ScheduledRequest& job) const;
  bool open_window(ScheduledRequest& job, StepId step);
  int64_t window_reach(const ScheduledRequest& job) const;
  void add_window_pages(ScheduledRequest& job, StepRow& row, StepId step);
  void slide_window(ScheduledRequest& job, const RowOwner& owner, StepId step);
  void close_window(ScheduledRequest& job);
  void cache_window_pages(const ScheduledRequest& job, int64_t end, bool stops);

  PageId checkpoint_of_hit(const ScheduledRequest& job) const;
  void open_state(ScheduledRequest& job);
  void add_state(ScheduledRequest& job, StepRow& row, StepId step);
  void add_saves(ScheduledRequest& job, StepRow& row, int64_t first, StepId step);
  std::map<int64_t, SaveReason> places_to_save(const ScheduledRequest& job, int64_t first,
                                               int64_t end) const;
  std::set<int64_t> awaited_branches(const ScheduledRequest& job, int64_t first, int64_t end) const;
  void cache_checkpoints(ScheduledRequest& job);
  void demote_outdated(ScheduledRequest& job, int64_t latest);
  void close_state(ScheduledRequest& job);

  bool has_host_tier() const { return options_.host.pages > 0; }
  void follow_host_path(ScheduledRequest& job, int64_t most);
  int64_t pages_to_store(const ScheduledRequest& job) const;
  void store_pages(ScheduledRequest& job, int64_t end);
  void store_beside(const ScheduledRequest& job, const SidePool& device, SidePool& host,
                    std::vector<PageCopy>& stores) const;
  void leave_host(ScheduledRequest& job);
  int64_t longest_on_host(const ScheduledRequest& job) const;
  TierTokens extend_hit_from_host(ScheduledRequest& job, StepPlan& step);
  bool load_window(ScheduledRequest& job, int64_t hit, StepPlan& step);
  void load_checkpoint(ScheduledRequest& job, int64_t hit, StepPlan& step);
  void load_pages(ScheduledRequest& job, StepPlan& step);
  bool reads_loads(const ScheduledRequest& job, const StepPlan& step) const;
  bool overwrites_stores(const StepPlan& step) const;
  void handle(LoadPrices prices, Effects& /*effects*/) { prices_ = prices; }
  void forget_on_host(const ScheduledRequest& job, int64_t first);
  void lose_stores();

  bool writes_back() const { return has_host_tier() && options_.host.policy == WritePolicy::kBack; }
  void write_back();
  int64_t pages_soon_taken();
  bool clean(PageId page);
  bool go_on_cleaning();
  void stop_cleaning();

  bool has_disk_tier() const { return options_.disk.ranks > 0; }
  DiskWork& order_disk(DiskOrder::Kind kind, const ScheduledRequest& job, int64_t pages);
  void send_disk_orders(StepPlan& step);
  void take_disk_reports(std::span<const DiskReport> reports);
  void release_disk_pages(const DiskOrder& order);
  void abandon_disk_orders();
  void drop_unsent_writes();
  bool begin_fetch(ScheduledRequest& job);
  int64_t least_disk_hit(const ScheduledRequest& job) const;
  bool begin_read(ScheduledRequest& job, int64_t hit);
  void take_read(ScheduledRequest& job, const DiskWork& read);
  void end_fetch(Requests::iterator fetching);
  void write_path(const ScheduledRequest& job);

  bool has_stages() const { return options_.stages > 1; }
  int64_t decode_budget() const;
  int64_t prefill_budget() const;

  void protect_coming_hits();
  void make_room_for_urgent_jobs();
  bool grow(ScheduledRequest& job);
  Requests::iterator choose_next();
  ScheduledRequest* admit_next(int64_t& headroom_pages, StepPlan& step);
  int64_t reusable_pages(const ScheduledRequest& job) const;
  int64_t match_prefix(ScheduledRequest& job);
  void follow_tree(const PagePool& tree, const ScheduledRequest& job, std::vector<PageId>& path,
                   int64_t most) const;
  bool can_resume_after(std::span<const PageId> pages, const SidePool& windows,
                        const SidePool& checkpoints) const;
  PageId attach(SidePool& side, PageId full, PageId page);
  int64_t pages_to_admit(ScheduledRequest& job);
  void add_row(ScheduledRequest& job, int64_t count, StepPlan& step);
  PageId take_page();
  void forget_page(PageId page);
  void share_full_pages(ScheduledRequest& job);
  void preempt_last();
  void requeue(Place place);
  void enqueue(ScheduledRequest job);
  ScheduledRequest dequeue(Requests::iterator waiting);
  void vacate(ScheduledRequest& job);
  void release_after_last_step(const ScheduledRequest& job, std::vector<PageId> pages,
                               std::optional<int32_t> request_index);
  void release_index(int32_t request_index);

  bool shares_pages(const ScheduledRequest& job) const {
    return options_.prefix_cache && !job.isolated;
  }
  // The most of its pages that may be in the tree.
  int64_t shareable_pages(const ScheduledRequest& job) const;
  bool will_share(const ScheduledRequest& job) const {
    return job.pages_in_tree < shareable_pages(job);
  }
  static bool have_common_page(std::span<const PageId> many, std::vector<PageId> few);
  int64_t pages_for(int64_t tokens) const;
  // Those of its prompt that a later turn is sure to repeat.
  int64_t lasting_pages(const ScheduledRequest& job) const;
  int64_t headroom_of(const ScheduledRequest& job) const;
  int64_t headroom_of_running() const;
  // The MTP layer's entry for a position depends on the next token, so that names a page too.
  int64_t tokens_past_page() const { return options_.drafts.mtp() ? 1 : 0; }
  int64_t named_pages(const ScheduledRequest& job) const {
    return (std::ssize(job.tokens) - tokens_past_page()) / options_.page_size;
  }
  PageContent content_of(const ScheduledRequest& job, std::span<const PageId> pages,
                         int64_t index) const;

  SchedulerOptions options_;
  PagePool pool_;
  WindowPool windows_;
  SidePool checkpoints_;
  HostTier host_;
  PageCopies stores_;                        // For the next step.
  std::vector<PageId> checkpoints_in_step_;  // Held by the step that is being planned.
  LoadPrices prices_;
  std::optional<ScheduledRequest> cleaning_;  // Stands for the path that is being written back.
  int64_t dirty_pages_ = 0;                   // The last so many available ones may have no copy.
  std::vector<int32_t> free_indices_;
  std::vector<int32_t> index_holders_;     // Its request, and the pin on its slot.
  std::map<int64_t, DiskWork> disk_work_;  // By number.
  int64_t disk_orders_made_ = 0;
  bool resets_disk_ = false;
  Requests fetching_;  // They wait for the disk, and hold up no others.
  Requests waiting_;
  Requests running_;
  Requests receiving_;  // They have request indices and pages, and cannot be preempted.
  std::unordered_map<RequestId, PageLists> pinned_;
  std::vector<PinnedPages> newly_pinned_;
  std::unordered_map<RequestId, Place> places_;
  std::deque<StepInFlight> in_flight_;
  int64_t steps_planned_ = 0;
  // A refill puts a window page or a checkpoint beside a page that some match may have found bare.
  int64_t refills_ = 0;
  int64_t last_match_ = 0;  // Its `as_of`.
  AcceptanceStats acceptance_;
  SchedulerLoad counted_;  // The figures that the members above do not give.
};

}  // namespace shoal
