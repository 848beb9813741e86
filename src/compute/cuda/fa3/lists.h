#pragma once

#include "compute/cuda/queue.h"
#include "compute/ops/batch.h"

namespace shoal::cuda {

// Sequences as FlashAttention-3 takes them, an entry for each. It wants a page table with a row for
// each sequence. So all get the step's one flat list, and each is "padded on the left" by the pages
// of those before it.
struct Fa3Lists {
  int32_t* first_token = nullptr;
  int32_t* tokens = nullptr;
  int32_t* first_key = nullptr;
  int32_t* end_key = nullptr;
};

void launch_fa3_lists(Queue& queue, View<const Sequence, 1> sequences, int64_t page_size,
                      const Fa3Lists& lists);
void launch_clear_counter(Queue& queue, int32_t* counter);

}  // namespace shoal::cuda
