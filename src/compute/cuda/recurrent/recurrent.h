#pragma once

#include "compute/cuda/queue.h"
#include "compute/ops/recurrent_ops.h"

namespace shoal::cuda {

void launch_short_conv(Queue& queue, const ShortConv& op);
void launch_delta_rule(Queue& queue, const DeltaRule& op, const DeltaScratch& layout);

}  // namespace shoal::cuda
