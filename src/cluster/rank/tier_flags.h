#pragma once

#include "model/parallel/options.h"

namespace shoal {

class FlagTable;

void declare_tier_flags(FlagTable& flags, TierOptions& tiers);

}  // namespace shoal
