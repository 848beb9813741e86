#pragma once

#include <functional>
#include <variant>

#include "compute/ops/device.h"
#include "model/decoder/model_weights.h"

namespace shoal {

// Is told the bytes packed so far. It may throw to stop the load.
using LoadProgress = std::function<void(int64_t bytes)>;

struct LoadedWeights {
  ModelWeights weights;
  Layout layout;  // As it was then.
  // All that the supplier gave out, in order.
  std::vector<Buffer> vectors;  // The memory behind each Vector.
  std::vector<std::variant<Matrix*, Ffns*, MlaUp*>> packed;
  std::vector<HostTable> tables;
  std::vector<Buffer> mapped;  // Their pages, which stay until the device has let go of them.
};

// What one rank reads, in the order in which it is packed.
std::vector<TensorUse> tensor_uses(const ModelConfig& model, const Layout& layout, bool with_mtp);

// Those of a rank that has the whole model.
std::vector<AdapterSite> all_adapter_sites(const ModelConfig& model);

// Of every tensor that any rank reads, so it is the same in every layout.
Fingerprint fingerprint_of(const ModelConfig& model, bool with_mtp, TensorSource& source);

// Which expert each of a rank's slots holds, in every layer and then the drafter's.
using HeldExperts = std::vector<std::vector<int32_t>>;

// Is told what will be read.
using OpenSource = std::function<std::unique_ptr<TensorSource>(const std::vector<TensorUse>&)>;

// Reads the experts that `layout` gives this rank into those of its slots that hold others. It
// opens the source only if there are any, and needs device memory for one expert more.
void load_experts(const ModelConfig& model, const Layout& layout, const HeldExperts& held,
                  const ModelWeights& weights, const OpenSource& open, Device& device);

// Checks every tensor's name, shape and type before it reads the first, so that a bad last file
// is reported at once.
LoadedWeights load_weights(const ModelConfig& model, const Layout& layout, bool with_mtp,
                           TensorSource& source, Device& device, const LoadProgress& progress);

// Reads another checkpoint of the same model over them, with the experts in `held`. It allocates
// nothing on the device. If it throws, the weights are a mixture.
void reload_weights(const ModelConfig& model, const HeldExperts& held, TensorSource& source,
                    Device& device, const LoadProgress& progress, LoadedWeights& loaded);

}  // namespace shoal
