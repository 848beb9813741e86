#pragma once

#include "cluster/rank/options.h"
#include "compute/ops/device.h"
#include "model/checkpoint/fingerprint.h"
#include "model/plan/plan.h"

namespace shoal {

// Bytes that differ between any two ranks, of any servers, that must not share the disk tier's
// files, unless their pools differ. `back_end` is as --device spells it.
std::string cache_identity(const ModelOptions& options, const MemoryPlan& plan,
                           const Fingerprint& weights, const std::string& back_end,
                           const Device& device);

}  // namespace shoal
