// The scheduler's part in recurrent state. A request's slot comes with its request index, so it
// never runs short. Checkpoints are few and only save work: a row that finds none to spare saves
// nothing.
//
// A checkpoint is shared once a second request has branched from it or hit it. Until then it is
// taken to serve one conversation, and loses its worth when that has a later one.

#include <algorithm>
#include <bit>
#include <ranges>

#include "runtime/scheduler/scheduler.h"

namespace shoal {
namespace {

// A branch gets a checkpoint only if a hit there would skip this many pages more.
constexpr int64_t kLeastGainedPages = 2;
// Times the worth of a conversation's own: at a new branch, and once it is hit again.
constexpr int64_t kBranchWorth = 2;
constexpr int64_t kSharedWorth = 4;

// It grows only with the log of what a hit saves, or a few long conversations that have ended would
// outlast all the short ones that have not.
int64_t worth_of_skipping(int64_t pages) {
  constexpr int64_t kLeastWorth = 4;
  return kLeastWorth + std::bit_width(static_cast<uint64_t>(pages));
}

}  // namespace

// Hits

// For a waiting job whose match is up to date. The reserved one if it has no hit.
PageId Scheduler::checkpoint_of_hit(const ScheduledRequest& job) const {
  return job.pages_matched == 0 || job.receives()
             ? kReservedPage
             : checkpoints_.beside(job.match.pages[job.pages_matched - 1]);
}

// For a job that is being admitted. It weighs the checkpoints on the job's path.
void Scheduler::open_state(ScheduledRequest& job) {
  HeldState& state = job.state;
  state = {.settled = job.pages_matched * options_.page_size,
           .hit = checkpoint_of_hit(job),
           .last_saved = job.pages_matched,
           .last_branch = job.pages_matched};
  for (int64_t pages = 1; pages <= job.pages_matched; ++pages) {
    const PageId checkpoint = checkpoints_.beside(job.match.pages[pages - 1]);
    if (checkpoint == kReservedPage) continue;
    const int64_t worth = worth_of_skipping(pages - state.last_shared);
    if (checkpoints_.uses(checkpoint) > 0) {
      if (checkpoint == state.hit && job.preemptions == 0)
        checkpoints_.set_worth(checkpoint, kSharedWorth * worth);
      if (checkpoints_.worth(checkpoint) > 0) state.last_shared = pages;
    } else if (pages >= lasting_pages(job) && job.length() == std::ssize(job.request->prompt)) {
      checkpoints_.set_worth(checkpoint, worth);  // It stands for the one at the prompt's end.
    } else if (pages != lasting_pages(job)) {
      state.outdated.push_back(pages);
    }
  }
  if (state.hit == kReservedPage) return;
  checkpoints_.hold(state.hit);
  if (job.preemptions == 0 && job.pages_matched < lasting_pages(job))
    checkpoints_.note_use(state.hit);
}

// Rows

void Scheduler::add_state(ScheduledRequest& job, StepRow& row, StepId step) {
  HeldState& state = job.state;
  const int64_t to = std::max(state.settled, settled_position(row.length() - 1));
  row.state = {.slot = slot_of_request(job.request_index),
               .checkpoint = std::exchange(state.hit, kReservedPage),
               .from = static_cast<int32_t>(std::exchange(state.settled, to)),
               .to = static_cast<int32_t>(to)};
  if (row.state.checkpoint != kReservedPage) checkpoints_in_step_.push_back(row.state.checkpoint);
  add_saves(job, row, row.first_position, step);
}

// For the row's positions from `first` on. A page's last position may be computed again, after a
// rejected draft or a discarded draw, and each such row writes the same checkpoint.
void Scheduler::add_saves(ScheduledRequest& job, StepRow& row, int64_t first, StepId step) {
  const int64_t end = row.first_position + row.token_rows();
  const int64_t size = options_.page_size;
  if (first / size == end / size || !will_share(job)) return;
  auto& unnamed = job.state.unnamed;
  for (const auto& [pages, reason] : places_to_save(job, first, end)) {
    const int64_t spared = reason == SaveReason::kAwaitedBranch ? 0 : checkpoints_.wanted();
    if (unnamed.contains(pages) || checkpoints_.held() + spared == checkpoints_.capacity())
      continue;
    demote_outdated(job, pages);
    unnamed[pages] = {checkpoints_.take(), reason};
  }
  for (const auto& [pages, save] : unnamed) {
    if (pages <= first / size || pages > end / size) continue;
    row.saves.push_back({pages - 1, save.checkpoint});
    checkpoints_.note_write(save.checkpoint, step);
    checkpoints_.hold(checkpoints_in_step_.emplace_back(save.checkpoint));
  }
}

// Among the ends of pages in positions [first, end). Any row may be a request's last, or the last
// before a preemption, so each saves its latest.
std::map<int64_t, Scheduler::SaveReason> Scheduler::places_to_save(const ScheduledRequest& job,
                                                                   int64_t first,
                                                                   int64_t end) const {
  const int64_t size = options_.page_size;
  const auto is_computed = [&](int64_t pages) {
    return pages > first / size && pages <= end / size;
  };
  std::map<int64_t, SaveReason> places{{end / size, SaveReason::kLatest}};
  if (is_computed(lasting_pages(job))) places[lasting_pages(job)] = SaveReason::kPromptEnd;
  if (first >= std::ssize(job.request->prompt)) return places;

  std::map<int64_t, SaveReason> branches{{job.pages_to_branch, SaveReason::kBranch}};
  for (const int64_t pages : awaited_branches(job, first, end))
    branches[pages] = SaveReason::kAwaitedBranch;
  int64_t last = job.state.last_branch;
  for (const auto& [pages, reason] : branches) {
    if (is_computed(pages) && pages - last >= kLeastGainedPages) places[last = pages] = reason;
  }
  return places;
}

// Where the hits of waiting requests will end, among the pages that positions [first, end) fill.
std::set<int64_t> Scheduler::awaited_branches(const ScheduledRequest& job, int64_t first,
                                              int64_t end) const {
  const int64_t size = options_.page_size;
  const std::span<const TokenId> own(job.tokens);
  // Far enough to see whether the next page is common too.
  const auto ahead = own.first(std::min(std::ssize(own), end + size + 1)).subspan(first);
  std::set<int64_t> branches;
  for (const auto& [place, other] : waiting_ | std::views::take(kWatchedRequests)) {
    if (!shares_pages(other) || other.length() <= first) continue;
    const auto differs = std::ranges::mismatch(ahead, std::span(other.tokens).subspan(first)).in1;
    const int64_t common = first + (differs - ahead.begin()) - tokens_past_page();
    const int64_t pages = std::min(common / size, reusable_pages(other));
    if (pages > first / size && pages <= end / size && !branches.contains(pages) &&
        other.request->cache_salt == job.request->cache_salt &&
        std::ranges::equal(own.first(first), std::span(other.tokens).first(first))) {
      branches.insert(pages);
    }
  }
  return branches;
}

// The cache

// Leaves each of the job's checkpoints beside its page, once that is in the tree.
void Scheduler::cache_checkpoints(ScheduledRequest& job) {
  HeldState& state = job.state;
  while (!state.unnamed.empty() && state.unnamed.begin()->first <= job.pages_in_tree) {
    const auto [pages, save] = *state.unnamed.begin();
    state.unnamed.erase(pages);
    const PageId cached = attach(checkpoints_, job.pages[pages - 1], save.checkpoint);
    const bool branches = save.reason >= SaveReason::kBranch;
    const int64_t worth =
        (branches ? kBranchWorth : 1) * worth_of_skipping(pages - state.last_shared);
    checkpoints_.set_worth(cached, std::max(checkpoints_.worth(cached), worth));
    if (branches) {
      checkpoints_.note_use(cached);
      state.last_branch = pages;
    }
    checkpoints_.release(save.checkpoint);
    state.last_saved = pages;
    if (save.reason == SaveReason::kLatest) state.outdated.push_back(pages);
  }
  demote_outdated(job, state.last_saved);
}

// Those before the job's latest, once no turn that follows can fall short of that one.
void Scheduler::demote_outdated(ScheduledRequest& job, int64_t latest) {
  if (std::ssize(job.tokens) < latest * options_.page_size + kRewrittenTokens) return;
  std::erase_if(job.state.outdated, [&](int64_t pages) {
    if (pages >= latest) return false;
    const PageId checkpoint = checkpoints_.beside(job.pages[pages - 1]);
    if (checkpoint != kReservedPage && checkpoints_.uses(checkpoint) <= 1)
      checkpoints_.set_worth(checkpoint, 0);
    return true;
  });
}

void Scheduler::close_state(ScheduledRequest& job) {
  const HeldState state = std::exchange(job.state, {});
  if (state.hit != kReservedPage) checkpoints_.release(state.hit);
  for (const auto& [pages, save] : state.unnamed) checkpoints_.release(save.checkpoint);
}

}  // namespace shoal
