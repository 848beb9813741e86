#pragma once

// The part of a block of DeltaRule that needs no state.
//
// With S the state before the block, G[t] the product of its decays up to token t, and b the
// strengths, the recurrence unrolls to
//   u[t]   = b[t] (v[t] - S^T (G[t] k[t]) - sum over s < t  of <k[t], G[t] / G[s] k[s]> u[s])
//   out[t] =              S^T (G[t] q[t]) + sum over s <= t of <q[t], G[t] / G[s] k[s]> u[s]
//   S'     = G[15] S + sum over s of (G[15] / G[s] k[s]) u[s]^T.
//
// Channels' decays are bounded, so G[t] and 1 / G[s] can scale the two sides of those inner
// products. A head's one decay is not, so it multiplies them afterwards, with no division.
//
// A token of the log comes with its u as its value and a strength of 0, and one past the sequence's
// end as zeros. All is made from what the log keeps, and nothing of a token from a later one.

#include <cmath>

#include "compute/cuda/kernel/activations.cuh"
#include "compute/cuda/kernel/fragments.h"
#include "compute/cuda/kernel/norm.cuh"
#include "compute/cuda/kernel/reduce.cuh"
#include "compute/ops/recurrent_ops.h"

namespace shoal::cuda {

inline constexpr int kBlockTokens = kStateBlock;
inline constexpr int kWarpColumns = 16;  // Of the values.
inline constexpr int kHeadWarps = kDeltaWidth / kWarpColumns;

struct alignas(16) Quad {
  float at[4];
};

SHOAL_DEVICE Quad load_quad(const float* from) { return *reinterpret_cast<const Quad*>(from); }

// Padded, so that two rows' 16 values cover all banks.
using TokenRows = float[kBlockTokens][kDeltaWidth + 16];

// What all value columns share. Operands of tensor cores are rounded to TF32.
struct alignas(16) BlockOperands {
  TokenRows keys;  // These two meet S, and their products are multiplied by the factors.
  TokenRows queries;
  float aged_keys[kDeltaWidth][kBlockTokens];  // G[15] / G[s] k[s]
  float matches[kBlockTokens][kBlockTokens];   // What out[t] gains from u[s].
  Quad corrections[4][4][4];                   // What u[t] does, at [s / 4][t % 4][t / 4][s % 4].
  float kept[kDeltaWidth];                     // G[15]
  float key_factors[kBlockTokens];
  float query_factors[kBlockTokens];
  PageId checkpoint;  // It gets S'.
};

using WarpValues = float[kBlockTokens][kWarpColumns];  // b[t] v[t]

struct PreparedBlock {
  BlockOperands operands;
  WarpValues values[kHeadWarps];
};
static_assert(sizeof(PreparedBlock) == DeltaScratch::kBlockBytes);

// One head of one sequence.
struct DeltaHead {
  const DeltaRule& op;
  const Sequence& sequence;
  int32_t head;

  constexpr int32_t first() const { return sequence.length - sequence.tokens; }
  constexpr bool is_new(int32_t position) const {
    return position >= first() && position < sequence.length;
  }
  constexpr int64_t row(int32_t position) const {
    return sequence.first_token + position - first();
  }
  constexpr float* entry(int32_t position) const {
    return &op.logs[static_cast<int64_t>(sequence.state.slot)][position % int32_t{kLoggedPositions}]
                   [head * op.log_width()];
  }
  constexpr float* slot() const {
    return op.slots[static_cast<int64_t>(sequence.state.slot)][head].data;
  }
  constexpr float* checkpoint(PageId id) const {
    return op.checkpoints[static_cast<int64_t>(id)][head].data;
  }
  // Has the state before `from`, unless that is 0.
  constexpr float* source() const {
    return sequence.state.checkpoint != kReservedPage ? checkpoint(sequence.state.checkpoint)
                                                      : slot();
  }
};

// Lives in shared memory.
class BlockPreparer {
 public:
  static constexpr int kThreads = kHeadWarps * kWarpSize;

