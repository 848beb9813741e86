#include "compute/cuda/fa3/lists.h"
#include "compute/cuda/kernel/launch.cuh"

namespace shoal::cuda {
namespace {

struct Fa3ListsKernel {
  static constexpr int kThreads = 128;

  View<const Sequence, 1> sequences;
  int64_t page_size;
  Fa3Lists lists;

  SHOAL_DEVICE void run() const {
    const int64_t i = item_index<kThreads>();
    if (i >= sequences.shape[0]) return;
    const Sequence sequence = sequences[i];
    const auto first_key =
        static_cast<int32_t>(sequence.length > 0 ? sequence.first_page * page_size : 0);
    lists.first_token[i] = sequence.first_token;
    lists.tokens[i] = sequence.tokens;
    lists.first_key[i] = first_key;
    lists.end_key[i] = first_key + sequence.length;
  }
};

struct ClearCounterKernel {
  static constexpr int kThreads = kWarpSize;

  int32_t* counter;

  SHOAL_DEVICE void run() const {
    if (thread_index() == 0) *counter = 0;
  }
};

}  // namespace

void launch_fa3_lists(Queue& queue, View<const Sequence, 1> sequences, int64_t page_size,
                      const Fa3Lists& lists) {
  launch_threads(queue, sequences.shape[0], Fa3ListsKernel{sequences, page_size, lists});
}

void launch_clear_counter(Queue& queue, int32_t* counter) {
  launch(queue, {}, ClearCounterKernel{counter});
}

}  // namespace shoal::cuda
