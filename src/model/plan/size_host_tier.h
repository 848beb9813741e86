#pragma once

#include "model/plan/plan.h"

namespace shoal {

// What a page of this kind takes on the host. A full one has its token ids too.
int64_t host_page_bytes(const MemoryPlan& plan, PageKind kind);

// Once the rest of the plan is made. Throws an Error unless the tier fits.
void size_host_tier(MemoryPlan& plan, const PlanOptions& options, const Hardware& hardware);

}  // namespace shoal
