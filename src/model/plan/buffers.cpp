#include "model/plan/buffers.h"

#include <algorithm>
#include <map>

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
    if (weights.head) {
      place(space.head_input, sizing.activation_type(), buffers.named("head input"),
            {limits.logit_rows, hidden});
      place(space.logits, buffers.named("logits"), {limits.logit_rows, plan.model.vocab});
    }
    if (limits.mtp && plan.model.draft_model) {
      space.features =
          buffers.rows("features", std::ssize(plan.model.draft_model->read_layers) * hidden);
    }
    for (Sublayer* sublayer : weights.sublayers()) sublayer->declare_buffers(buffers);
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
    const int64_t width =
        layers[layer].attention ? layers[layer].attention->traits().rope_width : 0;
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
  if (limits.borrowed_positions == 0) return arrays;
  const int64_t listed =
      limits.borrowed_positions / limits.page_size +
      limits.requests * ceil_div(limits.draft_tokens + limits.page_size, limits.page_size);
  place(arrays.lent_pages, allocate, {listed});
  place(arrays.borrowed_pages, allocate, {listed});
  place(arrays.borrowed_tokens, allocate, {limits.tokens});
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
  const Layout& layout = plan.layout;
  KvPools kv;
  struct Place {
    int64_t layer, pool, index;  // The index is -1 away from the layer's home.
  };
  std::vector<Place> places;
  std::map<std::pair<int64_t, int64_t>, int64_t> held;  // Layers, by pool and home.
  for (int64_t layer = 0; layer < std::ssize(layers); ++layer) {
    if (!layers[layer].attention) continue;
    const std::vector<CacheArray> arrays =
        layers[layer].attention->cache_arrays(plan.workload, sizing);
    for (int64_t place = 0; place < std::ssize(arrays); ++place) {
      const CacheArray& array = arrays[place];
      const bool is_split = array.kind == PageKind::kFull && layout.home_of(layer);
      const int64_t home = is_split ? *layout.home_of(layer) : layout.kv_rank();
      const int64_t index =
          std::ranges::find_if(kv.pools,
                               [&](const CachePool& pool) {
                                 return pool.array == array && pool.is_split == is_split;
                               }) -
          kv.pools.begin();
      if (index == std::ssize(kv.pools)) kv.pools.push_back({.array = array, .is_split = is_split});
      CachePool& pool = kv.pools[index];
      const int64_t count = ++held[{index, home}];
      pool.allocated_layers = std::max(pool.allocated_layers, count + (is_split ? 1 : 0));
      const bool is_away = home != layout.kv_rank();
      places.push_back({layer, index, is_away ? -1 : count - 1});
      if (is_away) continue;
      pool.layers.push_back(layer);
      pool.places.push_back(place);
    }
  }
  const Range own_layers = layout.layers_of(layout.stage, plan.model);
  if (plan.limits.records_experts) {
    static_assert(sizeof(int32_t) == size_of(DType::kF32));
    kv.pools.push_back(
        {.array = {"routed experts", DType::kF32, own_layers.count * plan.model.moe->top_k},
         .layers = {own_layers.first},
         .holds_experts = true});
  }
  for (CachePool& pool : kv.pools) {
    place(pool.memory, pool.array.type, allocate,
          {pool.allocated_layers * pages_of(pool), pool.array.entries(plan.limits.page_size),
           pool.array.width});
    pool.memory.shape[0] = std::ssize(pool.layers) * pages_of(pool);
    if (!pool.holds_experts) continue;
    kv.experts = {
        reinterpret_cast<int32_t*>(pool.memory.data),
        {pages_of(pool) * plan.limits.page_size, own_layers.count, plan.model.moe->top_k}};
  }
  kv.layers.resize(layers.size());
  kv.lent.resize(layers.size());
  for (const auto [layer, pool_index, index] : places) {
    const CachePool& pool = kv.pools[pool_index];
    if (pool.memory.data == nullptr) continue;
    const auto array_at = [&](int64_t at) {
      return pool.memory.rows(at * pages_of(pool), pages_of(pool));
    };
    const Activations<3> borrowed = array_at(pool.allocated_layers - 1);
    kv.layers[layer].push_back(index < 0 ? borrowed : array_at(index));
    if (pool.is_split)
      kv.lent[layer].push_back({index < 0 ? Activations<3>{} : array_at(index), borrowed});
  }
  return kv;
}

}  // namespace shoal
