#pragma once

// Linear attention by the gated delta rule. See base/recurrent_state.h for slots and checkpoints.
//
// In both ops a token's bits depend on its request's tokens alone, however they fall into calls.
// No sequence reads a checkpoint that another of the call writes. What a sequence has not been told
// to read may be NaN. Padding touches no state, and its output is zero.

#include "compute/ops/batch.h"

namespace shoal {

inline constexpr int64_t kConvTaps = 4;
inline constexpr int64_t kRecentInputs = kConvTaps + kMostOpenTokens;
inline constexpr int64_t kLoggedPositions = kStateBlock + kMostOpenTokens;

// A causal convolution of each channel, then SiLU. The last tap weights the token itself, and
// inputs before position 0 are zero.
//
// A slot keeps the input at position p at p % kRecentInputs. A sequence leaves its last
// kRecentInputs there, counting those that it took from a checkpoint.
struct ShortConv {
  ConstActivations<2> in;       // [tokens, channels]
  View<const float, 2> weight;  // [kConvTaps, channels], dense
  Sequences sequences;
  View<float, 3> slots;        // [slots, kRecentInputs, channels], dense
  View<float, 3> checkpoints;  // [checkpoints, kConvTaps - 1, channels], dense: the oldest first
  Activations<2> out;          // [tokens, channels], apart from `in`
};

// The least log of a channel's decay, so that a block's product stays within FP32.
inline constexpr float kLeastLogDecay = -5;

// Each head has a state S of [key width, value width]. With x = decays + bias and r =
// exp(log_rate), a token's decay a is exp(-r * softplus(x)), or with a lower bound exp(bound *
// sigmoid(r * x)). Its query and key are divided by sqrt(their sum of squares + 1e-6), and the
// query then by sqrt(key width). In FP32:
//   S = diag(a) S;  u = sigmoid(strength) * (value - S^T key);  S += key u^T;  out = S^T query.
//
// A slot's log has [key; u; a] for position p at p % kLoggedPositions. A sequence starts from the
// state before `from` and the log up to its first token. It leaves the state before `to`, unless
// that is 0, and the log from there to its end.
struct DeltaRule {
  // Head h reads key head h / (heads / key_heads).
  ConstActivations<3> query;  // [tokens, key_heads, key width]
  ConstActivations<3> key;    // [tokens, key_heads, key width]
  ConstActivations<3> value;  // [tokens, heads, value width]
  // A head has one decay and no bound, or one for each key channel and a bound.
  View<const float, 3> decays;     // [tokens, heads, 1 or key width]
  View<const float, 2> strengths;  // [tokens, heads]
  View<const float, 1> bias;       // [heads * decays a head]
  View<const float, 1> log_rates;  // [heads]
  float lower_bound = 0;           // From kLeastLogDecay, and below 0. Or 0 for none.
  Sequences sequences;
  View<float, 3> slots;        // [slots, heads, key width * value width], dense
  View<float, 3> logs;         // [slots, kLoggedPositions, heads * log_width()], dense
  View<float, 3> checkpoints;  // [checkpoints, heads, key width * value width], dense
  Activations<3> out;          // [tokens, heads, value width]

  constexpr int64_t log_width() const { return key.shape[2] + value.shape[2] + decays.shape[2]; }
};

}  // namespace shoal
