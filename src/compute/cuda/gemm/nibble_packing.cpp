#include "compute/cuda/gemm/nibble_packing.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "compute/cuda/gemm/nibbles.h"
#include "compute/ops/int4_codes.h"

namespace shoal::cuda {
namespace {

constexpr int64_t kWordColumns = 32;  // Those that four lanes have in one word each.
using WordCodes = std::array<uint8_t, kWordColumns / 2>;

// What a checkpoint's byte adds to a word, for each of the word's pairs.
using Spreading = std::array<std::array<uint32_t, 256>, 4>;
constexpr Spreading spreading_of(const NibbleBits& bits) {
  Spreading words{};
  for (int pair = 0; pair < 4; ++pair) {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      for (int bit = 0; bit < 8; ++bit) {
        words[pair][byte] |= (byte >> bit & 1) << (bits[pair][bit % 4] + bit / 4 * 16);
      }
    }
  }
  return words;
}
constexpr Spreading kIntegerSpreading = spreading_of(kIntegerBits);
constexpr Spreading kFloatSpreading = spreading_of(kFloatBits);

bool keeps_codes(const MatrixSource& source, WeightFormat format) {
  return source.format == format && (source.group.columns % group_columns(format) == 0 ||
                                     source.group.columns >= source.columns);
}

// Columns past the end meet zeros in the input, so any code serves.
WordCodes read_codes(const MatrixSource& source, WeightFormat format, int64_t row, int64_t first) {
  WordCodes codes{};
  if (row >= source.rows || first >= source.columns) return codes;
  if (keeps_codes(source, format)) {
    const std::byte* from = source.data + (row * source.row_stride + first) / 2;
    if (first + kWordColumns <= source.columns) {
      std::memcpy(codes.data(), from, codes.size());
    } else {
      std::memcpy(codes.data(), from, ceil_div(source.columns - first, 2));
    }
    return codes;
  }
  read_int4_group(source, row, first, format, reinterpret_cast<std::byte*>(codes.data()));
  return codes;
}

float read_scale(const MatrixSource& source, WeightFormat format, int64_t row, int64_t first) {
  if (row >= source.rows || first >= source.columns) return 0;
  if (keeps_codes(source, format)) return source.group_scale(row, first);
  std::array<int8_t, kLargestGroup> unused{};
  return source.read_group(row, first, format, unused.data());
}

}  // namespace

void pack_nibble_line(const MatrixSource& source, WeightFormat format, int64_t line,
                      std::byte* out) {
  const Spreading& spread = is_integer(format) ? kIntegerSpreading : kFloatSpreading;
  for (int64_t first = 0; first < source.columns; first += kFp8Block) {
    uint32_t words[2][4][4];  // [row, lane, word]
    for (int odd = 0; odd < 2; ++odd) {
      for (int word = 0; word < 4; ++word) {
        const WordCodes codes =
            read_codes(source, format, 2 * line + odd, first + word * kWordColumns);
        for (int lane = 0; lane < 4; ++lane) {
          words[odd][lane][word] = spread[0][codes[lane]] | spread[1][codes[4 + lane]] |
                                   spread[2][codes[8 + lane]] | spread[3][codes[12 + lane]];
        }
      }
    }
    std::memcpy(out + first, words, sizeof(words));
  }
}

void pack_nibble_scales(const MatrixSource& source, WeightFormat format, int64_t eighth,
                        std::byte* out) {
  for (int64_t block = 0; block < source.columns; block += kFp8Block) {
    for (int64_t row = 8 * eighth; row < 8 * eighth + 8; ++row) {
      for (int64_t first = block; first < block + kFp8Block; first += group_columns(format)) {
        const float scale = read_scale(source, format, row, first);
        if (is_integer(format)) {
          *reinterpret_cast<BF16*>(out) = to_bf16(scale);
        } else {
          *out = std::byte{scale_byte(format, scale)};
        }
        out += bytes_per_scale(format);
      }
    }
  }
}

}  // namespace shoal::cuda
