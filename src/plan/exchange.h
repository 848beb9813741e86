#pragma once

#include "plan/plan.h"

namespace shoal {

// The most rows that one all-to-all round brings to a rank. More take further rounds.
int64_t received_rows(const Layout& layout, const StepLimits& limits, const PlanOptions& options);

// The buffers through which a rank's activations and experts travel to other ranks.
int64_t exchange_bytes(const Plan& plan, const PlanOptions& options, const Sizing& sizing);

}  // namespace shoal
