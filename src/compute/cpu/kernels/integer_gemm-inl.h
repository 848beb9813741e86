// The GEMM with integer weights. A lane holds one output, and adds four columns in a step. A
// group's sum is exact, so neither the tile nor the instruction set can change it. FP4 weights
// take the same path, since twice an FP4 code is an integer.

#if defined(SHOAL_CPU_INTEGER_GEMM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_INTEGER_GEMM_INL_H
#undef SHOAL_CPU_INTEGER_GEMM_INL_H
#else
#define SHOAL_CPU_INTEGER_GEMM_INL_H
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "compute/cpu/kernels/elementwise-inl.h"
#include "compute/cpu/kernels/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::cpu::HWY_NAMESPACE {

inline constexpr hn::RebindToSigned<FloatTag> kInts;
inline constexpr hn::Repartition<int16_t, FloatTag> kShorts;
inline constexpr hn::Repartition<int8_t, FloatTag> kSignedBytes;
using Ints = hn::Vec<decltype(kInts)>;

inline constexpr bool kHasVnni = HWY_TARGET <= HWY_AVX3_DL;
inline constexpr int kCodedTileRows = 6;

// One input row's share of a block.
template <WeightFormat Format>
struct CodedRow {
  static constexpr int64_t kSlots = std::max<int64_t>(4, kBlockColumns / group_columns(Format));

  int8_t codes[kBlockColumns];
  float scales[kSlots];
  // Each cancels what making the weights unsigned adds to a group's sum, and so starts that sum.
  int32_t corrections[kSlots];
};
static_assert(sizeof(CodedRow<WeightFormat::kNvfp4>) <= kBlockColumns * sizeof(float));

// What is added to a weight to make it unsigned.
constexpr uint32_t unsigned_offset(WeightFormat format) {
  return has_fp4_codes(format) ? 12 : 1U << (bits_of(format) - 1);
}

// Without VNNI, 4-bit products are summed in 16 bits, in which a group's true sum fits.
constexpr bool sums_in_shorts(WeightFormat format) { return !kHasVnni && bits_of(format) == 4; }

// From sums of a group's input codes, by column.
template <WeightFormat Format>
HWY_INLINE int32_t correction_of(Ints totals) {
  auto terms = hn::BitCast(kWords, totals);
  // A quad's last two columns are summed in the high half of a lane.
  if (sums_in_shorts(Format)) terms = hn::Shl(terms, hn::Dup128VecFromValues(kWords, 0, 0, 16, 16));
  const uint32_t sum = (0U - hn::ReduceSum(kWords, terms)) * unsigned_offset(Format);
  const uint32_t borrowed = sums_in_shorts(Format) ? (sum & 0x8000) << 1 : 0;
  return static_cast<int32_t>(sum + borrowed);
}

// A value that is not finite makes its group's scale so.
template <WeightFormat Format>
HWY_INLINE void code_group(const float* in, int64_t count, CodedRow<Format>& out, int64_t group) {
  constexpr int64_t kVectors = group_columns(Format) / kLanes;
  constexpr hn::Rebind<int8_t, FloatTag> kCodes;
  Floats values[kVectors];
  Ints magnitudes = hn::Zero(kInts);
#pragma GCC unroll 8
  for (int64_t i = 0; i < kVectors; ++i) {
    const int64_t left = count - i * kLanes;
    values[i] = left >= kLanes ? hn::LoadU(kFloats, in + i * kLanes)
                               : hn::LoadN(kFloats, in + i * kLanes, std::max<int64_t>(left, 0));
    magnitudes = hn::Max(magnitudes, hn::BitCast(kInts, hn::Abs(values[i])));
  }
  constexpr auto kLeast = std::bit_cast<int32_t>(0x1p-100F);
  const auto largest = std::bit_cast<float>(std::max(hn::ReduceMax(kInts, magnitudes), kLeast));
  Ints total = hn::Zero(kInts);
#pragma GCC unroll 8
  for (int64_t i = 0; i < kVectors; ++i) {
    const Ints codes = hn::NearestInt(values[i] * hn::Set(kFloats, 127 / largest));
    total += codes;
    hn::StoreU(hn::DemoteTo(kCodes, codes), kCodes,
               out.codes + group * group_columns(Format) + i * kLanes);
  }
  out.scales[group] = largest / 127;
  out.corrections[group] = correction_of<Format>(total);
}

