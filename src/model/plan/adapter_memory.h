#pragma once

#include "model/plan/buffers.h"

namespace shoal {

// A rank's slots for LoRA adapters.
struct AdapterMemory {
  struct Target {
    AdapterSite site;
    int64_t rank = 0;
    Activations<3> factors;  // [matrices, slots, a LowRank's `down` and then its `up`]
  };

  std::vector<Target> targets;
  View<int32_t, 2> ranks;  // [slots, targets]
  Adapters adapters;

  // What must move with one of a layer's experts.
  std::vector<std::span<std::byte>> memory_of(int64_t layer, int64_t expert_slot) const;
  int64_t most_expert_bytes() const;  // Those of all of one layer's.
};

AdapterMemory declare_adapters(const MemoryPlan& plan, std::span<const AdapterSite> sites,
                               const Sizing& sizing, const Allocate& allocate);

// Throws an Error if no module of the model is a target.
std::vector<std::string> adapter_warnings(const ModelConfig& model, const AdapterOptions& options);

}  // namespace shoal
