#include "compute/cuda/fa3/fa3_attention.h"

#include <algorithm>

#include "compute/cuda/fa3/launchers.h"
#include "compute/cuda/fa3/lists.h"
#include "compute/cuda/rows/rows.h"
#include "compute/cuda/sm90/attention/tiling.h"

namespace shoal::cuda {
namespace {

constexpr int64_t kFa3TileRows = 128;
// Its scheduler has a kernel for 1, 2, 4 ... 32 warps.
constexpr int64_t kFa3SequencesPerWarp = 31;
constexpr int64_t kKeysWorthSplitting = 2048;

// The library counts in 32 bits, and rounds up.
bool is_countable(int64_t count) { return count < INT32_MAX / 2; }

void* address_of(const BF16* data) { return const_cast<BF16*>(data); }

// Keys and values are [keys, heads, width], of one page if they are paged.
Flash_fwd_params params_of(View<const BF16, 3> query, View<const BF16, 3> keys,
                           View<const BF16, 3> values, View<BF16, 3> out, float softmax_scale,
                           int multiprocessors) {
  Flash_fwd_params params{};
  params.q_ptr = address_of(query.data);
  params.q_row_stride = query.stride[0];
  params.q_head_stride = query.stride[1];
  params.k_ptr = address_of(keys.data);
  params.k_row_stride = keys.stride[0];
  params.k_head_stride = keys.stride[1];
  params.k_batch_stride = keys.shape[0] * keys.stride[0];
  params.v_ptr = address_of(values.data);
  params.v_row_stride = values.stride[0];
  params.v_head_stride = values.stride[1];
  params.v_batch_stride = values.shape[0] * values.stride[0];
  params.v_dim_stride = 1;
  params.o_ptr = out.data;
  params.o_row_stride = out.stride[0];
  params.o_head_stride = out.stride[1];
  params.total_q = static_cast<int>(query.shape[0]);
  params.h = static_cast<int>(query.shape[1]);
  params.h_k = static_cast<int>(keys.shape[1]);
  params.d = static_cast<int>(keys.shape[2]);
  params.dv = static_cast<int>(values.shape[2]);
  params.scale_softmax = softmax_scale;
  params.is_bf16 = params.is_causal = true;
  params.num_splits = params.page_size = 1;
  params.arch = 90;
  params.num_sm = multiprocessors;
  return params;
}

void set_lengths(Flash_fwd_params& params, int64_t sequences, int64_t tokens, int64_t keys) {
  params.b = params.b_k = static_cast<int>(sequences);
  params.seqlen_q = static_cast<int>(tokens);
  params.seqlen_k = static_cast<int>(keys);
  params.window_size_left = params.seqlen_k - 1;
}

}  // namespace

Fa3Attention::Fa3Attention(Queue& queue, const Workload& workload)
    : queue_(queue), paged_(workload), prefill_(workload) {
  if (paged_.max_pairs > 0 || prefill_.key_rows > 0) load_kernels();
}

// CUDA takes memory for a kernel's code at its first launch, which may wait for other ranks'
// kernels. A launch into a graph does that too, and this graph never runs.
void Fa3Attention::load_kernels() {
  std::byte* const anywhere = queue_.scratch(paged_);
  const auto rows = [&](int64_t width) {
    return Activations<3>(anywhere, DType::kBF16, {1, 1, width});
  };
  queue_.capture([&] {
    queue_.begin_op("loading FlashAttention-3", 0);
    for (int64_t count = 1; paged_.max_pairs > 0;
         count = count == 1 ? kFa3SequencesPerWarp + 1 : 2 * count - 1) {
      const Sequences sequences{
          {region<Sequence>(anywhere, 0), std::array{std::min(count, paged_.max_sequences)}},
          {region<PageId>(anywhere, 0), std::array<int64_t, 1>{1}}};
      run(GqaAttention{rows(kFa3GqaWidth), rows(2 * kFa3GqaWidth), sequences, 1,
                       rows(kFa3GqaWidth)});
      if (count >= std::min(paged_.max_sequences, 16 * kFa3SequencesPerWarp + 1)) break;
    }
    if (prefill_.key_rows == 0) return;
    run(ExpandedPass{rows(kMlaNope + kMlaRope).as<BF16>(), rows(kMlaNope + kMlaValue).as<BF16>(),
                     rows(kMlaLatent + kMlaRope).as<BF16>(), nullptr, 1,
                     rows(kMlaValue).as<BF16>()});
  });
}

bool Fa3Attention::takes(const GqaAttention& op) const {
  const auto [tokens, heads, width] = op.query.shape;
  const int64_t keys = op.sequences.pages.shape[0] * op.cache.shape[1];
  const bool fits =
      width == kFa3GqaWidth && op.cache.type == DType::kBF16 && tokens > 0 &&
      tokens * heads <= paged_.max_pairs && op.sequences.rows.shape[0] <= paged_.max_sequences &&
      is_countable(tokens * heads) && is_countable(op.cache.shape[0]) && is_countable(keys);
  const int64_t tiles = tokens * heads / kFa3TileRows;
  return fits && is_prefill(op.sequences) &&
         (keys <= kKeysWorthSplitting || tiles >= queue_.multiprocessors());
}

bool Fa3Attention::takes(const MlaPrefill& op) const {
  if (op.query.shape[0] == 0 || op.length > prefill_.key_rows || !is_countable(prefill_.key_rows))
    return false;
  const int64_t heads = std::min(op.query.shape[1], prefill_.key_rows / op.length);
  const int64_t tiles = heads * ceil_div(op.query.shape[0], kFa3TileRows);
  return op.length <= kKeysWorthSplitting || 2 * tiles >= queue_.multiprocessors();
}

void Fa3Attention::run(const GqaAttention& op) {
  std::byte* scratch = queue_.scratch(paged_);
  const auto list = [&](int64_t i) {
    return region<int32_t>(scratch, paged_.lists) + i * paged_.list_stride;
  };
  const auto [pages, page_size, entry] = op.cache.shape;
  const Fa3Lists lists{list(0), list(1), list(2), list(3)};
  launch_fa3_lists(queue_, op.sequences.rows, page_size, lists);

  const int64_t heads = entry / (2 * kFa3GqaWidth);
  const View<const BF16, 3> page(op.cache.as<BF16>().data, {page_size, 2 * heads, kFa3GqaWidth});
  Flash_fwd_params params =
      params_of(op.query.as<BF16>(), page.slice(1, 0, heads), page.slice(1, heads, heads),
                op.out.as<BF16>(), op.softmax_scale, queue_.usable_multiprocessors());
  set_lengths(params, op.sequences.rows.shape[0], op.sequences.max_tokens,
              op.sequences.pages.shape[0] * page_size);
  params.cu_seqlens_q = lists.first_token;
  params.seqused_q = lists.tokens;
  params.leftpad_k = lists.first_key;
  params.seqused_k = lists.end_key;
  params.page_table = const_cast<int*>(reinterpret_cast<const int*>(op.sequences.pages.data));
  params.page_size = static_cast<int>(page_size);
  params.num_pages = static_cast<int>(pages);
  params.pack_gqa = params.varlen_sort_batches = params.head_swizzle = true;
  params.num_splits_dynamic_ptr = list(4);
  params.num_m_blocks_ptr = list(5);
  params.varlen_batch_idx_ptr = list(6);
  params.num_nheads_in_l2_ptr = list(7);
  params.tile_count_semaphore = list(8);
  params.softmax_lse_ptr = scratch + paged_.sums;
  queue_.launch_library([&](void* stream) { fa3::gqa(params, static_cast<cudaStream_t>(stream)); });
}

// The library wants each head's key whole, so the shared rope part is repeated.
void Fa3Attention::run(const ExpandedPass& pass) {
  std::byte* scratch = queue_.scratch(prefill_);
  const int64_t length = pass.expanded.shape[0];
  const View<BF16, 3> keys(region<BF16>(scratch, prefill_.keys),
                           {length, pass.query.shape[1], kMlaNope + kMlaRope});
  View<const BF16, 3> rope = pass.entries.slice(2, kMlaLatent, kMlaRope);
  rope.stride[1] = 0;
  launch_copy_rows(queue_, pass.expanded, nullptr, keys.slice(2, 0, kMlaNope));
  launch_copy_rows(queue_, rope, pass.slots, keys.slice(2, kMlaNope, kMlaRope));

  Flash_fwd_params params =
      params_of(pass.query, keys, pass.expanded.slice(2, kMlaNope, kMlaValue), pass.out,
                pass.softmax_scale, queue_.usable_multiprocessors());
  set_lengths(params, 1, params.total_q, length);
  params.q_batch_stride = params.total_q * params.q_row_stride;
  params.o_batch_stride = params.total_q * params.o_row_stride;
  params.softmax_lse_ptr = scratch + prefill_.sums;
  params.tile_count_semaphore = region<int32_t>(scratch, prefill_.counter);
  launch_clear_counter(queue_, params.tile_count_semaphore);
  queue_.launch_library(
      [&](void* stream) { fa3::mla_prefill(params, static_cast<cudaStream_t>(stream)); });
}

}  // namespace shoal::cuda
