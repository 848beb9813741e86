#pragma once

#include <functional>
#include <string>
#include <vector>

#include "model/parallel/layout.h"

namespace shoal {

// What is wrong with a layout, and the flag whose change is most likely to be wanted.
struct LayoutFlaw {
  std::string cause;
  const char* flag = nullptr;
  int64_t LayoutOptions::* value = nullptr;
  std::string other_remedy;
};

// Layers tell it what must divide over the ranks, and it notes what does not.
class SplitCheck {
 public:
  SplitCheck(const ModelConfig& model, const LayoutOptions& options)
      : model_(model), options_(options), layout_(derive_layout(model, options)) {}

  // Until the next call, heads are split over all of a group's ranks, or else Layout::head_ways().
  void span_group(bool spans) { spans_group_ = spans; }
  int64_t attention_ways() const {
    return spans_group_ ? layout_.attention_tp : std::max<int64_t>(layout_.head_ways(), 1);
  }
  // These three return false for a flaw. `kind` is as in "KV", and `what` as in "a KV projection".
  bool attention_parts(std::string_view parts, int64_t count);
  bool heads(const char* kind, int64_t count, bool may_replicate = false);
  bool attention_width(const char* what, int64_t width, int64_t ways);
  void expert_width(int64_t width);
  void dense_width(int64_t width);

  // The layers' flaws and the whole model's, each once, in the order in which they are reported.
  std::vector<LayoutFlaw> flaws() const;

 private:
  void add_attention_flaw(std::string cause);

  const ModelConfig& model_;
  LayoutOptions options_;
  Layout layout_;
  bool spans_group_ = false;
  std::vector<LayoutFlaw> attention_;
  std::vector<LayoutFlaw> experts_;
  std::vector<LayoutFlaw> dense_;
};

using CheckLayers = std::function<void(SplitCheck&)>;

// Throws an Error with the numbers and the nearest values that would work, if there is any flaw.
void require_no_flaws(const ModelConfig& model, const LayoutOptions& options,
                      const CheckLayers& check_layers);

}  // namespace shoal
