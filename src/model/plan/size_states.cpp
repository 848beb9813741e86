#include "model/plan/size_states.h"

#include <algorithm>
#include <ranges>

#include "base/units.h"

namespace shoal {
namespace {

constexpr double kUsualStateRatio = 0.9;      // SGLang's.
constexpr int64_t kCpuStateBytes = 2 * kGiB;  // The most by default.
constexpr double kMostStateShare = 0.9;       // Of the room, whatever the flags ask.
// A running request has one at its prompt's end, and its latest.
constexpr int64_t kCheckpointsEach = 2;
// By default there are no more than twice that, or than this for conversations between their turns.
constexpr int64_t kCheckpointsForTheIdle = 256;

int64_t share_of(int64_t bytes, double share) {
  return static_cast<int64_t>(share * static_cast<double>(bytes));
}

// With the reserved one of each kind.
int64_t state_bytes(const MemoryPlan& plan, int64_t slots, int64_t checkpoints) {
  return (slots + 1) * plan.slot_bytes + (checkpoints + 1) * plan.checkpoint_bytes;
}

int64_t state_budget(const PlanOptions& options, const Hardware& hardware, int64_t room) {
  const double ratio = options.state_ratio.value_or(kUsualStateRatio);
  const int64_t bytes = share_of(room, std::min(ratio / (1 + ratio), kMostStateShare));
  return hardware.gpu || options.state_ratio ? bytes : std::min(bytes, +kCpuStateBytes);
}

// The largest count from 1 to `most` that `fits`, or 0.
int64_t most_that(int64_t most, const std::function<bool(int64_t)>& fits) {
  const auto counts = std::views::iota(int64_t{1}, most + 1);
  return static_cast<int64_t>(std::ranges::partition_point(counts, fits) - counts.begin());
}

// Returns if none would fit, which is no fault of the flag.
void refuse_past(int64_t fitting, int64_t count, const char* flag, int64_t bytes, int64_t room,
                 int64_t groups) {
  if (fitting == 0 || fitting == count) return;
  throw DoesNotFit(
      ErrorKind::kInvalid,
      fmt::format(
          "{} {} needs {} of recurrent state on each rank, and state and KV have {} together", flag,
          count * groups, format_bytes(bytes), format_bytes(std::max<int64_t>(room, 0))),
      fmt::format("use {} {} or less, or drop the flag", flag, fitting * groups));
}

}  // namespace

int64_t count_slots(const MemoryPlan& plan, const PlanOptions& options, const Hardware& hardware,
                    const std::function<int64_t(int64_t requests)>& room_with) {
  const int64_t groups = plan.layout.attention_groups;
  const int64_t asked = plan.limits.requests;
  const int64_t each = options.keeps_checkpoints() ? kCheckpointsEach : 0;
  const auto fits = [&](int64_t slots, int64_t checkpoints) {
    return state_bytes(plan, slots, checkpoints) <= share_of(room_with(slots), kMostStateShare);
  };
  if (options.max_states) {
    // Requests that a flag asks for may leave only one checkpoint for each.
    const int64_t states_each =
        1 + (options.max_running_requests ? std::min<int64_t>(each, 1) : each);
    const auto slots_of = [&](int64_t states) {
      return std::clamp<int64_t>(states / states_each, 1, asked);
    };
    const auto checkpoints_of = [&](int64_t states) {
      return each > 0 ? states - slots_of(states) : 0;
    };
    const int64_t states = *options.max_states / groups;
    refuse_past(most_that(states, [&](int64_t n) { return fits(slots_of(n), checkpoints_of(n)); }),
                states, "--max-mamba-cache-size",
                state_bytes(plan, slots_of(states), checkpoints_of(states)),
                room_with(slots_of(states)), groups);
    return slots_of(states);
  }
  if (options.max_running_requests) {
    refuse_past(most_that(asked, [&](int64_t slots) { return fits(slots, 0); }), asked,
                "--max-running-requests", state_bytes(plan, asked, 0), room_with(asked), groups);
    return asked;
  }
  const int64_t fitting = most_that(asked, [&](int64_t slots) {
    return state_bytes(plan, slots, each * slots) <=
           state_budget(options, hardware, room_with(slots));
  });
  return std::max<int64_t>(fitting, 1);
}

int64_t count_checkpoints(const MemoryPlan& plan, const PlanOptions& options,
                          const Hardware& hardware, int64_t room) {
  if (plan.checkpoint_bytes == 0 || !options.keeps_checkpoints()) return 0;
  const int64_t slots = plan.slots();
  const int64_t taken = state_bytes(plan, slots, 0);
  const int64_t budget = state_budget(options, hardware, room);
  // Slots that a flag asks for may take the whole budget. Checkpoints then get some of the rest.
  int64_t count =
      std::max(budget - taken, std::min(budget, room - taken) / 4) / plan.checkpoint_bytes;
  if (options.max_states) {
    count = *options.max_states / plan.layout.attention_groups - slots;
  } else if (!options.state_ratio) {
    count = std::min(count, std::max(2 * kCheckpointsEach * slots, +kCheckpointsForTheIdle));
  }
  const int64_t most = (share_of(room, kMostStateShare) - taken) / plan.checkpoint_bytes;
  return std::max<int64_t>(std::min(count, most), 0);
}

}  // namespace shoal
