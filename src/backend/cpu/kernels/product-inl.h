// The one matrix product. A lane holds one output, so nothing is ever summed across lanes, and
// the shape of a register tile cannot change a result.

#if defined(SHOAL_CPU_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_PRODUCT_INL_H
#undef SHOAL_CPU_PRODUCT_INL_H
#else
#define SHOAL_CPU_PRODUCT_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#include "backend/cpu/kernels/elementwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::cpu::HWY_NAMESPACE {

using Words = hn::Vec<decltype(kWords)>;

inline constexpr int64_t kLineBytes = 64;
inline constexpr int64_t kPairElements = 2 * kPanelRows;  // One pair of columns of a panel.
inline constexpr int64_t kVectorElements = 2 * kLanes;    // One vector's rows of such a pair.
inline constexpr int kTileRows = 6;

// With more rows than this, an FP8 block is decoded once into BF16, not once in every tile.
inline constexpr int kDirectFp8Rows = 4;
// FP8 is decoded through FP16, whose exponent bias is larger by 8.
inline constexpr float kFp8DecodedScale = 256;

// The vectors of a tile: as many as the registers hold beside their weights and one input.
constexpr int tile_vectors(int rows) {
  constexpr int kRegisters = kLanes >= 16 ? 32 : 16;
  const int fit = rows == 1 ? 8 : (kRegisters - 2) / (rows + 1);
  return std::min<int>(kPanelRows / kLanes, std::bit_floor<unsigned>(fit));
}

// Reads the even (0) or odd (1) column of a pair, for two vectors of rows.
template <int Column>
HWY_INLINE void load_column(const BF16* weights, Floats* out) {
#pragma GCC unroll 2
  for (int vector = 0; vector < 2; ++vector) {
    const auto* first = reinterpret_cast<const uint32_t*>(weights + vector * kVectorElements);
    const Words pairs = hn::LoadU(kWords, first);
    out[vector] = hn::BitCast(
        kFloats, Column == 0 ? hn::ShiftLeft<16>(pairs) : pairs & hn::Set(kWords, 0xFFFF0000));
  }
}

template <int Column>
HWY_INLINE void load_column(const Fp8* weights, Floats* out) {
  constexpr hn::Repartition<int16_t, FloatTag> kPairs;
  constexpr hn::Repartition<hwy::float16_t, FloatTag> kHalves;
  const auto pairs = hn::LoadU(kPairs, reinterpret_cast<const int16_t*>(weights));
  const auto codes = Column == 0 ? hn::ShiftLeft<8>(pairs) : pairs;
  // s eeee mmm becomes s 0eeee mmm0000000, which is exact for subnormals too.
  const auto bits = hn::ShiftRight<1>(codes) & hn::Set(kPairs, static_cast<int16_t>(0xBF80));
  out[0] = hn::PromoteLowerTo(kFloats, hn::BitCast(kHalves, bits));
  out[1] = hn::PromoteUpperTo(kFloats, hn::BitCast(kHalves, bits));
}

// Reads both columns as BF16 pairs, for two vectors of rows.
HWY_INLINE void load_pairs(const BF16* weights, Words* out) {
  out[0] = hn::LoadU(kWords, reinterpret_cast<const uint32_t*>(weights));
  out[1] = hn::LoadU(kWords, reinterpret_cast<const uint32_t*>(weights + kVectorElements));
}

HWY_INLINE void load_pairs(const Fp8* weights, Words* out) {
  Floats even[2];
  Floats odd[2];
  load_column<0>(weights, even);
  load_column<1>(weights, odd);
  out[0] = hn::ShiftRight<16>(hn::BitCast(kWords, even[0])) | hn::BitCast(kWords, odd[0]);
  out[1] = hn::ShiftRight<16>(hn::BitCast(kWords, even[1])) | hn::BitCast(kWords, odd[1]);
}

