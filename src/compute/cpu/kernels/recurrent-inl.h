// The short convolution, and the delta rule's matrix form.
//
// With S the state before a block, and D(j, i) the product of the decays of positions j + 1 to i,
// what a vector x reads at position i is
//   (x D(-1, i)) S + the sum over j of (x D(j, i) . key[j]) u[j].
// The key reads the entries before its own, which gives u[i], and the query its own too. Decays are
// only ever multiplied, so none is too small.

#if defined(SHOAL_CPU_RECURRENT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_RECURRENT_INL_H
#undef SHOAL_CPU_RECURRENT_INL_H
#else
#define SHOAL_CPU_RECURRENT_INL_H
#endif

#include <algorithm>

#include "compute/cpu/kernels/elementwise-inl.h"
#include "compute/cpu/kernels/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::cpu::HWY_NAMESPACE {

inline void convolve(std::span<const float* const, kConvTaps> inputs, View<const float, 2> weight,
                     float* out) {
  for_each_vector(0, weight.shape[1], [=](auto at) HWY_ATTR {
    Floats sum = hn::Zero(kFloats);
#pragma GCC unroll 4
    for (int64_t tap = 0; tap < kConvTaps; ++tap)
      sum = hn::MulAdd(at.load(kFloats, inputs[tap]), at.load(kFloats, weight[tap].data), sum);
    at.store(kFloats, times_sigmoid(sum, sum), out);
  });
}

inline void bounded_decays(const float* in, const float* bias, float rate, float bound,
                           int64_t count, float* out) {
  for_each_vector(0, count, [=](auto at) HWY_ATTR {
    const Floats x = (at.load(kFloats, in) + at.load(kFloats, bias)) * hn::Set(kFloats, rate);
    at.store(kFloats, keeping_nan(x, hn::Exp(kFloats, times_sigmoid(hn::Set(kFloats, bound), x))),
             out);
  });
}

inline constexpr int kStateVectors = kLanes >= 16 ? 4 : 2;  // Of a register tile.
inline constexpr int kTileTokens = 3;
inline constexpr int kTileChannels = 4;
inline constexpr int64_t kStateAheadBytes = 4096;

// Calls `visit(vectors, at)` for each run of Vectors whole vectors, and then for the rest singly.
template <int Vectors, class Visit>
HWY_INLINE void for_each_strip(int64_t columns, const Visit& visit) {
  int64_t first = 0;
  for (; first + Vectors * kLanes <= columns; first += Vectors * kLanes)
    visit(std::integral_constant<int, Vectors>{}, Whole{first});
  for (; first < columns; first += kLanes) {
    visit(std::integral_constant<int, 1>{},
          Tail{first, static_cast<size_t>(std::min(kLanes, columns - first))});
  }
}

// sums[r] += factors[r * stride] * row, for each r from `first`.
template <int Rows, int Vectors, class At>
HWY_INLINE void add_outer(Floats (&sums)[Rows][Vectors], const float* factors, int64_t stride,
                          At at, const float* row, int first = 0) {
  Floats terms[Vectors];
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) terms[v] = at.load(kFloats, row + v * kLanes);
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
    if (r < first) continue;
    const Floats factor = hn::Set(kFloats, factors[r * stride]);
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) sums[r][v] = hn::MulAdd(factor, terms[v], sums[r][v]);
  }
}

// Asks for what a tile reads some rows later. The next head's state follows this one's.
template <int Vectors>
HWY_INLINE void fetch_state(const float* strip) {
#pragma GCC unroll 8
  for (int64_t at = 0; at < Vectors * kLanes * 4; at += kLineBytes)
    fetch_to_l2(reinterpret_cast<const std::byte*>(strip) + kStateAheadBytes + at);
}

template <class At>
HWY_INLINE Floats load_decay(bool of_channels, const float* decay, At at) {
  return of_channels ? at.load(kFloats, decay) : hn::Set(kFloats, *decay);
}

// Takes the key and the query of entry i back to the block's start. `factors` gets what they weigh
// the state's rows with, and `links` each entry's u: the key's row first, in both.
inline void trace_back(const DeltaBlock& block, int64_t i, const DeltaToken& token, float* factors,
                       float* links) {
  const int64_t width = block.state.shape[0];
  const bool of_channels = block.has_channel_decays;
  scale(block.entries[i].key, 1, width, factors);
  scale(token.query, token.query_scale, width, factors + width);
  for (int64_t j = i; j >= 0; --j) {
    const DeltaBlock::Entry entry = block.entries[j];
    Floats key_link = hn::Zero(kFloats);
    Floats query_link = hn::Zero(kFloats);
    for_each_vector(0, width, [&](auto at) HWY_ATTR {
      const Floats earlier = at.load(kFloats, entry.key);
      const Floats decay = load_decay(of_channels, entry.decay, at);
      const Floats key = at.load(kFloats, factors);
      const Floats query = at.load(kFloats, factors + width);
      key_link = hn::MulAdd(key, earlier, key_link);
      query_link = hn::MulAdd(query, earlier, query_link);
      at.store(kFloats, key * decay, factors);
      at.store(kFloats, query * decay, factors + width);
    });
    links[j] = hn::ReduceSum(kFloats, key_link);
    links[kStateBlock + j] = hn::ReduceSum(kFloats, query_link);
  }
}

