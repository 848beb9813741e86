#pragma once

#include "plan/plan.h"

namespace shoal {

struct WorkingLayout {
  LayoutOptions options;
  Plan plan;
};

// The usual layouts that use exactly `ranks` ranks on `nodes` nodes and fit, most KV first.
// The layout in `options` is ignored.
std::vector<WorkingLayout> find_layouts(const ModelConfig& model, PlanOptions options,
                                        const Hardware& hardware, const Sizing& sizing,
                                        int64_t ranks, int64_t nodes);

}  // namespace shoal
