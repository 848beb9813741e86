#pragma once

#include "model/plan/plan.h"

namespace shoal {

// make_plan(), where there are several stages. One scheduler serves them all, so each has as many
// pages, slots and checkpoints as the one with the least room.
MemoryPlan plan_pipeline(const ModelConfig& model, const PlanOptions& options,
                         const Hardware& hardware, const Sizing& sizing);

// The stage that the options name, as if it were alone, and with no tiers.
MemoryPlan plan_stage(const ModelConfig& model, const PlanOptions& options,
                      const Hardware& hardware, const Sizing& sizing);

}  // namespace shoal
