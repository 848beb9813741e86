// The decoder's multi-token prediction layer.

#include "model/decoder/decoder.h"

namespace shoal {

// space.residual serves as scratch.
void Decoder::embed_for_mtp(const Pass& pass, const Activations<2>& out,
                            const RoundedRows& rounded) const {
  const View<float, 2> embedded(pass.space.residual.data, out.shape);
  pass.ops.run(Embed{pass.tokens,
                     pass.tables.last_sampled_tokens,
                     weights_.embedding.get(),
                     {},
                     embedded,
                     pass.live(pass.space.resolved)});
  pass.ops.run(
      AddNorm{embedded, {}, weights_.mtp.embedding_gain, model_.norm_epsilon, out, rounded});
}

// Starts the layer's residual, but for what it returns.
Addends Decoder::join_mtp_input(const Pass& pass, const DraftSpace& draft,
                                View<const int32_t, 1> rows) const {
  if (model_.mtp_has_streams()) return join_mtp_streams(pass, draft, rows);
  const MtpWeights& mtp = weights_.mtp;
  const auto joined = pass.live(draft.joined);
  const auto hidden = joined.slice(1, model_.hidden, model_.hidden);
  embed_for_mtp(pass, joined.slice(1, 0, model_.hidden));
  pass.ops.run(GatherRows{pass.space.normed, pass.live(rows), hidden});
  pass.ops.run(RmsNorm{hidden.split_heads(1), mtp.hidden_gain, model_.norm_epsilon});
  pass.ops.run(Linear{joined, mtp.join.get(), {}, pass.live(pass.space.residual)});
  return {};
}

Addends Decoder::join_mtp_streams(const Pass& pass, const DraftSpace& draft,
                                  View<const int32_t, 1> rows) const {
  const Workspace& space = pass.space;
  const auto normed = pass.live(space.normed);
  const auto delta = pass.live(space.delta);
  embed_for_mtp(pass, normed, pass.live(space.rounded));
  pass.ops.run(
      Linear{normed, weights_.mtp.embedding_join.get(), {}, delta, pass.live(space.rounded)});
  pass.ops.run(GatherRows{draft.streams, pass.live(rows), pass.live(draft.joined)});

  const std::array each{pass.tokens.shape[0] * model_.streams->count, model_.hidden};
  const Activations<2> in(draft.joined.data, draft.joined.type, each);
  const View<float, 2> out(space.residual.data, each);
  const int64_t tile = draft.joined.shape[0];  // No GEMM has more rows than a step.
  for (int64_t first = 0; first < each[0]; first += tile) {
    const int64_t count = std::min(tile, each[0] - first);
    pass.ops.run(
        Linear{in.rows(first, count), weights_.mtp.join.get(), {}, out.rows(first, count)});
  }
  return {.delta = delta, .mixes = false};
}

// Norms each stream out of space.residual, which the MTP layer is about to need.
void Decoder::keep_streams(const Pass& pass, const DraftSpace& draft) const {
  if (!model_.mtp_has_streams()) return;
  const std::array each{pass.tokens.shape[0] * model_.streams->count, model_.hidden};
  pass.ops.run(AddNorm{{pass.space.residual.data, each},
                       {},
                       weights_.mtp.hidden_gain,
                       model_.norm_epsilon,
                       {draft.streams.data, draft.streams.type, each}});
}

Workspace Decoder::mtp_space(Workspace space) const {
  if (!model_.mtp_has_streams())
    space.residual = {space.residual.data, {space.residual.shape[0], model_.hidden}};
  return space;
}

void Decoder::store_mtp_entries(const Pass& step, const DraftSpace& draft) const {
  keep_streams(step, draft);
  Workspace space = mtp_space(step.space);
  const Pass pass{step.ops, step.comm, space, step.tables, step.kv, step.tokens, step.runs, true};
  const Addends addends = join_mtp_input(pass, draft, draft.every_row);
  space.normed = space.delta;  // The model's hidden states are still needed for drafting.
  const Layer& layer = weights_.layers[model_.layer_count()];
  layer.attention_norm.run(pass, addends);
  layer.attention->attend(pass);
}

void Decoder::forward_mtp(const Pass& step, const DraftSpace& draft,
                          View<const int32_t, 1> rows) const {
  const Workspace space = mtp_space(step.space);
  const Pass pass{step.ops, step.comm, space, step.tables, step.kv, step.tokens, step.runs};
  const Addends addends = join_mtp_input(pass, draft, rows);
  run_layers({model_.layer_count(), 1}, weights_.mtp.final_norm, pass, pass, addends).finish();
  keep_streams(pass, draft);
}

}  // namespace shoal
