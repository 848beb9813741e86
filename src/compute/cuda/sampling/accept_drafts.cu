#include "compute/cuda/kernel/launch.cuh"
#include "compute/cuda/sampling/sampling.h"

namespace shoal::cuda {
namespace {

// A thread a request.
struct AcceptDraftsKernel {
  static constexpr int kThreads = 64;

  AcceptDrafts op;

  SHOAL_DEVICE void run() const {
    if (item_index<kThreads>() < op.rows.shape[0]) op.run_row(item_index<kThreads>());
  }
};

// A thread a logit.
struct WidenLogitsKernel {
  static constexpr int kThreads = 256;

  WidenLogits op;

  SHOAL_DEVICE void run() const {
    const int64_t item = item_index<kThreads>();
    if (item < op.out.elements()) op.run_token(item / op.out.shape[1], item % op.out.shape[1]);
  }
};

}  // namespace

void launch_widen_logits(Queue& queue, const WidenLogits& op) {
  launch_threads(queue, op.out.elements(), WidenLogitsKernel{op});
}

void launch_accept_drafts(Queue& queue, const AcceptDrafts& op) {
  launch_threads(queue, op.rows.shape[0], AcceptDraftsKernel{op});
}

}  // namespace shoal::cuda