  // By all threads, for the block from position `start`. It ends with a barrier. It also logs the
  // keys and decays that are to stay.
  SHOAL_DEVICE const PreparedBlock& prepare(const DeltaHead& head, int32_t start) {
    const bool by_channel = head.op.decays.shape[2] > 1;
    const int thread = thread_index();
    read_token(head, start + thread / kTokenLanes, thread % kTokenLanes * kVector, by_channel);
    sync_block();
    if (thread < kDeltaWidth) decay_channel(thread, by_channel);
    if (thread >= kThreads - kBlockTokens) decay_token(thread % kBlockTokens);
    sync_block();
    if (const int warp = thread / kWarpSize; warp < 4) {
      match_tokens(warp / 2 == 0, warp % 2 * 8);
    } else if (thread >= kThreads - kBlockTokens) {
      finish_token(head, start, thread % kBlockTokens, by_channel);
    }
    sync_block();
    return block_;
  }

 private:
  static constexpr int kTokenLanes = kDeltaWidth / kVector;
  static_assert(kThreads == kBlockTokens * kTokenLanes);
  static constexpr float kUnitEpsilon = 1e-6F;
  static constexpr float kQueryScale = 1 / (8 * std::numbers::sqrt2_v<float>);
  static_assert(kDeltaWidth == 8 * 8 * 2);
  // G may fall to 2^-116, where its product with a key's value would be subnormal.
  static constexpr float kLift = 0x1p32F;

  // Collective.
  static SHOAL_DEVICE float inverse_length(const Vector& values) {
    return fast_inverse_root(warp_reduce<kTokenLanes>(sum_of_squares(values), Sum()) +
                             kUnitEpsilon);
  }

  static SHOAL_DEVICE Vector decays_of(const DeltaHead& head, int64_t row, int channel,
                                       bool by_channel) {
    const DeltaRule& op = head.op;
    const float* given = op.decays[row][head.head].data;
    const float rate = expf(op.log_rates[head.head]);
    if (!by_channel) return filled(expf(-rate * softplus(*given + op.bias[head.head])));
    Vector decays = load_vector(given + channel);
    const Vector bias = load_vector(&op.bias[head.head * kDeltaWidth + channel]);
    SHOAL_UNROLL
    for (int i = 0; i < kVector; ++i) {
      decays.at[i] = fast_exp(op.lower_bound * sigmoid(rate * (decays.at[i] + bias.at[i])));
    }
    return decays;
  }

  // Sixteen lanes take each token. A head's one decay goes to all of its channels.
  SHOAL_DEVICE void read_token(const DeltaHead& head, int32_t position, int channel,
                               bool by_channel) {
    const DeltaRule& op = head.op;
    const int token = position % kBlockTokens;
    float* logged_key = head.entry(position) + channel;  // It may have any alignment.
    float* logged_decay = head.entry(position) + (2 * kDeltaWidth + (by_channel ? channel : 0));
    Vector key{};
    Vector value{};
    Vector decay = filled(1);
    Chunk query{};
    float strength = 0;
    if (position < head.first()) {
      SHOAL_UNROLL
      for (int i = 0; i < kVector; ++i) {
        key.at[i] = logged_key[i];
        value.at[i] = logged_key[kDeltaWidth + i];
        decay.at[i] = logged_decay[by_channel ? i : 0];
      }
    } else if (head.is_new(position)) {
      const int64_t row = head.row(position);
      const int32_t key_head = head.head * static_cast<int32_t>(op.key.shape[1]) /
                               static_cast<int32_t>(op.value.shape[1]);
      query = load_chunk(bf16_at(op.query, row, key_head) + channel);
      key = load_vector(bf16_at(op.key, row, key_head) + channel);
      value = load_vector(bf16_at(op.value, row, head.head) + channel);
      strength = sigmoid(op.strengths[row][head.head]);
      decay = decays_of(head, row, channel, by_channel);
      value = scaled(value, strength);
    }
    store_vector(&block_.values[channel / kWarpColumns][token][channel % kWarpColumns], value);
    store_vector(&rows_[token][channel], decay);
    if (channel == 0) {
      strengths_[token] = strength;
      lone_decays_[token] = by_channel ? 1 : decay.at[0];
    }
    const float key_scale = inverse_length(key);
    if (head.is_new(position)) key = scaled(key, key_scale);
    store_vector(&block_.operands.keys[token][channel], key);
    const Vector wide = to_vector(query);
    store_vector(&block_.operands.queries[token][channel], scaled(wide, inverse_length(wide)));
    if (!head.is_new(position) || position < head.sequence.state.to) return;
    SHOAL_UNROLL
    for (int i = 0; i < kVector; ++i) {
      logged_key[i] = key.at[i];
      if (by_channel || channel + i == 0) logged_decay[i] = decay.at[i];
    }
  }

