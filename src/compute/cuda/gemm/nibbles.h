#pragma once

// How 4-bit codes lie in device memory: in the order in which a thread hands them to wgmma.
//
// Two rows make a line, which has 128 bytes for each block of 128 columns: 64 of the even row and
// then 64 of the odd. Of a row's 64, lane q of the four that share it takes the q-th 16. Its word w
// holds four pairs of codes, of which pair j is columns 32 w + 8 j + 2 q and the next. The first of
// a pair is in the word's low half, and the second in the same bits of the high half.

#include <array>
#include <cstdint>

namespace shoal::cuda {

// The bits of a half that hold each pair's code, from the code's lowest. Those of E2M1 are where
// few shifts bring them to a BF16's sign and to the ends of its exponent and significand.
using NibbleBits = std::array<std::array<int, 4>, 4>;
inline constexpr NibbleBits kIntegerBits{
    {{0, 1, 2, 3}, {4, 5, 6, 7}, {8, 9, 10, 11}, {12, 13, 14, 15}}};
inline constexpr NibbleBits kFloatBits{
    {{6, 7, 8, 15}, {3, 4, 5, 12}, {0, 1, 2, 9}, {13, 10, 11, 14}}};

// Two BF16 values: 136 more than the integers.
constexpr uint32_t biased_integer_pair(uint32_t word, int pair) {
  return (word >> 4 * pair & 0x000F000F) | 0x43004300;
}

// Two BF16 values: the floats times 2^-126.
constexpr uint32_t tiny_float_pair(uint32_t word, int pair) {
  if (pair < 3) return word << 3 * pair & 0x81C081C0;
  return (word << 1 & 0x80008000) | (word >> 3 & 0x01800180) | (word >> 7 & 0x00400040);
}

}  // namespace shoal::cuda
