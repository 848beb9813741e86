#pragma once

#include "model/layers/layer.h"
#include "model/plan/plan.h"

namespace shoal {

// Gives the caches what the plan's other parts leave, within the flags' caps. Throws an Error if
// that is too little.
void size_kv(MemoryPlan& plan, std::span<const Layer> layers, const PlanOptions& options,
             const Hardware& hardware, const Sizing& sizing);

}  // namespace shoal