template <WeightFormat Format>
void store_codes(const float* in, int64_t count, Operands out, int64_t row, int64_t column) {
  constexpr int64_t kGroup = group_columns(Format);
  for (int64_t first = 0; first < count; first += kGroup, column += kGroup) {
    CodedRow<Format>& block =
        static_cast<CodedRow<Format>*>(out.data)[column / kBlockColumns * out.rows + row];
    code_group<Format>(in + first, count - first, block, column % kBlockColumns / kGroup);
  }
}

// GCC would carry each sum through the loop twice, once in the intrinsics' own type, and spill.
HWY_INLINE Ints pinned(Ints sum) {
  asm("" : "+v"(sum.raw));
  return sum;
}

// In lanes of `Bits`. Written as a sum, GCC adds into the other register and moves the result back.
template <int Bits>
HWY_INLINE Ints add_in_place(Ints sum, Ints terms) {
  if constexpr (kLanes == 4) {
    constexpr hn::Repartition<hwy::SignedFromSize<Bits / 8>, FloatTag> kTag;
    return hn::BitCast(kInts, hn::BitCast(kTag, sum) + hn::BitCast(kTag, terms));
  } else if constexpr (Bits == 16) {  // NOLINT(bugprone-branch-clone): it cannot read assembly.
    asm("vpaddw %1, %0, %0" : "+v"(sum.raw) : "v"(terms.raw));
  } else {
    asm("vpaddd %1, %0, %0" : "+v"(sum.raw) : "v"(terms.raw));
  }
  return sum;
}

// Without VNNI, 8-bit products would saturate, so their weights get their signs back and hand them
// to the inputs.
template <WeightFormat Format>
struct GroupSum {
  static constexpr bool kInShorts = sums_in_shorts(Format);

  static HWY_INLINE Ints start(int32_t correction) {
    return kHasVnni || kInShorts ? hn::Set(kInts, correction) : hn::Zero(kInts);
  }

  static HWY_INLINE Ints add(Ints sum, Bytes weights, Ints quad) {
    const auto input = hn::BitCast(kSignedBytes, quad);
    if constexpr (kHasVnni) {
      return hn::SumOfMulQuadAccumulate(kInts, weights, input, sum);
    } else if constexpr (kInShorts) {
      return add_in_place<16>(
          sum, hn::BitCast(kInts, hn::SatWidenMulPairwiseAdd(kShorts, weights, input)));
    } else {
      const auto codes = hn::BitCast(kSignedBytes, weights ^ hn::Set(kBytes, 0x80));
      const auto pairs =
          hn::SatWidenMulPairwiseAdd(kShorts, hn::BitCast(kBytes, hn::Abs(codes)),
                                     hn::IfNegativeThenNegOrUndefIfZero(codes, input));
      return add_in_place<32>(sum, widen(pairs));
    }
  }

  static HWY_INLINE Ints finish(Ints sum) {
    return kInShorts ? widen(hn::BitCast(kShorts, sum)) : sum;
  }

  static HWY_INLINE Ints widen(hn::Vec<decltype(kShorts)> pairs) {
    return hn::WidenMulPairwiseAdd(kInts, pairs, hn::Set(kShorts, 1));
  }
};

// A tile's vectors are rows from `first`, and then the same rows of the panel's second half.
constexpr int64_t row_of_vector(int64_t first, int vector) {
  return first + vector / 2 * kLanes + vector % 2 * (kPanelRows / 2);
}

