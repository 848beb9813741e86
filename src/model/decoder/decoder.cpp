#include "model/decoder/decoder.h"

#include <algorithm>
#include <utility>

namespace shoal {

void Decoder::embed(const Pass& pass, View<float, 2> out, View<TokenId, 2> token_pool) const {
  pass.ops.run(Embed{pass.tokens, pass.tables.last_sampled_tokens, weights_.embedding.get(),
                     token_pool, out, pass.live(pass.space.resolved)});
}

void Decoder::embed_normed(const Pass& pass, Vector gain, float epsilon, const Activations<2>& out,
                           const RoundedRows& rounded) const {
  const View<float, 2> embedded(pass.space.residual.data, out.shape);
  embed(pass, embedded);
  pass.ops.run(AddNorm{embedded, {}, gain, epsilon, out, rounded});
}

LayerCoroutine Decoder::run_model(const Pass& pass, const Pass& wanted) const {
  embed(pass, pass.live(pass.space.residual), pass.kv.tokens);
  return run_layers({0, model_.layer_count()}, weights_.final_norm, pass, wanted, {});
}

void Decoder::forward(const Pass& pass, const Pass& wanted) const {
  run_model(pass, wanted).finish();
}

// Equal halves pause equally often. So the first always reaches a layer first, and has written the
// cache entries that the second reads.
void Decoder::forward_halves(const Pass& first, const Pass& second) const {
  LayerCoroutine ahead = run_model(first, first);
  LayerCoroutine behind = run_model(second, second);
  while (ahead.advance()) SHOAL_CHECK(behind.advance());
  behind.finish();
}

Activations<2> Decoder::feature(const Pass& pass, int64_t layer) const {
  if (pass.space.features.data == nullptr) return {};
  const std::vector<int64_t>& read = model_.draft_model->read_layers;
  const auto found = std::ranges::find(read, layer);
  if (found == read.end()) return {};
  return pass.live(pass.space.features)
      .slice(1, (found - read.begin()) * model_.hidden, model_.hidden);
}

LayerCoroutine Decoder::run_layers(Range layers, const ResidualNorm& final_norm, const Pass& pass,
                                   const Pass& wanted, Entry entry) const {
  pass.comm.begin(pass.routed_tokens());
  Addends addends = entry.addends;
  for (int64_t i = layers.first; layers.holds(i); ++i) {
    const Layer& layer = weights_.layers[i];
    if (layer.ngrams) layer.ngrams->run(pass, std::exchange(addends, {}));
    const Pass* attending = std::exchange(entry.attending, nullptr);
    if (attending == nullptr) {
      layer.attention_norm.run(pass, addends, feature(pass, i));
      attending = &pass;
    }
    layer.attention->attend(*attending);
    layer.attention->project(*attending);
    pass.comm.sum_attention(pass.live(pass.space.delta));
    const Pass& rows = layers.holds(i + 1) ? pass : wanted;
    const auto delta = rows.live(rows.space.delta);
    layer.ffn_norm.run(rows, {delta});
    for (LayerCoroutine ffn = layer.ffn->run(rows); ffn.advance();)
      co_await LayerCoroutine::Pause{};
    addends = {delta, layer.ffn->apart(rows)};
  }
  final_norm.run(wanted, addends, feature(wanted, layers.first + layers.count));
}

void Decoder::logits(Ops& ops, Comm& comm, const Workspace& space,
                     View<const int32_t, 1> token_rows, std::span<const int64_t> group_rows,
                     const Matrix* head) const {
  const int64_t rows = token_rows.shape[0];
  const auto input = space.head_input.rows(0, rows);
  const auto logits = space.logits.rows(0, rows);
  if (rows > 0) ops.run(GatherRows{space.normed, token_rows, input});
  const auto [in, out] = comm.enter_head(input, logits, group_rows);
  if (in.shape[0] > 0) ops.run(Linear{in, head != nullptr ? head : weights_.head.get(), {}, out});
  comm.leave_head(logits, group_rows);
}

}  // namespace shoal
