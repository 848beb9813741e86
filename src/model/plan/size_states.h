#pragma once

// How many slots and checkpoints a model with recurrent state gets. A `room` is the bytes that they
// and KV may take together.

#include <functional>

#include "model/plan/plan.h"

namespace shoal {

// The requests that may run at once in a group, no more than the plan has. `room_with` gives the
// room that so many leave. Throws an Error if a flag asks for more than fits.
int64_t count_slots(const MemoryPlan& plan, const PlanOptions& options, const Hardware& hardware,
                    const std::function<int64_t(int64_t requests)>& room_with);

int64_t count_checkpoints(const MemoryPlan& plan, const PlanOptions& options,
                          const Hardware& hardware, int64_t room);

}  // namespace shoal
