#pragma once

#include "compute/cuda/queue.h"
#include "compute/ops/draft_ops.h"

namespace shoal::cuda {

void launch_sample(Queue& queue, const Sample& op);
void launch_logprobs(Queue& queue, const Logprobs& op);
void launch_accept_drafts(Queue& queue, const AcceptDrafts& op);
void launch_widen_logits(Queue& queue, const WidenLogits& op);

}  // namespace shoal::cuda
