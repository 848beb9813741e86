#pragma once

// How attention is cut into blocks. A "row" is one token and one of the heads that share a KV head.

#include <cstdint>

#include "base/arithmetic.h"
#include "compute/cuda/cuda_sizing.h"
#include "compute/ops/batch.h"

namespace shoal::cuda {

inline constexpr int kTileKeys = 64;
inline constexpr int kSpanTiles = kSpanKeys / kTileKeys;
static_assert(kSpanKeys % kTileKeys == 0);

// In key tiles: what it costs to load a tile of queries and store its results, and the least work
// that is worth a block.
inline constexpr int kUnitCost = 2;
inline constexpr int kLeastShare = 2;

inline constexpr int64_t kMaxLine = 1 << 29;  // So that the schedule counts in 32 bits.

// An even number where there is a choice, since blocks may work in pairs.
constexpr int32_t blocks_for_line(int64_t longest, int64_t most) {
  const int64_t useful = round_up(ceil_div(longest, kLeastShare), 2);
  return static_cast<int32_t>(useful < most ? useful : most);
}

// A call is a prefill if some sequence has this many tokens in it.
inline constexpr int kPrefillTokens = 128;
constexpr bool is_prefill(const Sequences& sequences) {
  return sequences.max_tokens >= kPrefillTokens;
}

// From this many tokens of one sequence, sparse attention widens an FP8 cache ahead of its blocks.
inline constexpr int kWideningTokens = 32;

constexpr int32_t key_tiles_of(int32_t keys) {
  return keys > 0 ? (keys + kTileKeys - 1) / kTileKeys : 0;
}

// Key tiles that hold the windows of this many consecutive tokens: see attention/window.cuh.
constexpr int64_t window_keys_for(int64_t window_tokens, int64_t tokens) {
  return round_up(window_tokens + tokens - 1, kTileKeys);
}

// The part of a sequence among `tokens` rows from `first`, which it counts from.
constexpr Sequence clip(const Sequence& sequence, int32_t first, int32_t tokens) {
  const int32_t begin = sequence.first_token > first ? sequence.first_token : first;
  const int32_t whole_end = sequence.first_token + sequence.tokens;
  const int32_t end = whole_end < first + tokens ? whole_end : first + tokens;
  if (end <= begin) return {};
  return {begin - first, end - begin, sequence.length - (whole_end - end), sequence.first_page,
          sequence.state};
}

// As many of a call's tokens as its scratch serves at once.
struct TokenPass {
  View<const Sequence, 1> sequences;
  Sequence only;  // The one sequence, if `sequences` is null.
  int32_t first_token = 0;
  int32_t tokens = 0;

  constexpr Sequence sequence(int32_t index) const {
    return clip(sequences.data != nullptr ? sequences[index] : only, first_token, tokens);
  }
};

void for_each_pass(View<const Sequence, 1> sequences, const Sequence& only, int64_t tokens,
                   int64_t most, const auto& run) {
  for (int64_t first = 0; first < tokens; first += most) {
    run(TokenPass{sequences, only, static_cast<int32_t>(first),
                  static_cast<int32_t>(tokens - first < most ? tokens - first : most)});
  }
}

// Each sequence's rows are cut into tiles of their own. Numbering them from here needs no prefix
// sum, never overlaps the next sequence's, and leaves at most one number a sequence unused.
constexpr int64_t first_query_tile(const Sequence& sequence, int64_t index, int64_t group,
                                   int64_t tile_rows) {
  return sequence.first_token * group / tile_rows + index;
}

constexpr int64_t query_tiles(const Sequence& sequence, int64_t group, int64_t tile_rows) {
  return ceil_div(sequence.tokens * group, tile_rows);
}

constexpr int64_t query_tile_numbers(int64_t tokens, int64_t sequences, int64_t group,
                                     int64_t tile_rows) {
  return tokens * group / tile_rows + sequences;
}

}  // namespace shoal::cuda
