// The engine's part in pausing generation, and in changing the weights.

#include <algorithm>

#include "base/sleep.h"
#include "runtime/engine/engine.h"
#include "runtime/engine/replica.h"

namespace shoal {
namespace {

constexpr std::chrono::milliseconds kDrainPoll{2};
// The other half of a prefill server's request may be held by a decode server that drains too.
constexpr std::chrono::seconds kPeerPatience{2};

Finish cut_by_pause(const char* cause) {
  return failed({ErrorKind::kUnavailable, cause, "send the request again"});
}

}  // namespace

void Engine::hold_arrivals() {
  const std::scoped_lock lock(mutex_);
  holds_arrivals_ = true;
}

bool Engine::has_requests() const { return std::ranges::any_of(groups_, &Group::has_requests); }

bool Engine::drain(const std::stop_token& stop) {
  for (const Clock::time_point began = Clock::now(); has_requests();) {
    sleep_unless_stopped(kDrainPoll, stop);
    if (stop.stop_requested()) return false;
    if (options_.role != DisaggregationRole::kSends || Clock::now() - began < kPeerPatience)
      continue;
    const std::scoped_lock lock(mutex_);
    for (const auto& [id, delivery] : deliveries_) {
      if (!std::exchange(delivery->awaits_peer, false)) continue;
      groups_[delivery->group]->end(
          delivery, cut_by_pause("the weights were updated before its decode server was ready"));
    }
  }
  return true;
}

bool Engine::hold_steps(const std::stop_token& stop) {
  {
    const std::scoped_lock lock(mutex_);
    holds_steps_ = true;
  }
  for (const auto& replica : replicas_) replica->hold(true);
  answer_load_readers();
  return std::ranges::all_of(replicas_,
                             [&](const auto& replica) { return replica->await_rest(stop); });
}

int64_t Engine::retract() {
  const std::scoped_lock lock(mutex_);
  SHOAL_CHECK(holds_arrivals_ && holds_steps_);
  for (const auto& group : groups_) {
    for (GroupRequest& request : group->evacuate(std::nullopt)) {
      const RequestId id = request.id;
      held_[id] = std::make_unique<GroupRequest>(std::move(request));
    }
  }
  return std::ssize(held_);
}

void Engine::refuse(const std::optional<Error>& error) {
  const std::scoped_lock lock(mutex_);
  refusal_ = error;
  if (!error) return;
  for (const auto& [id, request] : std::exchange(held_, {}))
    groups_[request->delivery->group]->end(request->delivery, failed(*error));
}

void Engine::name_weights(std::string version) {
  const std::scoped_lock lock(mutex_);
  weight_version_ = std::move(version);
}

std::string Engine::weight_version() const {
  const std::scoped_lock lock(mutex_);
  return weight_version_;
}

void Engine::go_on() {
  {
    const std::scoped_lock lock(mutex_);
    holds_arrivals_ = holds_steps_ = false;
    for (const auto& [id, request] : std::exchange(held_, {})) {
      Delivery& delivery = *request->delivery;
      const std::optional<int64_t> group = choose_group(delivery.group, std::nullopt);
      // A transfer knows a request's group by its id.
      if (!group || (request->bootstrap && group != delivery.group)) {
        groups_[delivery.group]->end(request->delivery, cut_by_pause("its rank has been lost"));
        continue;
      }
      delivery.group = *group;
      admit(std::move(*request));
    }
  }
  for (const auto& replica : replicas_) replica->hold(false);
}

}  // namespace shoal
