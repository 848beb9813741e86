#pragma once

#include "backend/cuda/queue.h"
#include "ops/sampling_ops.h"

namespace shoal::cuda {

void launch_sample(Queue& queue, const Sample& op);
void launch_logprobs(Queue& queue, const Logprobs& op);

}  // namespace shoal::cuda
