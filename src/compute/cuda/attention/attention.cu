#include <algorithm>
#include <limits>

#include "base/error.h"
#include "compute/cuda/attention/merge.cuh"
#include "compute/cuda/sm90/attention/flash.cuh"

namespace shoal::cuda {
namespace {

// The most tokens that a tile of rows can have. With fixed spans only the shape may decide.
int64_t tile_tokens(const Attention& op, int64_t tile_rows, bool fixed_spans) {
  const int64_t heads = op.query.shape[1];
  if (op.selected.data != nullptr || heads % tile_rows == 0) return 1;
  const int64_t most = tile_rows % heads == 0 ? tile_rows / heads : tile_rows / heads + 2;
  return fixed_spans ? most : std::min(most, op.sequences.max_tokens);
}

template <class Kernel>
void launch_flash(Queue& queue, const Attention& op, const AttentionScratch& layout) {
  SHOAL_CHECK(Kernel::kRows * Kernel::kValueWidth <= layout.slot_values,
              "the workload has no such attention");
  const auto [tokens, heads, width] = op.query.shape;
  const int64_t group = heads / op.kv_heads;
  Schedule<Kernel::kRows> schedule{
      .pass = {op.sequences.rows, op.only, 0, static_cast<int32_t>(tokens)},
      .group = static_cast<int32_t>(group),
      .kv_heads = op.kv_heads,
      .top_k = op.selected.data != nullptr ? static_cast<int32_t>(op.selected.shape[1]) : 0,
      .key_group = op.key_group,
      .grain = layout.fixed_spans ? kSpanTiles : 1};
  if constexpr (Kernel::kHasWindow) {
    schedule.ratio = op.window.ratio > 0 ? op.window.ratio : std::numeric_limits<int32_t>::max();
    schedule.window_keys = static_cast<int32_t>(
        window_keys_for(op.window.tokens, tile_tokens(op, Kernel::kRows, layout.fixed_spans)));
  }
  std::byte* scratch = queue.scratch(layout);
  Partials partials{layout.fixed_spans,
                    static_cast<int32_t>(layout.block_slots),
                    Kernel::kRows,
                    Kernel::kValueWidth,
                    region<float>(scratch, layout.partials),
                    region<RowSum>(scratch, layout.sums)};

  // A prefill with a unit for every SM is not cut: blocks that run together then read the same
  // keys.
  const int64_t sms = std::min<int64_t>(queue.multiprocessors(), AttentionScratch::kBlocks);
  const int64_t line = schedule.longest_line(layout.max_length);
  const int64_t units = schedule.top_k > 0 ? schedule.numbers() : tokens * heads / Kernel::kRows;
  if ((is_prefill(op.sequences) && !op.mostly_empty && units >= sms) || line > kMaxLine) {
    // Spans need slots. A window's units are short and alike, and gain from following each other.
    const int64_t blocks = layout.fixed_spans || Kernel::kHasWindow ? sms : schedule.numbers();
    schedule.blocks = static_cast<int32_t>(blocks);
    return launch(queue, {blocks}, Kernel{op, schedule, partials});
  }
  schedule.blocks = blocks_for_line(line, sms);
  partials.cuts = region<CutUnit>(scratch, layout.cuts);
  launch(queue, {schedule.blocks}, Kernel{op, schedule, partials});
  const int64_t rows = std::min<int64_t>(Kernel::kRows, op.sequences.max_tokens * group);
  launch(queue,
         {schedule.blocks, ceil_div(rows * Kernel::kValueWidth, kVector * MergeKernel::kThreads)},
         MergeKernel{partials, schedule.group, op.out, op.window});
}

template <class Form>
void launch_form(Queue& queue, const Attention& op, const AttentionScratch& layout) {
  if (op.cache.type == DType::kFp8) {
    return launch_flash<FlashKernel<Form, Fp8Keys>>(queue, op, layout);
  }
  launch_flash<FlashKernel<Form, Bf16Keys>>(queue, op, layout);
}

}  // namespace

void launch_attention(Queue& queue, const Attention& attention, const AttentionScratch& layout) {
  switch (attention.form) {
    case AttentionForm::kGqa64:
      return launch_form<GqaForm<64>>(queue, attention, layout);
    case AttentionForm::kGqa128:
      return launch_form<GqaForm<128>>(queue, attention, layout);
    case AttentionForm::kGqa256:
      return launch_form<GqaForm<256>>(queue, attention, layout);
    case AttentionForm::kMlaAbsorbed:
      return launch_form<AbsorbedMlaForm>(queue, attention, layout);
    case AttentionForm::kMlaUnrotated:
      return launch_form<UnrotatedMlaForm>(queue, attention, layout);
    case AttentionForm::kWindow:
      return launch_form<WindowForm>(queue, attention, layout);
    case AttentionForm::kMlaExpanded:
      return launch_flash<FlashKernel<ExpandedMlaForm, Bf16Keys>>(queue, attention, layout);
  }
}

}  // namespace shoal::cuda