// Twice each FP4 value, made unsigned.
alignas(16) inline constexpr auto kUnsignedFp4 = [] {
  std::array<uint8_t, 16> table{};
  for (size_t code = 0; code < table.size(); ++code)
    table[code] =
        static_cast<uint8_t>(2 * kFp4Values[code] + unsigned_offset(WeightFormat::kMxfp4));
  return table;
}();

// The unsigned weight in the low half of each byte.
template <WeightFormat Format>
HWY_INLINE Bytes low_weights(Bytes codes) {
  if constexpr (!has_fp4_codes(Format)) return codes & hn::Set(kBytes, 15);
  const Bytes table = hn::LoadDup128(kBytes, kUnsignedFp4.data());
#if HWY_TARGET <= HWY_AVX3_DL
  return hn::TableLookupLanes(table, {codes.raw});  // The table repeats, so no mask is needed.
#else
  return hn::TableLookupBytes(table, codes & hn::Set(kBytes, 15));
#endif
}

// A vector of a group's scales, from `row`. E4M3 ones come out smaller by kFp8DecodedScale, and
// E8M0's least, 2^-127, as 0.
template <WeightFormat Format>
HWY_INLINE Floats load_scales(const uint8_t* scales, int64_t row) {
  if constexpr (scale_type(Format) == ScaleType::kBF16) {
    return hn::PromoteTo(
        kFloats, hn::LoadU(kNarrow, reinterpret_cast<const hwy::bfloat16_t*>(scales) + row));
  }
  const auto bytes = hn::LoadU(hn::Rebind<uint8_t, FloatTag>(), scales + row);
  if constexpr (scale_type(Format) == ScaleType::kE8M0) {
    return hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::PromoteTo(kWords, bytes)));
  }
  const auto halves = hn::ShiftLeft<7>(hn::PromoteTo(hn::Rebind<uint16_t, FloatTag>(), bytes));
  return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), halves));
}

// What a finished sum is multiplied by.
template <WeightFormat Format>
HWY_INLINE float last_factor(const Panel& panel) {
  if (has_factor(Format)) return panel.scales[0] * (kFp8DecodedScale / 2);
  return has_fp4_codes(Format) ? 0.5F : 1;
}

template <WeightFormat Format, int Vectors>
HWY_INLINE void load_codes(const uint8_t* step, int64_t first, Bytes (&out)[Vectors]) {
#pragma GCC unroll 4
  for (int i = 0; i < Vectors; i += 2) {
    const Bytes low = hn::LoadU(kBytes, step + row_of_vector(first, i) * kQuadColumns);
    if constexpr (bits_of(Format) == 4) {
      out[i] = low_weights<Format>(low);
      out[i + 1] =
          low_weights<Format>(hn::BitCast(kBytes, hn::ShiftRight<4>(hn::BitCast(kShorts, low))));
    } else {
      out[i] = low;
      out[i + 1] = hn::LoadU(kBytes, step + row_of_vector(first, i + 1) * kQuadColumns);
    }
  }
}

// Later bytes, which a pass fetches while it computes: in each step, some lines `stride` apart.
struct Fetch {
  const uint8_t* next;
  int64_t stride;
  int64_t step;
};

// A row's sums and totals both stay in registers, so a taller tile is narrower.
constexpr int64_t coded_vectors(int64_t rows) {
  if (kLanes >= 16) return rows <= 3 ? 4 : 2;
  return rows <= 2 ? 8 / rows : 2;
}

// A step's share of its group, scales included.
constexpr int64_t whole_step_bytes(WeightFormat format) {
  return group_bytes(format) * kQuadColumns / group_columns(format);
}

// That a tile's step uses, and so fetches.
constexpr int64_t step_lines(WeightFormat format, int64_t rows) {
  return ceil_div(whole_step_bytes(format) * coded_vectors(rows) * kLanes / kPanelRows, kLineBytes);
}

