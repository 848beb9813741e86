#pragma once

#include "cluster/rank/options.h"

namespace shoal {

// Where the limits are not given, they are read from the adapters that are.
void declare_adapter_flags(FlagTable& flags, Options& options);
// The limits as flags, so that a rank reads no adapter to plan.
std::vector<std::string> adapter_limit_flags(const AdapterOptions& limits);

// Throws an Error unless requests could name an adapter so.
void check_adapter_name(const std::string& name);

}  // namespace shoal
