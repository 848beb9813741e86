#pragma once

#include "compute/ops/sampling_ops.h"

namespace shoal {

// A request's part of a step that checks drafts: its last sure token, then `drafts` drafts. A
// token was sampled after each of them.
struct DraftedRow {
  int32_t first_token = 0;
  int32_t first_sampled = 0;
  int32_t drafts = 0;
};

// Finds how many drafts each request keeps: those before the first that differs from the token
// sampled in its place. The passes that draft next were staged as if it kept none, and are moved on
// by that many positions, so the host need not see the samples first. The first of them is fed the
// token sampled after the last one kept. Padding stays as it is.
struct AcceptDrafts {
  View<const DraftedRow, 1> rows;
  View<const StepToken, 1> tokens;  // The drafts among them are known ids.
  View<const TokenId, 1> sampled;
  View<const PageId, 1> pages;
  int64_t page_size = 0;
  View<int32_t, 1> last_kept;          // [rows]: the index in `tokens` of the last one kept
  View<StepToken, 2> next_tokens;      // [passes, rows]
  View<Sequence, 2> next_sequences;    // [passes, rows]
  View<SamplingRow, 2> next_sampling;  // [passes, rows]
  View<const PageId, 1> window_pages;  // See Sequences.

  // One row's work, which is the same few integer steps on every back end.
  constexpr void run_row(int64_t r) const {
    const DraftedRow row = rows[r];
    int32_t kept = 0;
    for (; kept < row.drafts; ++kept) {
      const TokenId draft = tokens[row.first_token + kept + 1].token.resolve(sampled.data);
      if (draft != sampled[row.first_sampled + kept]) break;
    }
    last_kept[r] = row.first_token + kept;
    for (int64_t pass = 0; pass < next_tokens.shape[0]; ++pass) {
      if (next_sampling[pass][r].request_index != kNoRequestIndex)
        next_sampling[pass][r].length += kept;
      StepToken& token = next_tokens[pass][r];
      if (token.is_padding()) continue;
      Sequence& sequence = next_sequences[pass][r];
      sequence.length += kept;
      token.position += kept;
      const TokenId drawn = sampled[row.first_sampled + kept];
      if (pass == 0) token.token = TokenRef::known(drawn == kNonFiniteLogits ? 0 : drawn);
      token.slot = slot_of(&pages[sequence.first_page], page_size, token.position);
      if (window_pages.data == nullptr) continue;
      token.window_slot = slot_of(&window_pages[sequence.first_page], page_size, token.position);
    }
  }
};

// The logit of a token that a drafter's smaller vocabulary lacks. It is finite, as Sample asks.
inline constexpr float kUndraftedLogit = -1e9F;

// Puts such a vocabulary's logits at the model's token ids, so that drafts get the model's noise.
struct WidenLogits {
  View<const float, 2> in;        // [rows, draft vocab]
  View<const int32_t, 1> places;  // [vocab]: each token's column of `in`, or -1
  View<float, 2> out;             // [rows, vocab]

  constexpr void run_token(int64_t row, int64_t token) const {
    out[row][token] = places[token] < 0 ? kUndraftedLogit : in[row][places[token]];
  }
};

}  // namespace shoal