// Rows 2t and 2t + 1 are what token t's key and query read.
template <int Tokens, int Vectors, class At>
HWY_NOINLINE void extend_tile(const DeltaBlock& block, int64_t first, const DeltaToken* tokens,
                              const float* factors, const float* links, At at, bool is_cold) {
  Floats sums[2 * Tokens][Vectors];
#pragma GCC unroll 32
  for (int i = 0; i < 2 * Tokens * Vectors; ++i) sums[i / Vectors][i % Vectors] = hn::Zero(kFloats);
  const View<const float, 2> state = block.state;
  for (int64_t c = 0; c < state.shape[0]; ++c) {
    if (is_cold) fetch_state<Vectors>(state[c].data + at.first);
    add_outer(sums, factors + c, state.shape[0], at, state[c].data);
  }
  for (int64_t j = 0; j < first; ++j)
    add_outer(sums, links + j, kStateBlock, at, block.entries[j].u);
#pragma GCC unroll 4
  for (int t = 0; t < Tokens; ++t) {
    const DeltaToken token = tokens[t];
    float* u = block.entries[first + t].u;
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      const Floats missed = at.load(kFloats, token.value + v * kLanes) - sums[2 * t][v];
      at.store(kFloats, missed * hn::Set(kFloats, token.strength), u + v * kLanes);
    }
    add_outer(sums, links + first + t, kStateBlock, at, u, 2 * t + 1);
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) at.store(kFloats, sums[2 * t + 1][v], token.out + v * kLanes);
  }
}

inline void extend_block(const DeltaBlock& block, int64_t first, std::span<const DeltaToken> tokens,
                         float* factors) {
  const auto [width, columns] = block.state.shape;
  Tiles<kTileTokens>(std::ssize(tokens)).for_each([&](auto height, int64_t top) HWY_ATTR {
    constexpr int kTokens = height;
    float links[kStateBlock * 2 * kTokens];
    for (int64_t t = 0; t < kTokens; ++t) {
      trace_back(block, first + top + t, tokens[top + t], factors + 2 * t * width,
                 links + 2 * t * kStateBlock);
    }
    // A lone token waits for memory, which whole rows of the state read best.
    for_each_strip<(kTokens == 1 ? 2 : 1) * kStateVectors>(
        columns, [&](auto vectors, auto at) HWY_ATTR {
          extend_tile<kTokens, vectors>(block, first + top, &tokens[top], factors, links, at,
                                        block.is_cold && top == 0);
        });
  });
}

template <int Rows, int Vectors, class At>
HWY_NOINLINE void close_tile(const DeltaBlock& block, int64_t top, const float* factors, At at,
                             float* next) {
  const View<const float, 2> state = block.state;
  const int64_t width = state.shape[0];
  Floats sums[Rows][Vectors];
#pragma GCC unroll 16
  for (int i = 0; i < Rows * Vectors; ++i) {
    const int64_t c = top + i / Vectors;
    sums[i / Vectors][i % Vectors] = at.load(kFloats, state[c].data + i % Vectors * kLanes) *
                                     hn::Set(kFloats, factors[kStateBlock * width + c]);
  }
  for (int64_t j = 0; j < kStateBlock; ++j) {
    if (block.is_cold && j % 4 == 0 && j / 4 < Rows)
      fetch_state<Vectors>(state[top + j / 4].data + at.first);
    add_outer(sums, factors + j * width + top, 1, at, block.entries[j].u);
  }
#pragma GCC unroll 16
  for (int i = 0; i < Rows * Vectors; ++i) {
    at.store(kFloats, sums[i / Vectors][i % Vectors],
             next + (top + i / Vectors) * state.stride[0] + i % Vectors * kLanes);
  }
}

inline void close_block(const DeltaBlock& block, float* factors, float* next) {
  const auto [width, columns] = block.state.shape;
  // Each key as the block's end sees it, and then what is left of the state.
  for_each_vector(0, width, [&](auto at) HWY_ATTR {
    Floats kept = hn::Set(kFloats, 1);
    for (int64_t j = kStateBlock - 1; j >= 0; --j) {
      at.store(kFloats, at.load(kFloats, block.entries[j].key) * kept, factors + j * width);
      kept *= load_decay(block.has_channel_decays, block.entries[j].decay, at);
    }
    at.store(kFloats, kept, factors + kStateBlock * width);
  });
  Tiles<kTileChannels>(width).for_each([&](auto height, int64_t top) HWY_ATTR {
    for_each_strip<kStateVectors>(columns, [&](auto vectors, auto at) HWY_ATTR {
      close_tile<decltype(height)::value, vectors>(block, top, factors, at, next);
    });
  });
}

}  // namespace shoal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
