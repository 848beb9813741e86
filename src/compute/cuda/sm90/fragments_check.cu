// Holds kernel/fragments.h and descriptors.h, and so the tests' emulator, to CuTe's description of
// the same instructions. It checks at compile time and adds nothing to the module.

#include <cute/tensor.hpp>

#include "compute/cuda/sm90/descriptors.h"

namespace shoal::cuda {
namespace {

// CuTe numbers the bits that are moved, on the side of the addresses and of the registers.
constexpr bool matrix_load_matches() {
  using Traits = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;
  bool same = true;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const Place place = place_in_sum(lane, value % 2);
      same &= Traits::DstLayout()(lane, value * 16) ==
              Traits::SrcLayout()(value / 2 * 8 + place.row, place.column * 16);
    }
  }
  return same;
}

static_assert(matrix_load_matches());

constexpr bool warp_product_matches() {
  using Traits = cute::MMA_Traits<cute::SM80_16x8x8_F32TF32TF32F32_TN>;
  const auto number = [](Place place, int rows) { return place.row + place.column * rows; };
  bool same = true;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      same &= Traits::ALayout()(lane, i) == number(place_in_a(lane, i), 16);
      same &= Traits::BLayout()(lane, i % 2) == number(place_in_b(lane, i % 2), 8);
      same &= Traits::CLayout()(lane, i) == number(place_in_sum(lane, i), 16);
    }
  }
  return same;
}

static_assert(warp_product_matches());

namespace gmma = cute::SM90::GMMA;
using Half = cute::bfloat16_t;

// Every seventh thread, which is every lane's place in a row, in every warp.
template <class Instruction, int Columns>
constexpr bool wide_sum_matches() {
  bool same = true;
  for (int thread = 0; thread < kWarpgroupSize; thread += 7) {
    for (int v = 0; v < Columns / 2; ++v) {
      const Place place = place_in_wide_sum(thread, v);
      same &= typename cute::MMA_Traits<Instruction>::CLayout()(thread, v) ==
              place.row + place.column * kWarpgroupRows;
    }
  }
  return same;
}

using ValuesGemm = gmma::MMA_64x128x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::MN>;

constexpr bool held_operand_matches() {
  bool same = true;
  for (int thread = 0; thread < kWarpgroupSize; ++thread) {
    for (int v = 0; v < 8; ++v) {
      const Place word = place_in_a(thread % 32, v / 2);
      same &= cute::MMA_Traits<ValuesGemm>::ALayout()(thread, v) ==
              thread / 32 * 16 + word.row + (word.column * 2 + v % 2) * kWarpgroupRows;
    }
  }
  return same;
}

static_assert(wide_sum_matches<gmma::MMA_64x16x32_F32E4M3E4M3_SS_TN<>, 16>());
static_assert(wide_sum_matches<gmma::MMA_64x64x32_F32E4M3E4M3_SS_TN<>, 64>());
static_assert(wide_sum_matches<ValuesGemm, 128>());
static_assert(held_operand_matches());

// A panel of 128 rows as [row, inner], and two panels of 64 keys as [value, key].
using Plain = decltype(cute::tile_to_shape(gmma::Layout_K_SW128_Atom<Half>(),
                                           cute::Shape<cute::_128, cute::_64>()));
using Transposed = decltype(cute::tile_to_shape(gmma::Layout_MN_SW128_Atom<Half>(),
                                                cute::Shape<cute::_128, cute::_64>(),
                                                cute::Step<cute::_2, cute::_1>()));
constexpr int kKeyPanelBytes = 64 * kPanelBytes;

// CuTe's swizzle acts on addresses in bytes.
template <class Layout>
constexpr int byte_in(int row, int inner) {
  return decltype(Layout().layout_a())()(
      2 * static_cast<int>(decltype(Layout().layout_b())()(row, inner)));
}

constexpr int byte_in_panel(int row, int value) {
  return chunk_index(row, value / 8) * kChunkBytes + value % 8 * 2;
}

// Kernels write, descriptors read and CuTe describes the same bytes.
template <int Step>
constexpr bool operands_match() {
  bool same = true;
  for (int row = 0; row < 128; row += 3) {
    for (int i = 0; i < 16; ++i) {
      const int inner = 16 * Step + i;
      const int plain = byte_in<Plain>(row, inner);
      same &= plain == byte_in_panel(row, inner);
      same &= plain == (Descriptor::at(0) + Step * kStepBytes).address_of(row, 2 * i);
      const int transposed = byte_in<Transposed>(row, inner);
      const Descriptor values = Descriptor::at(0, kKeyPanelBytes) + 16 * Step * kPanelBytes;
      same &= transposed == row / 64 * kKeyPanelBytes + byte_in_panel(inner, row % 64);
      same &= transposed == values.transposed_address_of(row, i);
    }
  }
  return same;
}

static_assert(operands_match<0>() && operands_match<1>() && operands_match<3>());

template <gmma::Major Major, class Layout>
__device__ __forceinline__ uint64_t cute_descriptor(Half* shared, uint32_t address) {
  const auto panel = cute::make_tensor(cute::make_smem_ptr(shared), Layout());
  cute::GmmaDescriptor descriptor = gmma::make_gmma_desc<Major>(
      cute::local_tile(panel, cute::Shape<cute::_128, cute::_16>(), cute::make_coord(0, 0)));
  descriptor.bitfield.start_address_ = address >> 4;
  return descriptor;
}

}  // namespace

// CuTe's descriptors are not constant expressions. So the optimiser must find them equal to ours,
// or it leaves in a line that the assembler rejects.
__global__ void descriptors_match() {
  extern __shared__ __align__(1024) Half shared[];
  constexpr uint32_t kAddress = 200 * kSwizzleBytes;
  if (cute_descriptor<gmma::Major::K, Plain>(shared, kAddress) != Descriptor::at(kAddress).bits ||
      cute_descriptor<gmma::Major::MN, Transposed>(shared, kAddress) !=
          Descriptor::at(kAddress, kKeyPanelBytes).bits) {
    asm volatile("descriptors_differ_from_cute;");
  }
}

}  // namespace shoal::cuda
