#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/ids.h"
#include "base/window_pages.h"

namespace shoal {

// The most that one attention group's step may hold. The scheduler stays within these, and every
// buffer is sized from them.
struct StepLimits {
  int64_t context_length = 0;
  int64_t page_size = 0;
  // A row reads the window pages of this many positions before its first. 0: the model has none.
  int64_t window_tokens = 0;
  bool recurrent = false;  // The model has slots and checkpoints.
  int64_t requests = 0;
  int64_t prefill_tokens = 0;
  int64_t draft_tokens = 1;     // A decoding request's: its last token, and any drafts.
  bool mtp = false;             // The MTP layer drafts.
  TokenId block_filler = -1;    // If not negative, it drafts a block at once: a token, then these.
  int64_t tokens = 0;           // Prefill and decode together.
  int64_t absorbed_tokens = 0;  // In one attention call over short rows; more are tiled.
  int64_t logit_rows = 0;       // In one GEMM with the output head; more are tiled.
  // A row this long gets an attention call of its own, in MLA's expanded form. That rounds
  // differently, so no row is long in deterministic mode, or if some layer cannot take one.
  int64_t long_row_tokens = 0;
  int64_t sequences = 0;  // A short row is cut into several if it passes absorbed_tokens.
  int64_t lanes = 1;  // 2 if a step may run as two halves, each with exchange buffers of its own.
  int64_t overlap_tokens = 0;  // It does once some group has this many.
  // What one lane sends to experts in one round, in each mode. 0 if the mode is not used.
  int64_t normal_tokens = 0;
  int64_t low_latency_tokens = 0;
  // With split KV, a step may borrow pages if its rows have at most this many positions in all.
  int64_t borrowed_positions = 0;
  std::vector<int64_t> graph_batches;   // Rising.
  std::vector<int64_t> verify_batches;  // The tokens of each graph that checks drafts. Rising.
  bool records_experts = false;         // Each token's are kept beside its cache entry.

  int64_t draws() const { return requests * draft_tokens; }
  bool drafts_blocks() const { return block_filler >= 0; }
  int64_t drafting_rows() const {
    return mtp ? std::min(requests, logit_rows / (drafts_blocks() ? draft_tokens : 1)) : 0;
  }
  // Where the device keeps the token that a request drew after this many of its drafts.
  int32_t index_of_draw(int32_t request_index, int64_t drafts) const {
    return static_cast<int32_t>(drafts * requests + request_index);
  }
  int64_t least_window_pages() const { return shoal::least_window_pages(window_tokens, page_size); }
  int64_t round_tokens() const { return std::max(normal_tokens, low_latency_tokens); }
};

}  // namespace shoal
