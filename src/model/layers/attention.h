#pragma once

#include "model/layers/layer.h"

namespace shoal {

// All of one layer's attention, on whichever ranks have its rows and its pages: from
// attending.space.normed to the whole output in pass.space.delta, on every rank of the group.
void run_attention(const AttentionSublayer& attention, int64_t layer, const Pass& attending,
                   const Pass& pass);

}  // namespace shoal
