#include "model/layers/attention.h"

namespace shoal {
namespace {

// Pages as rows of `type`, which GatherRows copies bit for bit.
Activations<2> as_rows(const Activations<3>& pages, DType type) {
  return {
      pages.data, type, {pages.shape[0], pages.stride[0] * size_of(pages.type) / size_of(type)}};
}

void lend_pages(const Pass& pass, int64_t layer, int64_t home) {
  const View<const int32_t, 1>& pages = pass.borrowing->lent_pages;
  const DType type = pass.space.delta.type;
  for (const auto& [own, borrowed] : pass.kv.lent[layer]) {
    const Activations<2> into = as_rows(borrowed, type).rows(1, pages.shape[0]);
    if (own.data != nullptr && pages.shape[0] > 0)
      pass.ops.run(GatherRows{as_rows(own, type), pages, into});
    pass.comm.broadcast(home, into.data, into.elements() * size_of(type), /*are_many=*/true);
  }
}

}  // namespace

// Every rank stores every row. So its windows and slots are whole, and what it stores in full pages
// away from their home serves that step alone.
void run_attention(const AttentionSublayer& attention, int64_t layer, const Pass& attending,
                   const Pass& pass) {
  const Activations<2> delta = pass.live(pass.space.delta);
  if (attention.traits().spans_group) {
    attention.attend(attending);
    attention.project(attending);
    return pass.comm.sum_attention(delta);
  }
  const Layout& layout = pass.comm.layout();
  const std::optional<int64_t> home = layout.home_of(layer);
  Pass here = attending;
  if (home && pass.borrowing != nullptr) {
    lend_pages(pass, layer, *home);
    if (home != layout.kv_rank()) {
      here.tokens = pass.borrowing->tokens;
      here.runs = pass.borrowing->runs;
    }
  } else {
    here.home = home;
    here.only_stores = here.is_away() && layout.attention_cp > 1;
  }
  attention.attend(here);
  for (const Pass& part : here.own_parts()) {
    if (!here.only_stores) attention.project(part);
  }
  pass.comm.join_attention(delta, here.home);
}

}  // namespace shoal
