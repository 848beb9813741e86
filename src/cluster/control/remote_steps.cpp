#include "cluster/control/remote_steps.h"

#include <algorithm>
#include <bit>
#include <semaphore>
#include <utility>

namespace shoal::cluster {
namespace {

void require(bool holds, const char* part) {
  if (!holds) throw failure(fmt::format("the leader sent a step with {} out of bounds", part));
}

}  // namespace

RemoteGroup::RemoteGroup(Leader& leader, int64_t first_rank, int64_t ranks)
    : leader_(leader),
      first_rank_(first_rank),
      ranks_(ranks),
      mask_sender_([this] { forward_masks(); }) {}

PendingStep RemoteGroup::launch(StepPlan plan) {
  for (StepRow& row : plan.rows) {
    if (std::exchange(sent_[row.request_index], row.request).lock() == row.request)
      row.request = nullptr;
  }
  const auto masks = plan.masks;
  leader_.send(first_rank_, ranks_, std::move(plan));
  if (masks.valid()) masks_.push(masks);
  return [this] { return leader_.next_result(first_rank_); };
}

void RemoteGroup::forward_masks() {
  try {
    while (const auto masks = masks_.pop()) leader_.send(first_rank_, ranks_, Masks{masks->get()});
  } catch (const std::exception& error) {
    leader_.blame(first_rank_, 1, failure(fmt::format("a step got no masks: {}", error.what())));
  }
}

void StepReceiver::complete(StepPlan& step) {
  for (StepRow& row : step.rows) complete(row);
  for (const StepSize& size : step.groups) {
    require(size.tokens >= 0 && size.tokens <= bounds_.tokens && size.logit_rows >= 0 &&
                size.logit_rows <= bounds_.tokens && size.draft_passes <= bounds_.drafts,
            "a group's size");
  }
}

void StepReceiver::complete(StepRow& row) {
  require(row.request_index >= 0 && row.request_index < bounds_.request_indices, "a request index");
  std::shared_ptr<const Request>& request = requests_[row.request_index];
  if (row.request) {
    require(row.request->fits(bounds_.vocab, bounds_.longest_request), "a request");
    request = row.request;
  }
  require(request != nullptr, "a request index");
  row.request = request;

  require(!row.tokens.empty() && row.first_position >= 0 &&
              row.first_position <= bounds_.longest_request - std::ssize(row.tokens),
          "a position");
  for (const TokenRef token : row.tokens) {
    const auto bits = std::bit_cast<int32_t>(token);
    require(bits >= 0 ? bits < bounds_.vocab : ~bits < bounds_.request_indices, "a token");
  }
  const auto is_token = [&](TokenId token) { return token >= 0 && token < bounds_.vocab; };
  require(std::ranges::all_of(row.drafts, is_token) && is_token(row.following), "a token");
  require(std::ssize(row.drafts) <= (row.samples && row.tokens.size() == 1 ? bounds_.drafts : 0) &&
              row.next_drafts >= 0 && row.next_drafts <= (row.samples ? bounds_.drafts : 0) &&
              row.reach() <= bounds_.longest_request,
          "drafts");
  require(row.window_pages.empty() || row.window_pages.size() == row.pages.size(), "window pages");
  const int64_t end = std::min(row.length() + 1, std::ssize(request->prompt));
  require(row.scored == 0 ||
              (request->logprobs && row.scored > 0 && row.first_scored > row.first_position &&
               row.scored <= end - row.first_scored),
          "a scored position");
}

// Launching waits for masks, and on a CPU for the whole step, so receiving has a thread of its own.
void run_steps(Member& member, Executor& executor, const StepBounds& bounds, bool answers,
               const std::function<void(const RankCall&)>& start_call,
               const std::function<void(const std::function<void()>&)>& guard) {
  Channel<StepPlan> to_launch;
  Channel<PendingStep> to_collect;
  // Only the answering rank is known to have finished a step when the one after next arrives.
  std::counting_semaphore<> room(kMaxStepsInFlight);
  const std::jthread launcher(guard, [&] {
    while (std::optional<StepPlan> step = to_launch.pop()) {
      room.acquire();
      to_collect.push(executor.launch(std::move(*step)));
    }
  });
  const std::jthread collector(guard, [&] {
    while (const std::optional<PendingStep> step = to_collect.pop()) {
      StepResult result = (*step)();
      room.release();
      if (answers) member.send(std::move(result));
    }
  });
  guard([&] {
    StepReceiver receiver(bounds);
    std::deque<std::promise<std::vector<MaskWord>>> owed;
    while (std::optional<Message> message = member.receive()) {
      if (auto* masks = std::get_if<Masks>(&*message); masks != nullptr && !owed.empty()) {
        owed.front().set_value(std::move(masks->words));
        owed.pop_front();
        continue;
      }
      if (const auto* rank_call = std::get_if<RankCall>(&*message)) {
        start_call(*rank_call);
        continue;
      }
      auto* step = std::get_if<StepPlan>(&*message);
      if (step == nullptr) throw failure("the leader sent something other than a step");
      receiver.complete(*step);
      if (std::ranges::any_of(step->rows, &StepRow::masked)) {
        step->masks = owed.emplace_back().get_future();
      }
      to_launch.push(std::move(*step));
    }
  });
  to_launch.close();
  to_collect.close();
}

}  // namespace shoal::cluster