template <int Column, int Rows, int Vectors, class Weight>
HWY_INLINE void add_column(const float* in, const Weight* weights, Floats (&sums)[Rows][Vectors]) {
  Floats column[Vectors];
#pragma GCC unroll 8
  for (int vector = 0; vector < Vectors; vector += 2) {
    load_column<Column>(weights + vector * kVectorElements, column + vector);
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    const Floats input = hn::Set(kFloats, in[row * kBlockColumns + Column]);
#pragma GCC unroll 8
    for (int vector = 0; vector < Vectors; ++vector) {
      sums[row][vector] = hn::MulAdd(input, column[vector], sums[row][vector]);
    }
  }
}

// Adds one pair of columns: in two FP32 steps, or in one BF16 dot product.
template <int Rows, int Vectors, class Weight>
HWY_INLINE void add_pair(const float* in, const Weight* weights, Floats (&sums)[Rows][Vectors]) {
  add_column<0>(in, weights, sums);
  add_column<1>(in, weights, sums);
}

template <int Rows, int Vectors, class Weight>
HWY_INLINE void add_pair(const BF16* in, const Weight* weights, Floats (&sums)[Rows][Vectors]) {
  constexpr hn::Repartition<hwy::bfloat16_t, FloatTag> kPairs;
  Words pairs[Vectors];
#pragma GCC unroll 8
  for (int vector = 0; vector < Vectors; vector += 2) {
    load_pairs(weights + vector * kVectorElements, pairs + vector);
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    uint32_t bits = 0;
    std::memcpy(&bits, in + row * kBlockColumns, sizeof bits);
    const auto input = hn::BitCast(kPairs, hn::Set(kWords, bits));
#pragma GCC unroll 8
    for (int vector = 0; vector < Vectors; ++vector) {
      Floats odd = hn::Zero(kFloats);  // Only Highway's emulation uses it.
      const Floats sum = hn::ReorderWidenMulAccumulate(
          kFloats, input, hn::BitCast(kPairs, pairs[vector]), sums[row][vector], odd);
      sums[row][vector] = hn::RearrangeToOddPlusEven(sum, odd);
    }
  }
}

// Up to kBlockColumns columns of a panel.
template <class Weight>
struct Block {
  const Weight* weights;
  int64_t pairs;
  float scale;
};

// Memory that a tile fetches while it computes: `step` bytes for each line of weights it reads.
struct Lookahead {
  const char* next;
  int64_t step;
};

// out[Rows, kPanelRows] += scale * in * transpose(block).
template <int Rows, class Operand, class Weight>
HWY_NOINLINE void multiply_tile(const Operand* in, const Block<Weight>& block, Lookahead ahead,
                                float* out, int64_t out_stride) {
  constexpr int kVectors = tile_vectors(Rows);
  constexpr int64_t kLines = ceil_div(kVectors * kVectorElements * sizeof(Weight), kLineBytes);
  constexpr int64_t kStrips = kPanelRows / (kVectors * kLanes);
  const int64_t step = ahead.step / (kStrips * kLines);
  for (int64_t first = 0; first < kPanelRows; first += kVectors * kLanes) {
    Floats sums[Rows][kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < Rows * kVectors; ++i) sums[i / kVectors][i % kVectors] = hn::Zero(kFloats);

    const Weight* weights = block.weights + 2 * first;
    const Operand* pair = in;
    do {
#pragma GCC unroll 4
      for (int line = 0; line < kLines; ++line, ahead.next += step) hwy::Prefetch(ahead.next);
      add_pair(pair, weights, sums);
      weights += kPairElements;
      pair += 2;
    } while (pair != in + 2 * block.pairs);

    const Floats scale = hn::Set(kFloats, block.scale);
#pragma GCC unroll 32
    for (int i = 0; i < Rows * kVectors; ++i) {
      float* total = out + i / kVectors * out_stride + first + i % kVectors * kLanes;
      const Floats sum = sums[i / kVectors][i % kVectors];
      hn::StoreU(hn::MulAdd(sum, scale, hn::LoadU(kFloats, total)), kFloats, total);
    }
  }
}

// Picks the tile for a run-time number of rows, at most MaxRows.
template <int MaxRows, class... Arguments>
HWY_INLINE void multiply_rows(int64_t rows, const Arguments&... arguments) {
  if constexpr (MaxRows > 1) {
    if (rows < MaxRows) return multiply_rows<MaxRows - 1>(rows, arguments...);
  }
  multiply_tile<MaxRows>(arguments...);
}

