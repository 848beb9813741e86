#pragma once

// What the leader asks of a rank's weights while it serves. See docs/training.md.

#include <optional>
#include <variant>

#include "base/error.h"
#include "model/checkpoint/fingerprint.h"

namespace shoal {

// The checkpoint that a server started with, or one of its updates.
struct WeightSet {
  int64_t number = 0;  // 0 is the first, which each node finds by its own flags.
  std::string path;
  std::string load_format;
  std::optional<std::string> commit;  // Of a model on the hub.
  bool holds_draft_model = false;
  std::vector<uint32_t> checksums;  // Of its Fingerprint, once the ranks have checked it.
};

// Changes nothing, and so runs beside steps. Orders that do need a rank with none in flight.
struct CheckWeights {
  WeightSet weights;
  int64_t serving = 0;  // The number of the set that a failed update goes back to.
};

// Restores the weights' memory, if that is released. A rank that has them already reads nothing.
struct LoadWeights {
  WeightSet weights;
  bool must_succeed = false;  // Or else the rank is lost.
};

// Which memory is kept. Weights that were released must be loaded again.
struct KeepMemory {
  bool weights = true;
  bool caches = true;
};

// Like CheckWeights, for a LoRA adapter.
struct CheckAdapter {
  std::string path;
};

// The adapter with this identity: the one last checked, the slot's own, or else that at `path`.
struct InstallAdapter {
  std::string path;
  std::string identity;
  int64_t slot = 0;
};

using WeightOrder =
    std::variant<CheckWeights, LoadWeights, KeepMemory, CheckAdapter, InstallAdapter>;

inline bool runs_beside_steps(const WeightOrder& order) {
  return std::holds_alternative<CheckWeights>(order) || std::holds_alternative<CheckAdapter>(order);
}

struct WeightAnswer {
  std::optional<std::string> problem;
  bool has_written = false;  // Over its weights.
  Fingerprint fingerprint;   // For a check. Only a replica's first rank names the tensors.
  std::string identity;      // Of a checked adapter.
};

}  // namespace shoal
