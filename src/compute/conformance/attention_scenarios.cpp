#include <cmath>

#include "compute/conformance/scenarios.h"

namespace shoal::conformance {
namespace {

// The standard deviation of a scaled score: enough that a few keys stand out.
constexpr float kScoreSpread = 1.5F;

float softmax_scale(int64_t key_width) {
  return kScoreSpread / std::sqrt(static_cast<float>(key_width));
}

// An error in a score is a relative error in that key's weight, which may then be rounded too.
// `entries` is the variance of the keys and values themselves.
double attention_variance(const Precision& precision, int64_t key_width, int64_t keys,
                          double entries = 0) {
  return kScoreSpread * kScoreSpread * (precision.gemm(key_width) + entries) +
         precision.gemm(keys) + entries;
}

// All but the reserved page, whose contents are arbitrary. Stores are compared with a `reference`
// that keeps FP32, so that a value on the edge between two FP8 codes may take either.
Result read_cache(Rig& rig, const KvLayer& cache, const Fp8Entry& entry, double variance) {
  const auto [pages, page_size, width] = cache.shape;
  Result result{"cache", {}, entry.values(), cache.type, variance + kFp8SubnormalVariance};
  if (cache.type == DType::kFp8) {
    const View<float, 2> words(reinterpret_cast<float*>(cache.data),
                               {pages * page_size, width / 4});
    const std::vector<float> raw = rig.read("cache", words).values;
    result.values.resize(pages * page_size * entry.values());
    for (int64_t slot = 0; slot < pages * page_size; ++slot) {
      entry.read(reinterpret_cast<const std::byte*>(raw.data()) + slot * width,
                 &result.values[slot * entry.values()]);
    }
  } else {
    result = rig.read("cache", cache, variance);
  }
  result.values.erase(result.values.begin(), result.values.begin() + page_size * entry.values());
  return result;
}

// Makes one value of the last sequence's first key NaN, if there is another sequence to compare.
std::vector<float> cache_with_fault(const Batch& batch, Random& random, int64_t width,
                                    int64_t column) {
  std::vector<float> cache = batch.random_cache(random, width);
  const int64_t last = std::ssize(batch.sequences) - 1;
  if (last > 0 && batch.sequences[last].length > 0)
    cache[batch.slot(last, 0) * width + column] = kNan;
  return cache;
}

}  // namespace

Workload Mla::workload(const Batch& batch) const {
  Workload workload = batch.workload();
  workload.mla = {{up, rope, batch.rows(), top_k, group}};
  workload.fp8_cache = fp8;
  return workload;
}

Activations<3> Mla::rows(Rig& rig, const Batch& batch, Random& random, int64_t width) const {
  return rig.activations<3>({batch.rows(), up.heads, width},
                            batch.random_rows(random, up.heads * width));
}

Results Mla::store(Rig& rig, const Batch& batch) const {
  Random random(1);
  const MlaStore op{
      .tokens = rig.list(batch.tokens),
      .query = rows(rig, batch, random, query()),
      .compressed = rig.activations<2>({batch.rows(), entry()}, batch.random_rows(random, entry())),
      .gain = rig.list(random.normals(up.latent, 0.2F, 1)),
      .epsilon = 0.25F,
      .rope = batch.random_rope(rig, random, rope),
      .cache = batch.place_cache(rig, layout(), fp8 && !rig.is_reference())};
  rig.run(op);
  return {rig.read("query", op.query, summing(2)),
          read_cache(rig, op.cache, layout(), summing(up.latent))};
}

Results Mla::project(Rig& rig, const Batch& batch) const {
  Random random(2);
  const MlaUp* weights = rig.random_weights(up, random);
  const MlaAbsorb absorb{rows(rig, batch, random, query()), weights,
                         rig.activations<3>({batch.rows(), up.heads, entry()})};
  const MlaValues values{rows(rig, batch, random, up.latent), weights,
                         rig.activations<3>({batch.rows(), up.heads, up.value})};
  rig.run(absorb);
  rig.run(values);
  return {rig.read("absorbed", absorb.out, rig.precision().head_gemm(up.nope, up)),
          rig.read("values", values.out, rig.precision().head_gemm(up.latent, up))};
}

Results Mla::decode(Rig& rig, const Batch& batch) const {
  Random random(3);
  const MlaDecode op{.query = rows(rig, batch, random, entry()),
                     .cache = batch.place_cache(
                         rig, layout(), fp8, cache_with_fault(batch, random, entry(), entry() - 1)),
                     .sequences = batch.place(rig),
                     .softmax_scale = softmax_scale(entry()),
                     .out = rig.activations<3>({batch.rows(), up.heads, up.latent}),
                     .selected = top_k > 0
                                     ? batch.pooled(group).random_selection(rig, random, top_k)
                                     : View<int32_t, 2>{},
                     .group = group};
  rig.run(op);
  return {rig.read("out", op.out,
                   attention_variance(rig.precision(), entry(), batch.workload().max_length))};
}

Results Mla::prefill(Rig& rig, const Batch& batch) const {
  Random random(4);
  const MlaUp* weights = rig.random_weights(up, random);
  const Activations<3> queries = rows(rig, batch, random, query());
  const KvLayer cache =
      batch.place_cache(rig, layout(), fp8, cache_with_fault(batch, random, entry(), entry() - 1));
  const View<PageId, 1> pages = rig.list(batch.page_list);
  const Activations<3> out = rig.activations<3>({batch.rows(), up.heads, up.value});
  LowRank adapted;
  RowAdapters adapters;
  if (low_rank > 0) {
    adapted =
        random_low_rank(rig, random, {1, up.heads * (up.nope + up.value), up.latent}, low_rank);
    adapters = random_adapters(rig, random, std::ssize(batch.sequences));
  }
  for (int64_t i = std::ssize(batch.sequences) - 1; i >= 0; --i) {
    const auto [first, tokens, length, first_page, state] = batch.sequences[i];
    rig.run(MlaPrefill{queries.rows(first, tokens), cache,
                       pages.rows(first_page, ceil_div(length, batch.page_size)), length, weights,
                       softmax_scale(query()), out.rows(first, tokens), adapted,
                       adapters.rows(i, 1)});
  }
  const Precision& precision = rig.precision();
  // With an adapter, keys and values are stored once more.
  const double expanded =
      precision.head_gemm(up.latent, up) + (low_rank > 0 ? 2 : 1) * rounding(precision.cache);
  return {rig.read("out", out,
                   attention_variance(precision, query(), batch.workload().max_length, expanded))};
}

Workload Gqa::workload(const Batch& batch) const {
  Workload workload = batch.workload();
  workload.gqa = {*this};
  workload.fp8_cache = fp8;
  return workload;
}

Activations<3> Gqa::rows(Rig& rig, const Batch& batch, Random& random, int64_t count) const {
  return rig.activations<3>({batch.rows(), count, head_dim},
                            batch.random_rows(random, count * head_dim));
}

Results Gqa::norm(Rig& rig, const Batch& batch) const {
  Random random(8);
  const int64_t tokens = batch.rows();
  const int64_t width = heads * head_dim;
  const auto rows_of = [&](int64_t columns) {
    return rig.activations<2>({tokens, columns}, batch.random_rows(random, columns));
  };
  const QkSquares own{rows_of(width), rows_of(kv_heads * head_dim), rig.floats<2>({tokens, 2})};
  rig.run(own);

  std::vector<float> sums = random.normals(norm_ranks * tokens * 2);
  for (float& sum : sums) sum *= sum * static_cast<float>(width);
  const QkNorm op{.query = rows_of(width),
                  .key = rows_of(kv_heads * head_dim),
                  .squares = rig.floats<3>({norm_ranks, tokens, 2}, sums),
                  .query_gain = rig.list(random.normals(width, 0.2F, 1)),
                  .key_gain = rig.list(random.normals(kv_heads * head_dim, 0.2F, 1)),
                  .epsilon = 0.25F};
  rig.run(op);
  const double variance = summing(norm_ranks + 2);
  return {rig.read("squares", own.out, summing(width)), rig.read("query", op.query, variance),
          rig.read("key", op.key, variance)};
}

Results Gqa::store(Rig& rig, const Batch& batch) const {
  Random random(5);
  const GqaStore op{.tokens = rig.list(batch.tokens),
                    .query = rows(rig, batch, random, heads),
                    .key = rows(rig, batch, random, kv_heads),
                    .value = rows(rig, batch, random, kv_heads),
                    .rope = batch.random_rope(rig, random, rope()),
                    .cache = batch.place_cache(rig, layout(), fp8 && !rig.is_reference())};
  rig.run(op);
  return {rig.read("query", op.query, summing(2)), read_cache(rig, op.cache, layout(), summing(2))};
}

Results Gqa::attend(Rig& rig, const Batch& batch) const {
  Random random(6);
  const GqaAttention op{
      .query = rows(rig, batch, random, heads),
      .cache = batch.place_cache(rig, layout(), fp8, cache_with_fault(batch, random, entry(), 0)),
      .sequences = batch.place(rig),
      .softmax_scale = softmax_scale(head_dim),
      .out = rig.activations<3>({batch.rows(), heads, head_dim})};
  rig.run(op);
  return {rig.read("out", op.out,
                   attention_variance(rig.precision(), head_dim, batch.workload().max_length))};
}

Workload Window::workload(const Batch& batch) const {
  Workload workload = batch.workload();
  workload.window.emplace_back(*this).max_tokens = batch.rows();
  workload.fp8_cache = fp8;
  return workload;
}

Results Window::store(Rig& rig, const WindowBatch& batch) const {
  Random random(9);
  const int64_t rows = batch.rows();
  const WindowStore op{
      .tokens = rig.list(batch.tokens),
      .query = rig.activations<3>({rows, heads, width}, batch.random_rows(random, heads * width)),
      .key = rig.activations<2>({rows, width}, batch.random_rows(random, width)),
      .gain = rig.list(random.normals(width, 0.2F, 1)),
      .epsilon = 0.25F,
      .rope = batch.random_rope(rig, random, rope),
      .window = batch.window.place_cache(rig, layout(), fp8 && !rig.is_reference()),
      .norms_query = norms_query};
  rig.run(op);
  const double variance = summing(width + 2);
  return {rig.read("query", op.query, variance), read_cache(rig, op.window, layout(), variance)};
}

WindowAttention Window::place(Rig& rig, const WindowBatch& batch) const {
  Random random(10);
  const Shape<3> shape{batch.rows(), heads, width};
  std::vector<float> recent = batch.window.random_cache(random, width);
  if (const StepToken& faulty = batch.tokens[batch.sequences.back().first_token];
      batch.sequences.size() > 1 && !faulty.is_padding()) {
    recent[faulty.window_slot * width + width - 1] = kNan;
  }
  // Sinks range from those that take almost nothing to those that outweigh all the keys.
  WindowAttention op{.query = rig.activations<3>(shape, batch.random_rows(random, heads * width)),
                     .window = batch.window.place_cache(rig, layout(), fp8, recent),
                     .window_tokens = window_tokens,
                     .sequences = batch.place_with_window(rig),
                     .sinks = rig.list(random.normals(heads, 2, 4)),
                     .softmax_scale = softmax_scale(width),
                     .rope = batch.random_rope(rig, random, rope),
                     .out = rig.activations<3>(shape)};
  if (takes_tokens) {
    std::vector<StepToken> tokens = batch.tokens;
    for (StepToken& token : tokens) token.position /= 2;
    op.tokens = rig.list(tokens);
  }
  if (ratio > 0) {
    const Batch entries = batch.pooled(ratio);
    op.pooled = entries.place_cache(rig, layout(), fp8, entries.random_cache(random, width));
    if (top_k > 0) op.selected = entries.random_selection(rig, random, top_k);
  }
  return op;
}

Results Window::attend(Rig& rig, const WindowBatch& batch) const {
  const WindowAttention op = place(rig, batch);
  rig.run(op);
  const int64_t keys = window_tokens + op.pooled_entries(batch.workload().max_length - 1);
  return {rig.read("out", op.out, attention_variance(rig.precision(), width, keys))};
}

Workload Pooling::workload(const Batch& batch) const {
  Workload workload = batch.workload();
  workload.pools.emplace_back(*this).max_tokens = batch.rows();
  workload.fp8_cache = fp8;
  return workload;
}

PoolKeys Pooling::place(Rig& rig, const WindowBatch& batch) const {
  Random random(11);
  const int64_t channels = series * width;
  const Shape<3> kept{in_slots ? batch.state_slots : batch.window.pages, kKeptStates, 2 * channels};
  std::vector<float> states(Extents<3>::dense(kept).elements(), kNan);
  for (int64_t s = 0; s < std::ssize(batch.sequences); ++s) {
    const int64_t before = batch.sequences[s].length - batch.sequences[s].tokens - 1;
    if (before < 0 || (in_slots && (before + 1) % ratio == 0)) continue;
    const int64_t page = in_slots ? static_cast<int64_t>(batch.sequences[s].state.slot)
                                  : batch.window.slot(s, before) / batch.page_size;
    std::ranges::copy(random.normals(kept[2]),
                      &states[(page * kKeptStates + before % kKeptStates) * kept[2]]);
  }
  const View<float, 2> projected =
      rig.floats<2>({batch.rows(), 2 * channels}, batch.random_rows(random, 2 * channels));
  PoolKeys op{
      .values = projected.slice(1, 0, channels),
      .gates = projected.slice(1, channels, channels),
      .bias = rig.floats<2>({ratio, channels}, random.normals(ratio * channels), Strides::kDense),
      .gain = rig.list(random.normals(width, 0.2F, 1)),
      .epsilon = 0.25F,
      .rope = batch.random_rope(rig, random, rope),
      .sequences = in_slots ? batch.place(rig) : batch.place_with_window(rig),
      .states = rig.floats<3>(kept, states, Strides::kDense)};
  if (in_slots) op.norm_bias = rig.list(random.normals(width, 0.5F));
  if (keeps_unrotated) op.unrotated = rig.activations<2>({batch.rows(), width});
  const Batch entries = batch.pooled(ratio);
  if (for_index) {
    op.index = empty_index(rig, entries, width);
  } else {
    op.cache =
        entries.place_cache(rig, Fp8Entry::mla(width - rope, rope), fp8 && !rig.is_reference());
  }
  return op;
}

Results Pooling::read(Rig& rig, const PoolKeys& op) const {
  // Each position rounds a logarithm that may be as large as 8, and that is a relative error in the
  // weights after it.
  const double pooling = summing(series * ratio * 8 * 8) + (in_slots ? 2 * summing(width) : 0);
  const double variance = pooling + 2 * summing(width);
  Results results{for_index
                      ? read_index(rig, op.index, variance)
                      : read_cache(rig, op.cache, Fp8Entry::mla(width - rope, rope), variance),
                  rig.read("states", op.states, pooling)};
  results[1].width = series * width;  // Means and logarithms each have their own size.
  if (keeps_unrotated) results.push_back(rig.read("unrotated", op.unrotated, variance));
  return results;
}

Results Pooling::pool(Rig& rig, const WindowBatch& batch) const {
  const PoolKeys op = place(rig, batch);
  rig.run(op);
  return read(rig, op);
}

}  // namespace shoal::conformance
