#include "model/decoder/decoder.h"

namespace shoal {

void Decoder::embed(const Pass& pass) const {
  pass.ops.run(Embed{pass.tokens, pass.tables.last_sampled_tokens, weights_.embedding.get(),
                     pass.kv.tokens, pass.live(pass.space.residual),
                     pass.live(pass.space.resolved)});
}

void Decoder::forward(const Pass& pass, const Pass& wanted) const {
  embed(pass);
  run_layers({0, model_.layer_count()}, weights_.final_norm, pass, wanted).finish();
}

// Equal halves pause equally often. So the first always reaches a layer first, and has written the
// cache entries that the second reads.
void Decoder::forward_halves(const Pass& first, const Pass& second) const {
  embed(first);
  embed(second);
  LayerCoroutine ahead = run_layers({0, model_.layer_count()}, weights_.final_norm, first, first);
  LayerCoroutine behind =
      run_layers({0, model_.layer_count()}, weights_.final_norm, second, second);
  while (ahead.advance()) SHOAL_CHECK(behind.advance());
  behind.finish();
}

LayerCoroutine Decoder::run_layers(Range layers, const ResidualNorm& final_norm, const Pass& pass,
                                   const Pass& wanted, Addends first) const {
  pass.comm.begin(pass.routed_tokens());
  Addends addends = first;
  for (int64_t i = layers.first; layers.holds(i); ++i) {
    const Layer& layer = weights_.layers[i];
    layer.attention_norm.run(pass, addends);
    layer.attention->attend(pass);
    layer.attention->project(pass);
    pass.comm.sum_attention(pass.live(pass.space.delta));
    const Pass& rows = layers.holds(i + 1) ? pass : wanted;
    const auto delta = rows.live(rows.space.delta);
    layer.ffn_norm.run(rows, {delta});
    for (LayerCoroutine ffn = layer.ffn->run(rows); ffn.advance();)
      co_await LayerCoroutine::Pause{};
    addends = {delta, layer.ffn->apart(rows)};
  }
  final_norm.run(wanted, addends);
}

void Decoder::logits(Ops& ops, Comm& comm, const Workspace& space,
                     View<const int32_t, 1> token_rows, std::span<const int64_t> group_rows) const {
  const int64_t rows = token_rows.shape[0];
  const auto input = space.head_input.rows(0, rows);
  const auto logits = space.logits.rows(0, rows);
  if (rows > 0) ops.run(GatherRows{space.normed, token_rows, input});
  const auto [in, out] = comm.enter_head(input, logits, group_rows);
  if (in.shape[0] > 0) ops.run(Linear{in, weights_.head.get(), {}, out});
  comm.leave_head(logits, group_rows);
}

}  // namespace shoal
