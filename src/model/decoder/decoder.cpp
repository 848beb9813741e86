#include "model/decoder/decoder.h"

#include <algorithm>
#include <utility>

#include "model/layers/attention.h"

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

std::vector<Activations<2>> Decoder::handed_rows(const Pass& pass, int64_t layer) const {
  const Workspace& space = pass.space;
  const View<float, 2> snapshots(space.snapshots.data,
                                 {space.snapshots.shape[0], space.snapshots.stride[0]});
  std::vector<Activations<2>> rows{space.normed, space.residual, space.coefficients, space.reads,
                                   snapshots};
  if (space.features.data != nullptr && model_.draft_model->read_layers.front() <= layer)
    rows.push_back(space.features);
  std::erase_if(rows, [](const Activations<2>& all) { return all.data == nullptr; });
  for (Activations<2>& all : rows) all = pass.live(all);
  return rows;
}

LayerCoroutine Decoder::run_model(const Pass& pass, const Pass& wanted) const {
  const Layout& layout = pass.comm.layout();
  const Range layers = layout.layers_of(layout.stage, model_);
  const int64_t end = layers.first + layers.count;
  Workspace unrounded = pass.space;
  unrounded.rounded = {};
  const Pass taken_over = pass.in(unrounded);
  Entry entry;
  if (layout.is_first_stage()) {
    embed(pass, pass.live(pass.space.residual), pass.kv.tokens);
  } else {
    pass.ops.run(Embed{.tokens = pass.tokens,
                       .last_sampled_tokens = pass.tables.last_sampled_tokens,
                       .token_pool = pass.kv.tokens,
                       .resolved = pass.live(pass.space.resolved)});
    for (const Activations<2>& rows : handed_rows(pass, layers.first)) pass.comm.take_over(rows);
    entry.attending = &taken_over;
  }
  const ResidualNorm& last_norm =
      layout.is_last_stage() ? weights_.final_norm : layer(end).attention_norm;
  for (LayerCoroutine own = run_layers(layers, last_norm, pass, wanted, entry); own.advance();)
    co_await LayerCoroutine::Pause{};
  if (layout.is_last_stage()) co_return;
  for (const Activations<2>& rows : handed_rows(pass, end)) pass.comm.hand_on(rows);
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
    run_attention(*layer.attention, i, *attending, pass);
    const Pass& rows = layers.holds(i + 1) ? pass : wanted;
    const auto delta = rows.live(rows.space.delta);
    layer.ffn_norm.run(rows, {delta});
    for (LayerCoroutine ffn = layer.ffn->run(rows); ffn.advance();)
      co_await LayerCoroutine::Pause{};
    addends = {delta, layer.ffn->apart(rows)};
  }
  const int64_t end = layers.first + layers.count;
  if (end < model_.layer_count() && layer(end).ngrams)
    layer(end).ngrams->run(pass, std::exchange(addends, {}));
  final_norm.run(wanted, addends, feature(wanted, end));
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
