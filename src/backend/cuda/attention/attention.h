#pragma once

#include "backend/cuda/queue.h"
#include "ops/attention_ops.h"

namespace shoal::cuda {

enum class AttentionForm { kGqa64, kGqa128, kMlaAbsorbed, kMlaExpanded };

// Causal attention over a paged cache.
struct Attention {
  AttentionForm form{};
  View<const BF16, 3> query;  // [tokens, heads, key width]
  View<const BF16, 3> cache;
  int32_t kv_heads = 1;
  Sequences sequences;
  Sequence only;                   // The one sequence, if `sequences.rows` is null.
  const BF16* expanded = nullptr;  // kMlaExpanded: [keys, heads, nope + value]
  float softmax_scale = 0;
  View<BF16, 3> out;  // [tokens, heads, value width]
};

void launch_attention(Queue& queue, const Attention& attention, const AttentionScratch& layout);

void launch_mla_store(Queue& queue, const MlaStore& op);
void launch_gqa_store(Queue& queue, const GqaStore& op);
// slots[position] = that position's cache entry.
void launch_list_slots(Queue& queue, const PageId* pages, int64_t page_size,
                       View<int32_t, 1> slots);

}  // namespace shoal::cuda
