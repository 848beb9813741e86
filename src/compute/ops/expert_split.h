#pragma once

// Routed experts that a GPU shares with its host, and the memory that this takes on both.

#include "base/range.h"
#include "compute/ops/sizing.h"

namespace shoal {

// The first slots of each layer are resident on the GPU, and the rest are offloaded to the host.
struct ExpertSplit {
  int64_t slots = 0;  // A rank's, in one layer: 2 or more. With 0 nothing is offloaded.
  int64_t resident = 0;
  int64_t pools = 1;            // Of CPU threads. Each holds and runs some of the offloaded slots.
  int64_t stream_tokens = 0;    // Unless 0, a call with so many takes the weights to the GPU.
  int64_t swaps_per_step = 0;   // With 0, experts never move.
  int64_t round_tokens = 1024;  // The most that go to the host at once.
  int64_t batch_bytes = 64 * kMiB;  // The most that one copy streams, if an expert is no larger.

  bool offloads() const { return slots > 0; }
  int64_t offloaded() const { return slots - resident; }
  bool applies_to(const FfnShape& shape) const { return shape.count == slots; }
  // Counted from the first offloaded slot.
  Range pool_slots(int64_t pool) const {
    const int64_t first = pool * offloaded() / pools;
    return {first, (pool + 1) * offloaded() / pools - first};
  }
};

// What a device with a split packs the shapes into that it applies to.
class SplitFfns : public Ffns {
 public:
  using Ffns::Ffns;
  // Makes a resident slot and an offloaded one trade their experts. It is queued like an op.
  virtual void swap(int64_t resident_slot, int64_t offloaded_slot) const = 0;
};

inline FfnShape with_count(FfnShape shape, int64_t count) {
  shape.count = count;
  return shape;
}

// Whether such experts can be streamed and swapped. A GPU rounds F16 and F32, and lays out BF16 in
// yet another way beside a matrix in blocks.
bool is_convertible(const FfnShape& shape);

// As a Sizing, it gives the GPU's part.
class SplitSizing final : public Sizing {
 public:
  // What a workload needs besides the weights.
  struct Buffers {
    // On the host: the mailbox, in which a round's rows are FP32.
    int64_t in_rows = 0;
    int64_t choices = 0;
    int64_t hidden = 0;
    // On the GPU: stages, for experts in the host's layout, and a batch of each streamed shape.
    int64_t stages = 0;
    int64_t stage_bytes = 0;
    std::vector<FfnShape> batches;

    std::array<int64_t, 4> mailbox_bytes() const;  // Of its notes, slots, inputs and outputs.
  };

  // `host` is that of one pool. Both must outlive it.
  SplitSizing(const Sizing& gpu, const Sizing& host, const ExpertSplit& split)
      : gpu_(gpu), host_(host), split_(split) {}

  DType activation_type() const override { return gpu_.activation_type(); }
  DType cache_type() const override { return gpu_.cache_type(); }
  bool quantizes_activations() const override { return gpu_.quantizes_activations(); }
  void check_supported(const Workload& workload) const override;
  int64_t packed_bytes(const MatrixShape& shape) const override { return gpu_.packed_bytes(shape); }
  int64_t packed_bytes(const FfnShape& shape) const override;
  int64_t packed_bytes(const MlaUpShape& shape) const override { return gpu_.packed_bytes(shape); }
  int64_t scratch_bytes(const Workload& workload) const override;

  int64_t host_scratch_bytes(const Workload& workload) const;  // With the mailbox.
  int64_t host_bytes_each(const FfnShape& shape) const;

  Buffers buffers(const Workload& workload) const;
  FfnShape batch_of(const FfnShape& shape) const;
  Workload pool_workload(const Workload& workload, int64_t pool) const;

 private:
  const Sizing& gpu_;
  const Sizing& host_;
  ExpertSplit split_;
};

}  // namespace shoal
