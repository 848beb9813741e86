// The scheduler's part in speculation. A step is planned as if there were none, and its rows are
// then given drafts where that takes no page from another request.

#include <algorithm>

#include "runtime/scheduler/scheduler.h"

namespace shoal {

// The draws after them must fit in the output, and all on one side of min_new_tokens.
int64_t Scheduler::ScheduledRequest::room_for_drafts(int64_t sure_length) const {
  if (isolated) return 0;
  const int64_t least = std::ssize(request->prompt) + request->sampling.min_new_tokens;
  const int64_t end = sure_length < least ? std::min(least, allowed_length()) : allowed_length();
  return std::max<int64_t>(end - sure_length - 1, 0);
}

bool Scheduler::awaits_results(const DraftBudget& terms) const {
  if (in_flight_.empty() || options_.drafts.most == 0 || has_stages()) return false;
  return in_flight_.back().speculates || std::ranges::any_of(running_, [&](const auto& entry) {
           const ScheduledRequest& job = entry.second;
           return job.unread > 0 && job.room_for_drafts(job.length()) > 0 &&
                  job.proposer.wanted(terms) > 0;
         });
}

void Scheduler::add_drafts(StepPlan& step, const DraftBudget& terms) {
  StepInFlight& flight = in_flight_.back();
  int64_t mtp_rows = options_.drafts.mtp_rows;
  for (size_t i = 0; i < step.rows.size(); ++i) {
    StepRow& row = step.rows[i];
    ScheduledRequest& job = running_.at(flight.owners[i].place);
    if (!row.samples) {
      if (row.length() < std::ssize(job.tokens)) row.following = job.tokens[row.length()];
      continue;
    }
    const int64_t reach = (std::ssize(job.pages) + pool_.available()) * options_.page_size;
    const int64_t spare = std::min(reach, window_reach(job)) - row.length();
    if (row.tokens.size() == 1) {
      const std::span<const TokenId> drafts = job.proposer.to_check(row.length(), terms);
      const int64_t count =
          std::min({std::ssize(drafts), job.room_for_drafts(row.length()), spare});
      row.drafts.assign(drafts.begin(), drafts.begin() + count);
    }
    const int64_t drafts = std::ssize(row.drafts);
    if (mtp_rows > 0) {
      const int64_t room = std::min(job.final_length() - row.reach(), spare - drafts);
      row.next_drafts =
          std::min({job.proposer.wanted(terms), job.room_for_drafts(row.length() + 1), room});
      if (options_.drafts.in_blocks && row.next_drafts > 0)
        row.block = std::min(options_.drafts.most, room);
      mtp_rows -= row.next_drafts > 0 ? 1 : 0;
    }
    while (row.page_count() < pages_for(row.reach())) {
      if (std::ssize(job.pages) == row.page_count()) job.pages.push_back(take_page());
      row.pages.push_back(job.pages[row.page_count()]);
    }
    if (has_windows()) add_window_pages(job, row, step.id);
    if (options_.recurrent) add_saves(job, row, row.length(), step.id);
    flight.owners[i].drafts = drafts;
    flight.speculates |= drafts > 0 || row.next_drafts > 0;
  }
}

// Cuts the row after any stop token, and books its kept drafts as if they had been planned.
void Scheduler::keep_drafts(ScheduledRequest& job, const RowOwner& owner, RowResult& row) {
  if (std::ssize(job.tokens) == std::ssize(job.request->prompt)) return;
  const auto stop = std::ranges::find_first_of(row.tokens, job.request->sampling.stop_tokens);
  if (stop != row.tokens.end()) row.tokens.erase(stop + 1, row.tokens.end());
  row.scores.resize(std::min(row.scores.size(), row.tokens.size()));

  const DraftCounts counts{.steps = 1, .checked = owner.drafts, .kept = std::ssize(row.tokens) - 1};
  job.planned += counts.kept;
  job.unread += counts.kept;
  job.draft_counts = job.draft_counts + counts;
  counted_.drafts = counted_.drafts + counts;
}

}  // namespace shoal
