#pragma once

// What a request costs the scheduler, the links to the ranks and a rank's staging.

#include "bench/length/costs.h"

namespace shoal::bench {

// A prompt of so many tokens, its reply, and a turn that adds 100.
Costs step_costs(int64_t tokens);
// A decode step with more for the host to do, of each kind in turn.
Costs special_step_costs(int64_t tokens);

}  // namespace shoal::bench
