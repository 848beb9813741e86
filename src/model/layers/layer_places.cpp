#include "model/layers/layer_places.h"

#include <fmt/ranges.h>

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "model/layers/kinds.h"

namespace shoal {
namespace {

constexpr const char* kPartition = "SGLANG_PP_LAYER_PARTITION";

Sources sources_at(const ModelConfig& model, int64_t layer) {
  return std::visit([&](const auto& kind) { return sources_of(kind, model, layer); },
                    model.layer(layer).attention);
}

// Adds up a layer's weights: all of them, and those that one token is multiplied by.
class ValueCounter final : public WeightSupplier {
 public:
  explicit ValueCounter(const ModelConfig& model) : model_(model) {}

  Vector vector(const std::vector<TensorName>& /*parts*/, int64_t /*size*/,
                const Adjust& /*adjust*/) override {
    return {};
  }
  View<const int32_t, 1> ids(const std::optional<TensorName>& /*name*/, int64_t /*size*/,
                             const Adjust& /*adjust*/) override {
    return {};
  }
  NgramTable table(const TensorName& /*name*/, int64_t /*vocab*/) override { return {}; }
  std::unique_ptr<Matrix> matrix(const std::vector<TensorName>& /*parts*/,
                                 const MatrixShape& shape) override {
    add(shape.rows() * shape.columns);
    return nullptr;
  }
  std::unique_ptr<Ffns> ffns(const FfnName& name, const FfnShape& shape) override {
    const int64_t each = 3 * shape.hidden * shape.width;
    held += each * shape.count;
    used += each * (name.experts.empty() ? 1 : model_.moe->top_k);
    return nullptr;
  }
  std::unique_ptr<MlaUp> mla_up(const TensorName& /*name*/, const MlaUpShape& shape) override {
    add(shape.heads * (shape.nope + shape.value) * shape.latent);
    return nullptr;
  }

  int64_t held = 0;
  int64_t used = 0;

 private:
  void add(int64_t values) {
    held += values;
    used += values;
  }

  const ModelConfig& model_;
};

// Each layer's share of the weights that are held, which bound memory and a large decode, plus its
// share of those that a token uses, which bound prefill. The ends have the vocabulary's tables.
std::vector<double> layer_costs(const ModelConfig& model) {
  const Layout one_rank = derive_layout(model, {});
  std::vector<int64_t> held;
  std::vector<int64_t> used;
  for (int64_t layer = 0; layer < model.layer_count(); ++layer) {
    ValueCounter counter(model);
    declare_layer({model, one_rank, layer, counter});
    held.push_back(counter.held);
    used.push_back(counter.used);
  }
  held.front() += model.vocab * model.hidden;
  held.back() += model.vocab * model.hidden;
  std::vector<double> costs(held.size());
  for (const std::vector<int64_t>* values : {&held, &used}) {
    const auto all = static_cast<double>(std::reduce(values->begin(), values->end()));
    for (size_t i = 0; i < costs.size(); ++i) costs[i] += static_cast<double>((*values)[i]) / all;
  }
  return costs;
}

// What ranges of layers a stage can have.
class Cuts {
 public:
  explicit Cuts(const ModelConfig& model) : model_(model), sources_(model.layer_count() + 1) {
    for (int64_t layer = 0; layer < model.layer_count() + model.drafter_layers(); ++layer) {
      const Sources sources = sources_at(model, layer);
      const int64_t source =
          std::min(sources.lender.value_or(layer), sources.selector.value_or(layer));
      for (int64_t cut = source + 1; cut <= std::min(layer, model.layer_count() - 1); ++cut)
        sources_[cut] = source;
    }
  }

  // The layer before `first` that it or a later one reads, if any.
  std::optional<int64_t> source_before(int64_t first) const { return sources_[first]; }
  // The exchange's buffers are sized from a stage's own experts.
  bool lacks_experts(Range layers) const {
    return model_.moe &&
           std::ranges::none_of(std::span(model_.layers).subspan(layers.first, layers.count),
                                &LayerSpec::has_experts);
  }

