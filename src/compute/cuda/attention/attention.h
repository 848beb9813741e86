#pragma once

#include "compute/cuda/queue.h"
#include "compute/cuda/sm90/attention/tiling.h"
#include "compute/ops/index_ops.h"
#include "compute/ops/window_ops.h"

namespace shoal::cuda {

enum class AttentionForm {
  kGqa64,
  kGqa128,
  kGqa256,
  kMlaAbsorbed,
  kMlaUnrotated,
  kMlaExpanded,
  kWindow
};

// What WindowAttention has beside its pooled entries.
struct AttentionWindow {
  ConstActivations<3> cache;
  int32_t tokens = 0;
  int32_t ratio = 0;  // 0 if there are no pooled entries.
  const float* sinks = nullptr;
  RopeTable rope;
  const StepToken* turned_by = nullptr;  // WindowAttention's `tokens`.
};

// Causal attention over a paged cache.
struct Attention {
  AttentionForm form{};
  View<const BF16, 3> query;  // [tokens, heads, key width]
  ConstActivations<3> cache;  // BF16, or but for kMlaExpanded FP8
  int32_t kv_heads = 1;
  Sequences sequences;
  Sequence only;                    // The one sequence, if `sequences.rows` is null.
  View<const int32_t, 2> selected;  // These two are MlaDecode's `selected` and `group`.
  int32_t key_group = 1;
  const BF16* expanded = nullptr;  // kMlaExpanded: [keys, heads, nope + value]
  float softmax_scale = 0;
  View<BF16, 3> out;          // [tokens, heads, value width]
  bool mostly_empty = false;  // Few of the rows belong to a sequence.
  AttentionWindow window;     // Only in kWindow.
};

void launch_attention(Queue& queue, const Attention& attention, const AttentionScratch& layout);

void launch_mla_store(Queue& queue, const MlaStore& op);
void launch_gqa_store(Queue& queue, const GqaStore& op);
void launch_window_store(Queue& queue, const WindowStore& op);
void launch_pool_keys(Queue& queue, const PoolKeys& op);
void launch_index_store(Queue& queue, const IndexStore& op);
void launch_index_select(Queue& queue, const IndexSelect& op, const IndexScratch& layout);
// Its second half. `scores` has a row for each of the pass's tokens, of which only those with more
// keys than are selected are read. A shortlist spoils them.
void launch_choose_keys(Queue& queue, const TokenPass& pass, View<float, 2> scores,
                        const IndexSelect& op);

// slots[position] = that position's cache entry.
void launch_list_slots(Queue& queue, const PageId* pages, int64_t page_size,
                       View<int32_t, 1> slots);

// A BF16 copy of entries of an FP8 MLA cache, as a cache whose pages hold one each.
struct WidenedEntries {
  View<BF16, 2> entries;     // [room, latent + rope]
  int32_t* slots = nullptr;  // Its page list.
};

// A call's sequences twice over. Each is in one list, and has no tokens in the other.
struct SortedSequences {
  Sequence* copied = nullptr;  // Their pages are the copy's.
  Sequence* left = nullptr;
};

// Fills `to` with one sequence.
void launch_widen_entries(Queue& queue, const KvLayer& cache, const PageId* pages,
                          const WidenedEntries& to);
// Copies those of a sparse call's sequences that have many tokens, as far as `to` has room.
void launch_widen_sequences(Queue& queue, const Attention& op, const WidenedEntries& to,
                            const SortedSequences& sorted);

}  // namespace shoal::cuda