// The block stays in L1 while tiles of near-equal height pass over it and share the fetching.
template <class Operand>
void multiply_block(const Operand* in, int64_t rows, const Block<BF16>& block, Lookahead ahead,
                    float* out, int64_t out_stride) {
  int64_t tiles = ceil_div(rows, kTileRows);
  ahead.step /= tiles;
  for (int64_t row = 0; row < rows; --tiles) {
    const int64_t height =
        (rows - row) >= tiles * kTileRows ? kTileRows : ceil_div(rows - row, tiles);
    multiply_rows<kTileRows>(height, in + row * kBlockColumns, block, ahead, out + row * out_stride,
                             out_stride);
    ahead.next += ahead.step * block.pairs;
    row += height;
  }
}

template <class Operand>
void multiply_block(const Operand* in, int64_t rows, const Block<Fp8>& block, Lookahead ahead,
                    float* out, int64_t out_stride) {
  if (rows <= kDirectFp8Rows) {
    return multiply_rows<kDirectFp8Rows>(rows, in, block, ahead, out, out_stride);
  }
  alignas(kLineBytes) BF16 decoded[kPanelRows * kBlockColumns];
  for (int64_t i = 0; i < block.pairs * kPairElements; i += 2 * kVectorElements) {
    Words pairs[2];
    load_pairs(block.weights + i, pairs);
    hn::Store(pairs[0], kWords, reinterpret_cast<uint32_t*>(decoded + i));
    hn::Store(pairs[1], kWords, reinterpret_cast<uint32_t*>(decoded + i + kVectorElements));
  }
  multiply_block(in, rows, Block<BF16>{decoded, block.pairs, block.scale}, ahead, out, out_stride);
}

template <class Operand, class Weight>
void multiply_panel(Operands in, const Panel& panel, float* out, int64_t out_stride) {
  constexpr int64_t kPairBytes = kPairElements * sizeof(Weight);
  for (int64_t column = 0; column < panel.columns; column += kBlockColumns) {
    Block<Weight> block{static_cast<const Weight*>(panel.data) + column * kPanelRows,
                        ceil_div(std::min(kBlockColumns, panel.columns - column), 2), 1};
    if constexpr (std::is_same_v<Weight, Fp8>) {
      block.scale = panel.scales[column / kBlockColumns] * kFp8DecodedScale;
    }
    const Lookahead ahead{
        reinterpret_cast<const char*>(block.weights) + kBlockColumns / 2 * kPairBytes, kPairBytes};
    multiply_block(static_cast<const Operand*>(in.data) + column * in.rows, in.rows, block, ahead,
                   out, out_stride);
  }
}

template <class Operand>
void multiply(Operands in, const Panel& panel, float* out, int64_t out_stride) {
  for (int64_t row = 0; row < in.rows; ++row) {
    for (int64_t i = 0; i < kPanelRows; i += kLanes) {
      hn::StoreU(hn::Zero(kFloats), kFloats, out + row * out_stride + i);
    }
  }
  if (panel.scales != nullptr) return multiply_panel<Operand, Fp8>(in, panel, out, out_stride);
  multiply_panel<Operand, BF16>(in, panel, out, out_stride);
}

template <class Operand>
void store_operands(const float* in, int64_t count, Operands out, int64_t row, int64_t column) {
  while (count > 0) {
    const int64_t offset = column % kBlockColumns;
    const int64_t run = std::min(count, kBlockColumns - offset);
    Operand* first = static_cast<Operand*>(out.data) + (column - offset) * out.rows +
                     row * kBlockColumns + offset;
    if constexpr (std::is_same_v<Operand, BF16>) {
      narrow(in, run, first);
    } else {
      for_each_vector(0, run,
                      [=](auto at) HWY_ATTR { at.store(kFloats, at.load(kFloats, in), first); });
    }
    if (run % 2 != 0) first[run] = Operand{};
    in += run;
    column += run;
    count -= run;
  }
}

}  // namespace shoal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
