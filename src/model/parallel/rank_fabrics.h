#pragma once

#include "compute/ops/fabric.h"

namespace shoal {

// The ranks that have this one's place in the stages beside its own, or null at an end. Each fabric
// joins two ranks, of which the earlier stage's is the first.
struct Neighbours {
  Fabric* previous = nullptr;
  Fabric* next = nullptr;
};

// All of one rank's. Those that would reach no other rank are null.
struct RankFabrics {
  std::unique_ptr<Fabric> stage;
  std::unique_ptr<Fabric> previous;
  std::unique_ptr<Fabric> next;

  Neighbours neighbours() const { return {previous.get(), next.get()}; }
  Fabric* any() const { return (stage ? stage : next ? next : previous).get(); }
  void abort() const {
    for (Fabric* fabric : {stage.get(), previous.get(), next.get()}) {
      if (fabric != nullptr) fabric->abort();
    }
  }
};

}  // namespace shoal