  static SHOAL_DEVICE const BF16* bf16_at(const ConstActivations<3>& heads, int64_t row,
                                          int32_t head) {
    return reinterpret_cast<const BF16*>(heads.data) + row * heads.stride[0] +
           head * heads.stride[1];
  }

  SHOAL_DEVICE void decay_channel(int channel, bool by_channel) {
    BlockOperands& operands = block_.operands;
    float keys[kBlockTokens];
    float decays[kBlockTokens];
    float so_far = by_channel ? kLift : 1;
    SHOAL_UNROLL
    for (int t = 0; t < kBlockTokens; ++t) {
      keys[t] = operands.keys[t][channel];
      decays[t] = rows_[t][channel];
      if (by_channel) so_far *= decays[t];
      operands.keys[t][channel] = to_tf32(keys[t] * so_far);
      operands.queries[t][channel] = to_tf32(operands.queries[t][channel] * so_far);
      rows_[t][channel] = to_tf32(keys[t] * fast_reciprocal(so_far));
    }
    float later = 1;
    SHOAL_UNROLL
    for (int first = kBlockTokens - 4; first >= 0; first -= 4) {
      Quad aged;
      SHOAL_UNROLL
      for (int i = 3; i >= 0; --i) {
        aged.at[i] = to_tf32(keys[first + i] * later);
        later *= decays[first + i];
      }
      *reinterpret_cast<Quad*>(&operands.aged_keys[channel][first]) = aged;
    }
    operands.kept[channel] = later;
  }

  SHOAL_DEVICE void decay_token(int s) {
    float kept = 1;
    SHOAL_UNROLL_BY(4)
    for (int t = 0; t < kBlockTokens; ++t) {
      if (t > s) kept *= lone_decays_[t];
      between_[t][s] = kept;
    }
  }

  // Collective: the inner products of all keys, or queries, with eight keys from `first`.
  SHOAL_DEVICE void match_tokens(bool of_keys, int first) {
    BlockOperands& operands = block_.operands;
    const TokenRows& rows = of_keys ? operands.keys : operands.queries;
    const int lane = lane_index();
    const int row = lane / 4;
    float sums[2][4] = {};
    SHOAL_UNROLL
    for (int step = 0; step < kDeltaWidth; step += 16) {
      const int channel = step + lane % 4 * 4;
      const Quad top = load_quad(&rows[row][channel]);
      const Quad bottom = load_quad(&rows[row + 8][channel]);
      const Quad key = load_quad(&rows_[first + row][channel]);
      SHOAL_UNROLL
      for (int i = 0; i < 4; i += 2) {
        mma_tf32(sums[i / 2], {top.at[i], bottom.at[i], top.at[i + 1], bottom.at[i + 1]},
                 {key.at[i], key.at[i + 1]});
      }
    }
    SHOAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int t = place_in_sum(lane, i).row;
      const int s = first + place_in_sum(lane, i).column;
      const float match = (sums[0][i] + sums[1][i]) * between_[t][s];
      if (of_keys) {
        operands.corrections[s / 4][t % 4][t / 4].at[s % 4] = -strengths_[t] * match;
      } else {
        operands.matches[t][s] = s <= t ? to_tf32(kQueryScale * match) : 0;
      }
    }
  }

  SHOAL_DEVICE void finish_token(const DeltaHead& head, int32_t start, int token, bool by_channel) {
    BlockOperands& operands = block_.operands;
    const float factor = by_channel ? 1 / kLift : lone_decays_[0] * between_[token][0];
    operands.key_factors[token] = -strengths_[token] * factor;
    operands.query_factors[token] = kQueryScale * factor;
    if (token < kBlockTokens - 1) return;
    operands.checkpoint = head.is_new(start + token)
                              ? head.op.sequences.checkpoint_after(head.sequence, start + token)
                              : kReservedPage;
  }

  PreparedBlock block_;
  TokenRows rows_;  // The decays, and then the keys, over G if channels have decays of their own.
  float lone_decays_[kBlockTokens];            // 1 if channels have their own.
  float between_[kBlockTokens][kBlockTokens];  // G[t] / G[s] of those.
  float strengths_[kBlockTokens];
};

}  // namespace shoal::cuda
