#pragma once

#include <cstdint>

#include "base/arithmetic.h"
#include "base/ids.h"

namespace shoal {

// A token mask is an array of words. Bit t % 32 of word t / 32 is set if token t is allowed.
using MaskWord = uint32_t;
inline constexpr int32_t kMaskWordBits = 32;

constexpr int64_t mask_words(int64_t vocab) { return ceil_div(vocab, kMaskWordBits); }

constexpr MaskWord mask_bit(TokenId token) { return MaskWord{1} << (token % kMaskWordBits); }

constexpr bool mask_allows(const MaskWord* mask, TokenId token) {
  return (mask[token / kMaskWordBits] & mask_bit(token)) != 0;
}

}  // namespace shoal
