#include "model/layers/indexer.h"

namespace shoal {
namespace {

// The index is always FP8, except that `reference` rounds nothing unless it is asked to.
DType index_type(const Workload& workload, const Sizing& sizing) {
  return workload.fp8_cache || sizing.cache_type() != DType::kF32 ? DType::kFp8 : DType::kF32;
}

}  // namespace

Indexer::Indexer(const IndexerSpec& spec, int64_t query_rank, int64_t rope, int64_t ratio,
                 const WeightDeclarer& weights)
    : spec_(spec), layer_(weights.layer()), rope_(rope), ratio_(ratio) {
  const TensorNames::Indexer& names = weights.model().names.indexer;
  const int64_t hidden = weights.model().hidden;
  query_weight_ = weights.matrix({{names.query, spec_.heads * spec_.head_dim}}, query_rank);
  if (ratio == 0) {
    key_weight_ = weights.matrix({{names.key, spec_.head_dim}}, hidden);
    key_gain_ = weights.gain(names.key_norm, spec_.head_dim);
    key_bias_ = weights.biases({{names.key_norm, spec_.head_dim}});
  }
  head_weight_ = weights.unquantized({{names.head_weights, spec_.heads}}, hidden);
}

IndexCache Indexer::cache_of(std::span<const Activations<3>> arrays) {
  const Activations<3>& scales = arrays[1];
  return {arrays[0], {scales.as<float>().data, {scales.shape[0], scales.shape[1]}}};
}

// None if it would list every block.
int64_t Indexer::shortlist_blocks(const StepLimits& limits) const {
  const int64_t listed_tokens = spec_.shortlist_blocks * spec_.block_keys * tokens_per_key();
  return listed_tokens < limits.context_length ? spec_.shortlist_blocks : 0;
}

void Indexer::declare_calls(const StepLimits& limits, int64_t top_k, Workload& workload) const {
  add_call(workload.matrices, query_weight_->shape());
  if (key_weight_) add_call(workload.matrices, key_weight_->shape());
  add_fp32_call(workload, *head_weight_);
  add_call(workload.index,
           {spec_.heads, spec_.head_dim, top_k, rope_, limits.absorbed_tokens, pairing(),
            tokens_per_key(), /*pooled=*/ratio_ > 0, shortlist_blocks(limits), spec_.block_keys,
            spec_.makes_shortlist && shortlist_blocks(limits) > 0});
}

void Indexer::declare_buffers(SharedBuffers& buffers) {
  const int64_t tokens = buffers.limits().tokens;
  query_ = buffers.rows("index query", spec_.heads * spec_.head_dim);
  if (key_weight_) key_ = buffers.rows("index key", spec_.head_dim);
  place(query_codes_, index_type(buffers.workload(), buffers.sizing()),
        buffers.named("index query codes"), {tokens, spec_.heads, spec_.head_dim});
  place(head_weights_, buffers.named("index head weights"), {tokens, spec_.heads});
  if (const int64_t blocks = shortlist_blocks(buffers.limits()); blocks > 0)
    place(shortlist_, buffers.named("index shortlist"), {tokens, blocks});
}

std::vector<CacheArray> Indexer::cache_arrays(const Workload& workload,
                                              const Sizing& sizing) const {
  return {{.name = "index",
           .type = index_type(workload, sizing),
           .width = spec_.head_dim,
           .tokens_per_entry = tokens_per_key()},
          {.name = "index scale", .width = 1, .tokens_per_entry = tokens_per_key()}};
}

// Constant factors of a score are left out.
void Indexer::select(const Pass& pass, std::span<const Activations<3>> arrays,
                     const ConstActivations<2>& compressed_query, const RoundedRows& rounded,
                     View<int32_t, 2> selected) const {
  if (pass.is_away()) return;
  const IndexCache cache = cache_of(arrays);
  const auto normed = pass.live(pass.space.normed);
  if (key_weight_) {
    pass.apply(
        Linear{normed, key_weight_.get(), {}, pass.live(key_), pass.live(pass.space.rounded)});
  }
  for (const Pass& part : pass.own_parts()) {
    part.apply(Linear{part.live(compressed_query),
                      query_weight_.get(),
                      {},
                      part.live(query_),
                      part.live(rounded)});
    part.apply(Linear{part.live(normed), head_weight_.get(), {}, part.live(head_weights_)});
  }
  pass.ops.run(IndexStore{pass.tokens, pass.live(query_).split_heads(spec_.heads), pass.live(key_),
                          key_gain_, key_bias_, kNormEpsilon, pass.tables.rope[layer_], pairing(),
                          cache, pass.live(query_codes_), pass.live(head_weights_),
                          key_weight_ ? 0 : spec_.head_dim - rope_});
  for (const AttentionRun& run : pass.attending_runs()) {
    pass.ops.run(IndexSelect{run.of(query_codes_), run.of(head_weights_), cache, run.sequences,
                             run.of(selected), tokens_per_key(),
                             shortlist_.data == nullptr
                                 ? Shortlist{}
                                 : Shortlist{run.of(pass.lasting(shortlist_)), spec_.block_keys,
                                             spec_.makes_shortlist}});
  }
}

}  // namespace shoal