// One pass along a panel: out = in * transpose(some of its rows). `in` has `in_stride` rows.
template <WeightFormat Format, int Rows>
HWY_NOINLINE void multiply_coded_tile(const CodedRow<Format>* in, int64_t in_stride,
                                      const Panel& panel, int64_t first, Fetch fetch, float* out,
                                      int64_t out_stride) {
  using Sum = GroupSum<Format>;
  constexpr int kVectors = coded_vectors(Rows);
  constexpr int64_t kGroup = group_columns(Format);
  constexpr int64_t kGroups = kBlockColumns / kGroup;
  constexpr int64_t kStepLines = step_lines(Format, Rows);
  Floats totals[Rows][kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * kVectors; ++i) totals[i / kVectors][i % kVectors] = hn::Zero(kFloats);

  const auto* data = static_cast<const uint8_t*>(panel.data);
  for (int64_t left = panel.columns, group = 0; left > 0; left -= kGroup) {
    Ints sums[Rows][kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < Rows * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] = Sum::start(in[i / kVectors].corrections[group]);
    }

    const uint8_t* scales = data;
    data += kPanelRows * bytes_per_scale(Format);
#pragma GCC unroll 2
    for (int64_t column = 0; column < kGroup; column += kQuadColumns, data += step_bytes(Format)) {
#pragma GCC unroll 8
      for (int64_t line = 0; line < kStepLines; ++line)
        fetch_to_l2(fetch.next + line * fetch.stride);
      fetch.next += fetch.step;
      Bytes weights[kVectors];
      load_codes<Format>(data, first, weights);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        int32_t quad = 0;
        std::memcpy(&quad, in[row].codes + group * kGroup + column, sizeof quad);
#pragma GCC unroll 8
        for (int i = 0; i < kVectors; ++i) {
          sums[row][i] = pinned(Sum::add(sums[row][i], weights[i], hn::Set(kInts, quad)));
        }
      }
    }

#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      const Floats scale = load_scales<Format>(scales, row_of_vector(first, i));
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Floats sum = hn::ConvertTo(kFloats, Sum::finish(sums[row][i]));
        totals[row][i] =
            hn::MulAdd(sum, scale * hn::Set(kFloats, in[row].scales[group]), totals[row][i]);
      }
    }
    group = (group + 1) % kGroups;
    if (group == 0) in += in_stride;
  }

  const Floats factor = hn::Set(kFloats, last_factor<Format>(panel));
#pragma GCC unroll 32
  for (int i = 0; i < Rows * kVectors; ++i) {
    hn::StoreU(totals[i / kVectors][i % kVectors] * factor, kFloats,
               out + i / kVectors * out_stride + row_of_vector(first, i % kVectors));
  }
}

// The panel stays in L2. Its passes share the fetching of the next one, which the same thread is
// likely to take, in several streams. A lone pass fetches just ahead of itself.
template <WeightFormat Format>
void multiply_codes(Operands in, const Panel& panel, float* out, int64_t out_stride) {
  constexpr int64_t kStepBytes = whole_step_bytes(Format);
  const Tiles<kCodedTileRows> tiles(in.rows);
  const int64_t passes = tiles.count * kPanelRows / (coded_vectors(tiles.low) * kLanes);
  const int64_t bytes = panel_bytes(panel.columns, Format);
  const int64_t lines = step_lines(Format, tiles.low);
  const auto* data = static_cast<const uint8_t*>(panel.data);
  Fetch fetch{data + bytes, bytes / (passes * lines), ceil_div(kStepBytes, passes * lines)};
  if (passes == 1) fetch = {data + kLoneStreamAheadBytes, kLineBytes, kStepBytes};
  tiles.for_each([&](auto height, int64_t row) HWY_ATTR {
    for (int64_t first = 0; first < kPanelRows / 2; first += coded_vectors(height) / 2 * kLanes) {
      multiply_coded_tile<Format, height>(static_cast<const CodedRow<Format>*>(in.data) + row,
                                          in.rows, panel, first, fetch, out + row * out_stride,
                                          out_stride);
      fetch.next += bytes / passes;
    }
  });
}

}  // namespace shoal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
