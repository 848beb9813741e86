#pragma once

#include "model/layers/layer.h"
#include "model/plan/plan.h"

namespace shoal {

// These two are as in HostTierPlan.
inline int64_t host_page_bytes(const MemoryPlan& plan, PageKind kind) {
  return plan.host_tier.page_bytes.at(static_cast<size_t>(kind));
}
inline int64_t host_sharers(const MemoryPlan& plan, PageKind kind) {
  return plan.host_tier.sharers.at(static_cast<size_t>(kind));
}

// Before the caches are sized. Sets what a host page costs and which ranks share it, and adds what
// sharing takes to the workspace.
void price_host_tier(MemoryPlan& plan, std::span<const Layer> layers, const PlanOptions& options,
                     const Sizing& sizing);

// Once the rest of the plan is made. Throws an Error unless the tier fits.
void size_host_tier(MemoryPlan& plan, const PlanOptions& options, const Hardware& hardware);

}  // namespace shoal
