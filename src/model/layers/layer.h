#pragma once

#include <memory>

#include "model/layers/layer_coroutine.h"
#include "model/layers/pass.h"
#include "model/layers/residual.h"
#include "model/layers/shared_buffers.h"
#include "model/layers/weight_declarer.h"

namespace shoal {

// A layer's attention or its FFN, on one rank. Making it declares its weights. The planner and the
// runner then make the same calls of it, so the plan is what the runner allocates.
class Sublayer {
 public:
  virtual ~Sublayer() = default;

  // Adds the shapes that it will give to ops.
  virtual void declare_calls(const StepLimits& limits, Workload& workload) const = 0;
  virtual void declare_buffers(SharedBuffers& /*buffers*/) {}
};

inline void add_fp32_call(Workload& workload, const Matrix& matrix) {
  add_call(workload.matrices, matrix.shape());
  add_call(workload.fp32_matrices, matrix.shape());
}

struct AttentionTraits {
  int64_t heads = 0;  // This rank's.
  int64_t rope_width = 0;
  int64_t extra_kernels = 0;  // In a decode graph, beyond those of a usual layer.
  // Its rows cannot be shared, so its heads are split over all of a group's ranks.
  bool spans_group = false;
};

class AttentionSublayer : public Sublayer {
 public:
  virtual AttentionTraits traits() const = 0;
  virtual std::vector<CacheArray> cache_arrays(const Workload& workload,
                                               const Sizing& sizing) const = 0;

  // Reads space.normed, adds the pass's entries to the cache, and attends for each of its runs.
  virtual void attend(const Pass& pass) const = 0;
  // Then writes this rank's part of the output to space.delta.
  virtual void project(const Pass& pass) const = 0;
};

class FfnSublayer : public Sublayer {
 public:
  // From space.normed to space.delta.
  virtual LayerCoroutine run(const Pass& pass) const = 0;
  // Any more of its output, which is whole on every rank and so must stay out of their sum.
  virtual Activations<2> apart(const Pass& /*pass*/) const { return {}; }
  // This rank's routed experts, if it has any.
  virtual const Ffns* experts() const { return nullptr; }

 protected:
  static FfnRows group_rows(const Pass& pass) {
    return {pass.routed_tokens(), pass.live(pass.space.normed), pass.live(pass.space.delta),
            pass.live(pass.space.rounded)};
  }
};

// Adds to the residual before a layer. See LookUpNgrams.
class NgramSublayer : public Sublayer {
 public:
  // It takes in the addends first.
  virtual void run(const Pass& pass, const Addends& addends) const = 0;
};

// What another stage has is null. A stage's last two parts are the first two of the next layer, so
// that it hands on nothing but rows of the Workspace.
struct Layer {
  std::unique_ptr<NgramSublayer> ngrams;  // Or null.
  ResidualNorm attention_norm;
  std::unique_ptr<AttentionSublayer> attention;
  ResidualNorm ffn_norm;
  std::unique_ptr<FfnSublayer> ffn;
};

// The parts that this rank's stage has.
Layer declare_layer(const WeightDeclarer& weights);

// What the layers' cached state asks of pages and of steps.
struct CacheNeeds {
  int64_t page_multiple = 1;  // Of tokens.
  int64_t window_tokens = 0;  // See StepLimits.
  bool recurrent = false;
  int64_t most_draft_tokens = INT64_MAX;
  bool takes_long_rows = true;  // See StepLimits::long_row_tokens.
  // Some layer can attend at a home only for the heads that the home has.
  bool homes_need_heads = false;
};

CacheNeeds cache_needs(const ModelConfig& model);

// Throws an Error, with the numbers and the nearest values that would work, unless every layer
// divides over the ranks. It gives each layer its stage and its home.
Layout make_layout(const ModelConfig& model, const LayoutOptions& asked);

}  // namespace shoal
