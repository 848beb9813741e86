#include "compute/cuda/moe/combine.cuh"
#include "compute/cuda/moe/moe.h"
#include "compute/cuda/rows/add_norm.cuh"

namespace shoal::cuda {
namespace {

// A thread for eight values of one token.
struct CombineKernel {
  static constexpr int kThreads = 128;

  CombinedRows combined;

  SHOAL_DEVICE void run() const {
    const int64_t column = (block_index().y * kThreads + thread_index()) * kVector;
    if (column < combined.out.shape[1]) combined.store(block_index().x, column);
  }
};

struct CombineAndNormKernel {
  static constexpr int kThreads = AddNormRows::kThreads;
  using Shared = AddNormRows::Shared;

  CombinedRows combined;
  AddNormRows norm;

  SHOAL_DEVICE void prefetch() const { norm.prefetch(); }

  SHOAL_DEVICE void run(Shared& block) const {
    norm.run(block, true,
             [&](int column) { return to_vector(combined.store(block_index().x, column)); });
  }
};

}  // namespace

void launch_combine(Queue& queue, const Combine& op) {
  launch(queue, {op.out.shape[0], ceil_div(op.out.shape[1] / kVector, CombineKernel::kThreads)},
         CombineKernel{CombinedRows::of(op)});
}

void launch_combine_and_norm(Queue& queue, const Combine& op, const AddNorm& norm) {
  launch(queue, {op.out.shape[0]},
         CombineAndNormKernel{CombinedRows::of(op), AddNormRows::of(queue, norm)});
}

}  // namespace shoal::cuda
