#include "cluster/control/remote_steps.h"

#include <algorithm>
#include <bit>
#include <semaphore>
#include <utility>

#include "base/thread_name.h"

namespace shoal::cluster {
namespace {

void require(bool holds, const char* part) {
  if (!holds) throw failure(fmt::format("the leader sent a step with {} out of bounds", part));
}

}  // namespace

RemoteGroup::RemoteGroup(Leader& leader, int64_t first_rank, int64_t ranks)
    : leader_(leader),
      ranks_{first_rank, ranks},
      line_(leader.line_to(ranks_)),
      mask_sender_([this] { forward_masks(); }) {}

PendingStep RemoteGroup::launch(StepPlan plan) {
  const std::shared_ptr<StepLine> line = leader_.line_to(ranks_);
  if (std::exchange(line_, line) != line) sent_.clear();
  for (StepRow& row : plan.rows) {
    if (std::exchange(sent_[row.request_index], row.request).lock() == row.request)
      row.request = nullptr;
  }
  const auto masks = plan.masks;
  const bool is_idle = plan.is_idle();
  line->send(std::move(plan));
  if (masks.valid()) masks_.push({line, masks});
  return [line, is_idle] {
    StepResult result = line->next_result();
    if (!is_idle) line->take_disk_reports(result);
    return result;
  };
}

void RemoteGroup::forward_masks() {
  name_thread("mask sender");
  try {
    while (const auto owed = masks_.pop()) owed->line->send(Masks{owed->masks.get()});
  } catch (const std::exception& error) {
    leader_.blame(ranks_.first, 1, failure(fmt::format("a step got no masks: {}", error.what())));
  }
}

void StepReceiver::complete(StepPlan& step) {
  for (StepRow& row : step.rows) complete(row);
  for (const StepSize& size : step.groups) {
    require(size.tokens >= 0 && size.tokens <= bounds_.tokens && size.logit_rows >= 0 &&
                size.logit_rows <= bounds_.tokens && size.draft_passes <= bounds_.drafts &&
                size.context >= 0,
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
std::optional<Message> run_steps(Member& member, Executor& executor, StepReceiver& receiver,
                                 bool answers,
                                 const std::function<void(const RankCall&)>& start_call,
                                 const std::function<void(const std::function<void()>&)>& guard) {
  // Each ends with an empty item.
  Channel<std::optional<StepPlan>> to_launch;
  Channel<PendingStep> to_collect;
  // Only the answering rank is known to have finished a step when the one after next arrives.
  std::counting_semaphore<> room(kMaxStepsInFlight);
  const std::jthread launcher([&] {
    guard([&] {
      while (std::optional<StepPlan> step = to_launch.pop().value_or(std::nullopt)) {
        room.acquire();
        to_collect.push(executor.launch(std::move(*step)));
      }
    });
    to_collect.push({});
  });
  // A step that follows a failed one is not answered, but the device must be done with it too.
  const std::jthread collector([&] {
    bool is_sound = true;
    while (const PendingStep step = *to_collect.pop()) {
      std::optional<StepResult> result;
      guard([&] { result = step(); });
      room.release();
      is_sound &= result.has_value();
      if (answers && is_sound) {
        member.send(std::move(*result));
      } else if (is_sound && !result->disk.empty()) {
        member.send(DiskReports{std::move(result->disk)});
      }
    }
  });
  std::optional<Message> order;
  guard([&] {
    std::deque<std::promise<std::vector<MaskWord>>> owed;
    while (std::optional<Message> message = member.receive()) {
      if (auto* masks = std::get_if<Masks>(&*message); masks != nullptr && !owed.empty()) {
        owed.front().set_value(std::move(masks->words));
        owed.pop_front();
        continue;
      }
      const auto* rank_call = std::get_if<RankCall>(&*message);
      if (rank_call != nullptr && !rank_call->after_steps) {
        start_call(*rank_call);
        continue;
      }
      if (rank_call != nullptr || std::holds_alternative<Halt>(*message) ||
          std::holds_alternative<Regroup>(*message)) {
        order = std::move(message);
        break;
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
  if (order) {
    to_launch.push(std::nullopt);
  } else {
    to_launch.close();
  }
  return order;
}

}  // namespace shoal::cluster
