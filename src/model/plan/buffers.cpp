#include "model/plan/buffers.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "request/request.h"

namespace shoal {
namespace {

static_assert(RequestLimits::kTopLogprobs <= kMaxTopLogprobs);

}  // namespace

Workspace declare_workspace(const MemoryPlan& plan, ModelWeights& weights, const Sizing& sizing,
                            const Allocate& allocate) {
  const StepLimits& limits = plan.limits;
  const int64_t hidden = plan.model.hidden;
  Workspace space;
  SharedBuffers buffers(limits, plan.workload, sizing);
  const auto declare = [&] {
    place(space.residual, buffers.named("residual"), {limits.tokens, plan.model.residual_width()});
    if (const int64_t streams = plan.workload.streams; streams > 0) {
      place(space.coefficients, buffers.named("stream coefficients"),
            {limits.tokens, streams * (streams + 1)});
      if (plan.workload.delays_reads)
        place(space.reads, buffers.named("stream reads"), {limits.tokens, streams});
    }
    if (const int64_t snapshots = plan.workload.snapshots; snapshots > 0)
      place(space.snapshots, buffers.named("snapshots"), {limits.tokens, snapshots, hidden});
    if (std::ranges::any_of(plan.workload.moe, &MoeWorkload::routes_by_token)) {
      place(space.resolved, buffers.named("resolved tokens"), {limits.tokens});
    }
    space.normed = buffers.rows("normed", hidden);
    space.rounded = buffers.rounded_rows("normed", hidden);
    space.delta = buffers.rows("delta", hidden);
    place(space.head_input, sizing.activation_type(), buffers.named("head input"),
          {limits.logit_rows, hidden});
    place(space.logits, buffers.named("logits"), {limits.logit_rows, plan.model.vocab});
    if (weights.drafter && plan.model.draft_model) {
      space.features =
          buffers.rows("features", std::ssize(plan.model.draft_model->read_layers) * hidden);
    }
    if (weights.drafter) weights.drafter->declare_buffers(buffers);
    for (Layer& layer : weights.layers) {
      if (layer.ngrams) layer.ngrams->declare_buffers(buffers);
      layer.attention->declare_buffers(buffers);
      layer.ffn->declare_buffers(buffers);
    }
  };
  declare();
  buffers.allocate(allocate);
  declare();
  return space;
}

Tables declare_tables(const MemoryPlan& plan, std::span<const Layer> layers,
                      const Allocate& allocate) {
  const ModelConfig& model = plan.model;
  const Layout& layout = plan.layout;
  const int64_t count = std::ssize(layers);
  Tables tables{.rope = std::vector<View<float, 2>>(count)};
  for (int64_t layer = 0; layer < count; ++layer) {
    const int64_t width = layers[layer].attention->traits().rope_width;
    if (width == 0) {
      tables.rope[layer] = {nullptr, {plan.limits.context_length, 0}};
      continue;
    }
    int64_t first = 0;  // That rotates as this one does.
    while (first < layer &&
           (tables.rope[first].shape[1] != width || model.rope_of(first) != model.rope_of(layer))) {
      ++first;
    }
    if (first == layer) place(tables.rope[layer], allocate, {plan.limits.context_length, width});
    tables.rope[layer] = tables.rope[first];
  }
  if (model.moe) {
    place(tables.slot_of_expert, allocate, {count, layout.slot_tables * model.moe->experts});
  }
  if (layout.counts_load) place(tables.slot_tokens, allocate, {count, layout.experts_per_rank});
  place(tables.last_sampled_tokens, allocate, {plan.limits.draws()});
  return tables;
}

StepArrays declare_step_arrays(const ModelConfig& model, const StepLimits& limits,
                               const Allocate& allocate) {
  const int64_t queries = limits.tokens * (1 + RequestLimits::kScoredTokens);
  const int64_t tops = limits.tokens * RequestLimits::kTopLogprobs;
  StepArrays arrays;
  place(arrays.tokens, allocate, {limits.tokens});
  place(arrays.sequences, allocate, {limits.sequences});
  place(arrays.pages, allocate,
        {limits.requests * ceil_div(limits.context_length, limits.page_size)});
  if (limits.window_tokens > 0) place(arrays.window_pages, allocate, arrays.pages.shape);
  if (limits.recurrent) place(arrays.checkpoints, allocate, arrays.pages.shape);
  place(arrays.logit_rows, allocate, {limits.tokens});
  place(arrays.sampling, allocate, {limits.draws()});
  place(arrays.biases, allocate,
        {limits.requests * (RequestLimits::kLogitBiases + RequestLimits::kStopTokens)});
  place(arrays.masks, allocate, {limits.draws(), mask_words(model.vocab)});
  place(arrays.queries, allocate, {queries});
  place(arrays.sampled, allocate, {limits.draws()});
  place(arrays.answers, allocate, {queries});
  place(arrays.top_tokens, allocate, {tops});
  place(arrays.top_logprobs, allocate, {tops});
  return arrays;
}

int64_t pages_of_kind(const MemoryPlan& plan, PageKind kind) {
  const std::array counts{plan.kv_pages, plan.window_pages, plan.slots(), plan.checkpoints};
  return counts.at(static_cast<size_t>(kind));
}

KvPools declare_caches(const MemoryPlan& plan, std::span<const Layer> layers, const Sizing& sizing,
                       const Allocate& allocate) {
  const auto pages_of = [&](const CachePool& pool) {
    return 1 + pages_of_kind(plan, pool.array.kind);
  };
  KvPools kv;
  struct Place {
    int64_t layer, pool, index;
  };
  std::vector<Place> places;
  for (int64_t layer = 0; layer < std::ssize(layers); ++layer) {
    for (const CacheArray& array : layers[layer].attention->cache_arrays(plan.workload, sizing)) {
      const int64_t pool = std::ranges::find(kv.pools, array, &CachePool::array) - kv.pools.begin();
      if (pool == std::ssize(kv.pools)) kv.pools.push_back({array});
      places.push_back({layer, pool, std::ssize(kv.pools[pool].layers)});
      kv.pools[pool].layers.push_back(layer);
    }
  }
  for (CachePool& pool : kv.pools) {
    place(pool.memory, pool.array.type, allocate,
          {std::ssize(pool.layers) * pages_of(pool), pool.array.entries(plan.limits.page_size),
           pool.array.width});
  }
  kv.layers.resize(layers.size());
  for (const auto [layer, pool, index] : places) {
    const Activations<3>& memory = kv.pools[pool].memory;
    const int64_t pages = pages_of(kv.pools[pool]);
    if (memory.data != nullptr) kv.layers[layer].push_back(memory.rows(index * pages, pages));
  }
  return kv;
}

}  // namespace shoal
