#pragma once

#include "compute/cuda/fa3/scratch.h"
#include "compute/cuda/queue.h"

namespace shoal::cuda {

// One pass of an MlaPrefill: some of its heads, with their keys and values expanded.
struct ExpandedPass {
  View<const BF16, 3> query;       // [tokens, heads, nope + rope]
  View<const BF16, 3> expanded;    // [keys, heads, nope + value]
  View<const BF16, 3> entries;     // [slots, 1, latent + rope]
  const int32_t* slots = nullptr;  // Each key's entry.
  float softmax_scale = 0;
  View<BF16, 3> out;
};

// Hands prefills to FlashAttention-3. A call that it does not take is for our own kernels, as is
// any whose keys should be split: the library's merge drops a split whose sum is NaN.
class Fa3Attention {
 public:
  // The queue has its scratch. This loads the library's code onto the GPU.
  Fa3Attention(Queue& queue, const Workload& workload);

  bool takes(const GqaAttention& op) const;
  bool takes(const MlaPrefill& op) const;

  void run(const GqaAttention& op);
  void run(const ExpandedPass& pass);
  int64_t key_rows() const { return prefill_.key_rows; }  // The most keys times heads of a pass.

 private:
  void load_kernels();

  Queue& queue_;
  Fa3PagedScratch paged_;
  Fa3PrefillScratch prefill_;
};

}  // namespace shoal::cuda
