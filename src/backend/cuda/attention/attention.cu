#include <algorithm>

#include "backend/cuda/attention/flash.cuh"

namespace shoal::cuda {
namespace {

// Weighs the splits of a row by their sums, in order. A thread for eight values.
struct MergeKernel {
  static constexpr int kThreads = 64;

  Partials partials;
  View<BF16, 3> out;

  SHOAL_DEVICE void run() const {
    const int64_t heads = out.shape[1];
    const int64_t width = out.shape[2];
    const int64_t row = item_index<kThreads>() * kVector / width;
    const int64_t column = item_index<kThreads>() * kVector % width;
    if (row >= out.shape[0] * heads) return;
    const float* log_sums = partials.log_sums + row * partials.splits;
    const float* values = partials.values + row * partials.splits * width + column;

    float largest = -kInfinity;
    SHOAL_UNROLL_BY(4)
    for (int split = 0; split < partials.splits; ++split) largest = fmaxf(largest, log_sums[split]);
    Vector sum{};
    float total = 0;
    SHOAL_UNROLL_BY(4)
    for (int split = 0; split < partials.splits; ++split) {
      const bool empty = log_sums[split] == -kInfinity;
      const float weight = empty ? 0 : fast_exp2(log_sums[split] - largest);
      add_scaled(sum, weight, empty ? Vector{} : load_vector(values + split * width));
      total += weight;
    }
    Vector mean{};
    if (total != 0) add_scaled(mean, 1 / total, sum);
    store_vector(&out[row / heads][row % heads][column], mean);
  }
};

template <class Form, int RowWarps, int ColumnWarps>
void launch_shaped(Queue& queue, const Attention& op, const AttentionScratch& layout) {
  using Kernel = FlashKernel<Form, RowWarps, ColumnWarps>;
  const int64_t tokens = op.query.shape[0];
  const int64_t heads = op.query.shape[1];
  const int64_t group = heads / op.kv_heads;
  const int64_t sequences = op.sequences.rows.shape[0];
  const int64_t tile_numbers = query_tile_numbers(tokens, sequences, group, Kernel::kRows);

  const int64_t busy_tiles = std::max(sequences, ceil_div(tokens * group, Kernel::kRows));
  const int64_t splits = choose_key_splits(
      busy_tiles * op.kv_heads, std::min(layout.max_splits, layout.partial_rows / (tokens * heads)),
      queue.multiprocessors());
  std::byte* scratch = queue.scratch(layout);
  const Partials partials{static_cast<int32_t>(splits), region<float>(scratch, layout.partials),
                          region<float>(scratch, layout.log_sums)};

  launch(queue, {tile_numbers, splits, op.kv_heads},
         Kernel{op, partials, static_cast<int32_t>(group), static_cast<int32_t>(tile_numbers)});
  if (splits > 1) launch_threads(queue, op.out.elements() / kVector, MergeKernel{partials, op.out});
}

template <class Form>
void launch_wide(Queue& queue, const Attention& op, const AttentionScratch& layout) {
  launch_shaped<Form, Form::kWideRowWarps, Form::kWideColumnWarps>(queue, op, layout);
}

// When no sequence has more than 16 rows, four warps share them.
template <class Form>
void launch_narrow_or_wide(Queue& queue, const Attention& op, const AttentionScratch& layout) {
  const int64_t rows = op.sequences.max_tokens * op.query.shape[1] / op.kv_heads;
  if (rows <= 16) return launch_shaped<Form, 1, 4>(queue, op, layout);
  launch_wide<Form>(queue, op, layout);
}

}  // namespace

void launch_attention(Queue& queue, const Attention& attention, const AttentionScratch& layout) {
  switch (attention.form) {
    case AttentionForm::kGqa64:
      return launch_narrow_or_wide<GqaForm<64>>(queue, attention, layout);
    case AttentionForm::kGqa128:
      return launch_narrow_or_wide<GqaForm<128>>(queue, attention, layout);
    case AttentionForm::kMlaAbsorbed:
      return launch_narrow_or_wide<AbsorbedMlaForm>(queue, attention, layout);
    case AttentionForm::kMlaExpanded:
      return launch_wide<ExpandedMlaForm>(queue, attention, layout);
  }
}

}  // namespace shoal::cuda
