// Holds kernel/fragments.h, and so the tests' emulator, to CuTe's description of the same
// instructions. It checks at compile time and adds nothing to the module.

#include <cute/tensor.hpp>

#include "backend/cuda/kernel/fragments.h"

namespace shoal::cuda {
namespace {

// CuTe maps (lane, value) to an index into the operand, with rows varying fastest.
template <class Instruction, int PerWord>
constexpr bool mma_matches() {
  using Traits = cute::MMA_Traits<Instruction>;
  const auto index = [](Place word, int value, int rows) {
    return word.row + (word.column * PerWord + value % PerWord) * rows;
  };
  bool same = true;
  for (int lane = 0; lane < 32; ++lane) {
    for (int v = 0; v < 4 * PerWord; ++v) {
      same &= typename Traits::ALayout()(lane, v) == index(place_in_a(lane, v / PerWord), v, 16);
    }
    for (int v = 0; v < 2 * PerWord; ++v) {
      same &= typename Traits::BLayout()(lane, v) == index(place_in_b(lane, v / PerWord), v, 8);
    }
    for (int v = 0; v < 4; ++v) {
      const Place place = place_in_sum(lane, v);
      same &= typename Traits::CLayout()(lane, v) == place.row + place.column * 16;
    }
  }
  return same;
}

// CuTe numbers the bits that are moved, on the side of the addresses and of the registers.
template <class Instruction>
constexpr bool load_matches(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  bool same = true;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const Place place = place_in_matrix(lane, value % 2, transposed);
      same &= typename Traits::DstLayout()(lane, value * 16) ==
              typename Traits::SrcLayout()(value / 2 * 8 + place.row, place.column * 16);
    }
  }
  return same;
}

static_assert(mma_matches<cute::SM80_16x8x16_F32BF16BF16F32_TN, 2>());
static_assert(mma_matches<cute::SM89_16x8x32_F32E4M3E4M3F32_TN, 4>());
static_assert(load_matches<cute::SM75_U32x4_LDSM_N>(false));
static_assert(load_matches<cute::SM75_U16x8_LDSM_T>(true));

}  // namespace
}  // namespace shoal::cuda
