#pragma once

#include "base/refusals.h"
#include "model/parallel/layout.h"
#include "model/spec/step_limits.h"

namespace shoal {

// `options`, less those that suit neither this model nor each other, whatever the hardware. Each of
// those adds to `refusals`.
PlanOptions without_refused_limits(const ModelConfig& model, PlanOptions options,
                                   Refusals& refusals);

// Applies the hardware's defaults, and divides by the attention groups where SGLang does.
StepLimits resolve_limits(const ModelConfig& model, const Layout& layout,
                          const PlanOptions& options, const Hardware& hardware);

}  // namespace shoal