 private:
  const ModelConfig& model_;
  std::vector<std::optional<int64_t>> sources_;
};

std::vector<int64_t> given_starts(const ModelConfig& model, const LayoutOptions& options) {
  const std::vector<int64_t>& counts = options.stage_layers;
  const int64_t total = std::reduce(counts.begin(), counts.end());
  const std::string remedy = fmt::format("correct {}, or unset it for balanced stages", kPartition);
  if (std::ssize(counts) != options.pp || total != model.layer_count()) {
    throw invalid(fmt::format("{} gives {} layers to {} stages, and there are {} layers and "
                              "--pp-size is {}",
                              kPartition, total, counts.size(), model.layer_count(), options.pp),
                  remedy);
  }
  const Cuts cuts(model);
  std::vector<int64_t> starts;
  for (int64_t first = 0; const int64_t count : counts) {
    if (const auto source = cuts.source_before(first)) {
      throw invalid(
          fmt::format("{} starts a stage at layer {}, which must stay with layer {}, whose "
                      "keys are read after it",
                      kPartition, first, *source),
          remedy);
    }
    if (cuts.lacks_experts({first, count})) {
      throw invalid(fmt::format("{} makes a stage of layers {} to {}, and none of them has experts",
                                kPartition, first, first + count - 1),
                    remedy);
    }
    if (first > 0) starts.push_back(first);
    first += count;
  }
  return starts;
}

}  // namespace

// The cuts with the least sum of squared costs.
std::vector<int64_t> stage_starts(const ModelConfig& model, const LayoutOptions& options) {
  if (!options.stage_layers.empty()) return given_starts(model, options);
  struct Best {
    double squares = INFINITY;
    std::vector<int64_t> starts;
  };
  const std::vector<double> costs = layer_costs(model);
  const Cuts cuts(model);
  const int64_t layers = model.layer_count();
  std::vector<Best> before(layers + 1);  // For the layers before each, in the stages so far.
  before[0].squares = 0;
  for (int64_t stage = 0; stage < options.pp; ++stage) {
    std::vector<Best> with(layers + 1);
    for (int64_t first = 0; first < layers; ++first) {
      double cost = 0;
      for (int64_t end = first + 1; end <= layers && !cuts.source_before(first); ++end) {
        cost += costs[end - 1];
        const double squares = before[first].squares + cost * cost;
        if (squares >= with[end].squares || cuts.lacks_experts({first, end - first})) continue;
        with[end] = {squares, before[first].starts};
        if (first > 0) with[end].starts.push_back(first);
      }
    }
    if (std::isinf(with[layers].squares)) {
      throw invalid(
          fmt::format("this model's {} layers make at most {} stage{}, not {}{}", layers, stage,
                      stage == 1 ? "" : "s", options.pp,
                      stage < layers ? ": a layer stays with any whose keys it reads, and with "
                                       "experts each stage needs some"
                                     : ""),
          fmt::format("use --pp-size {} or less", stage));
    }
    before = std::move(with);
  }
  return before[layers].starts;
}

// Equal layers are dealt out in turn, so that no rank has more than one above another's number of
// any of their arrays.
std::vector<int64_t> kv_homes(const ModelConfig& model, const Layout& layout) {
  std::vector<int64_t> homes(model.layer_count(), -1);
  for (int64_t stage = 0; stage < layout.stages; ++stage) {
    const Range layers = layout.layers_of(stage, model);
    int64_t turn = 0;
    for (int64_t first = layers.first; layers.holds(first); ++first) {
      if (homes[first] >= 0) continue;
      const Sources sources = sources_at(model, first);
      if (sources.lender) homes[first] = homes[*sources.lender];
      for (int64_t layer = first; sources.has_full_pages && layers.holds(layer); ++layer) {
        if (model.layer(layer).attention == model.layer(first).attention)
          homes[layer] = turn++ % layout.kv_ways;
      }
    }
  }
  return homes;
}

}  // namespace shoal
