#pragma once

// Attention over a window of tokens and over pooled keys. An entry is one vector, which is both key
// and value for every head. RoPE turns its last values, in interleaved pairs. In an FP8 cache it is
// an Fp8Entry::mla(width - rope, rope). For an index, `rope` may be 0.

#include "compute/ops/attention_ops.h"
#include "compute/ops/index_ops.h"

namespace shoal {

// Gives each query head an RMS norm with no gain and rotates it, in place. Stores the normed and
// rotated key at each token's window slot.
struct WindowStore {
  View<const StepToken, 1> tokens;
  Activations<3> query;       // [tokens, heads, width]
  ConstActivations<2> key;    // [tokens, width]
  View<const float, 1> gain;  // [width]
  float epsilon = 0;          // Of both norms.
  RopeTable rope;
  KvLayer window;  // [window pages, page_size, ...]
  bool norms_query = true;
};

// A window page keeps the state after each of the last positions that were written to it, so that
// a request can go back to the one before a rejected draft.
inline constexpr int64_t kKeptStates = 8;

// Pools each group of `ratio` positions into one entry. Channel by channel, the entry is the mean
// of the group's values, weighted by the softmax of gate + bias[position % ratio]. It then gets an
// RMS norm, is rotated as the group's first position would be, and is stored at index
// position / ratio of the sequence, by the token that ends the group.
//
// With two series the groups overlap: an entry pools the first series of the group before, if there
// is one, and the second series of its own.
//
// The means are a recurrence over positions, so its bits do not depend on where a call starts. The
// state after position p is at p % kKeptStates of p's window page. It has [series, width] means up
// to p, then for each the log of its sum of exp(gate + bias). With two series, the second starts
// each group from where the first ended the group before.
//
// A sequence reads the state of the position before its first, and leaves those of its last
// kKeptStates positions in each page. No sequence reads a state that another of the call writes.
// Padding does nothing.
//
// With no window pages there is one series, and the states are in the request's slot. A sequence
// that starts a group then reads none, so a prefix needs no checkpoint.
struct PoolKeys {
  View<const float, 2> values;  // [tokens, series * width]
  View<const float, 2> gates;   // [tokens, series * width]
  View<const float, 2> bias;    // [ratio, series * width], dense
  View<const float, 1> gain;    // [width]
  float epsilon = 0;
  RopeTable rope;
  Sequences sequences;
  View<float, 3> states;  // [pages or slots, kKeptStates, 2 * series * width], dense
  // Entries go to one of these, whose pages hold page_size / ratio each. For an index they first
  // take steps 3 and 4 of IndexStore.
  KvLayer cache;
  IndexCache index;
  // [width] or null. With it there is one series, and the norm comes first: each token's values get
  // a layer norm, and an entry gets none.
  View<const float, 1> norm_bias;
  // [tokens, width] or null. A token that ends a group gets its entry there before it is rotated.
  // Other tokens get zeros, and so does padding.
  Activations<2> unrotated;

  constexpr int64_t ratio() const { return bias.shape[0]; }
  constexpr int64_t series() const { return bias.shape[1] / gain.shape[0]; }
  constexpr bool is_for_index() const { return index.keys.data != nullptr; }
  constexpr int64_t page_size() const {
    return (is_for_index() ? index.keys : cache).shape[1] * ratio();
  }
  // Whether `position` needs the state before it.
  constexpr bool continues(int64_t position) const {
    return series() > 1 ? position > 0 : position % ratio() > 0;
  }
  constexpr float* state_after(const Sequence& sequence, int64_t position) const {
    const PageId page = sequences.window_pages.data == nullptr
                            ? sequence.state.slot
                            : sequences.window_pages[sequence.first_page + position / page_size()];
    return states[static_cast<int64_t>(page)][position % kKeptStates].data;
  }
};

// The token at position p attends to the last `window_tokens` positions up to its own, and to the
// (p + 1) / ratio pooled entries that are complete, or to those of them that were selected. Each
// head's sink joins its softmax as a logit with no value. The output is then rotated back by p.
struct WindowAttention {
  ConstActivations<3> query;  // [tokens, heads, width]
  KvLayer window;             // Both caches already hold this step's entries, and have one type.
  int64_t window_tokens = 0;
  KvLayer pooled;  // [pages, page_size / ratio, ...] or null
  // From IndexSelect, [tokens, top_k], or null for all. The first min(top_k, entries) count.
  View<const int32_t, 2> selected;
  Sequences sequences;
  View<const float, 1> sinks;  // [heads]; softmax_scale does not apply to them
  float softmax_scale = 0;
  RopeTable rope;
  Activations<3> out;  // [tokens, heads, width]
  // [tokens] or null. The output is then rotated back by these positions, not by p.
  View<const StepToken, 1> tokens;

  constexpr int64_t pooled_entries(int64_t position) const {
    if (pooled.data == nullptr) return 0;
    const int64_t complete = (position + 1) / (window.shape[1] / pooled.shape[1]);
    return selected.data != nullptr && selected.shape[1] < complete ? selected.shape[1] : complete;
  }
};

}  // namespace shoal
