// wgmma and mma. An instruction's products are summed in FP32 in rising order, and then added to
// the sum. The hardware's own order and truncation are not published.

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "compute/cuda/emulator/simt.h"

namespace shoal::cuda {
namespace {

using Lanes = ThreadBlock::LaneArguments;

constexpr int kWarpRows = 16;
constexpr int kMostColumns = 128;

float widen(BF16 value) { return to_float(value); }

float widen(Fp8 value) {
  static constexpr auto kTable = [] {
    std::array<float, 256> table{};
    for (int bits = 0; bits < 256; ++bits) table[bits] = to_float(static_cast<Fp8>(bits));
    return table;
  }();
  return kTable[static_cast<int>(value)];
}

using Column = std::array<float, kWarpRows>;

// Column n of the product is a[inner] times b[n, inner]. Products of operands are exact, so fusing
// them with the additions changes no bit.
[[gnu::target_clones("avx512f", "avx2", "default")]] void multiply_columns(
    const Column* a, const float* b, int64_t inner, std::span<Column> product) {
  constexpr int kAtOnce = 4;
  using Lanes16 = float __attribute__((vector_size(sizeof(Column))));
  for (int64_t first = 0; first < std::ssize(product); first += kAtOnce) {
    Lanes16 sums[kAtOnce] = {};
    for (int64_t k = 0; k < inner; ++k) {
      Lanes16 column;
      std::memcpy(&column, &a[k], sizeof(column));
#pragma GCC unroll 4
      for (int n = 0; n < kAtOnce; ++n) sums[n] += column * b[(first + n) * inner + k];
    }
    std::memcpy(&product[first], sums, sizeof(sums));
  }
}

// Each four of a lane's sums lie as the first four, eight columns on.
void add_own_part(std::span<float> sums, int lane, const Column* product, bool keeps) {
  const Place first = place_in_sum(lane, 0);
  for (size_t i = 0; i < sums.size(); i += 4, product += 8) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) {
      const Place further = place_in_sum(0, j);
      sums[i + j] = (keeps ? sums[i + j] : 0) +
                    product[first.column + further.column][first.row + further.row];
    }
  }
}

// A warp's share of one instruction.
template <class Element>
struct WarpGemm {
  static constexpr int kInner = kStepBytes / sizeof(Element);
  static constexpr int kPerWord = 4 / sizeof(Element);

  Column a[kInner];

  static void unpack(uint32_t word, Place place, const auto& set) {
    const auto elements = std::bit_cast<std::array<Element, kPerWord>>(word);
    for (int i = 0; i < kPerWord; ++i)
      set(place.row, place.column * kPerWord + i, widen(elements[i]));
  }

  void take_a(int lane, const uint32_t* words) {
    for (int i = 0; i < 4; ++i) {
      unpack(words[i], place_in_a(lane, i),
             [&](int row, int k, float value) { a[k][row] = value; });
    }
  }
};

// Reads one row of an operand, a chunk at a time unless it is transposed.
template <class Element, int Inner>
void read_row(Descriptor operand, bool transposed, int row, float (&out)[Inner]) {
  ThreadBlock& block = ThreadBlock::current();
  const std::span<std::byte> shared = block.shared();
  Element values[Inner];
  const auto read = [&](int index, uint32_t address, size_t bytes) {
    if (address + bytes > shared.size()) block.fault("a wgmma reads outside shared memory");
    std::memcpy(&values[index], &shared[address], bytes);
  };
  if (transposed) {
    for (int k = 0; k < Inner; ++k) read(k, operand.transposed_address_of(row, k), sizeof(Element));
  } else {
    read(0, operand.address_of(row, 0), kChunkBytes);
    read(Inner / 2, operand.address_of(row, kChunkBytes), kChunkBytes);
  }
  for (int k = 0; k < Inner; ++k) out[k] = widen(values[k]);
}

struct WaitForWgmmas {
  ThreadBlock::Thread* thread;
  int warp;  // In its warpgroup.
  int pending_groups;

  static bool run(const Lanes& lanes) {
    const auto& first = of_lane<WaitForWgmmas>(lanes, 0);
    const std::vector<PendingWgmma>& all = first.thread->wgmmas;
    const int64_t due = std::ranges::count_if(all, [&](const PendingWgmma& wgmma) {
      return wgmma.group < first.thread->open_wgmma_group - first.pending_groups;
    });
    for (int64_t index = 0; index < due; ++index) {
      (all[index].is_fp8 ? multiply<Fp8> : multiply<BF16>)(lanes, index);
    }
    for (int lane = 0; lane < kWarpSize; ++lane) {
      auto& mine = of_lane<WaitForWgmmas>(lanes, lane).thread->wgmmas;
      mine.erase(mine.begin(), mine.begin() + due);
    }
    return true;
  }

  template <class Element>
  static void multiply(const Lanes& lanes, int64_t index) {
    using Gemm = WarpGemm<Element>;
    const auto of = [&](int lane) -> const PendingWgmma& {
      const auto& mine = of_lane<WaitForWgmmas>(lanes, lane).thread->wgmmas;
      if (index >= std::ssize(mine)) ThreadBlock::current().fault("a lane skips a wgmma");
      return mine[index];
    };
    const PendingWgmma& wgmma = of(0);
    Gemm product;
    float row[Gemm::kInner];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      if (of(lane).a.bits != wgmma.a.bits || of(lane).b.bits != wgmma.b.bits) {
        ThreadBlock::current().fault("lanes give a wgmma different descriptors");
      }
      if (wgmma.held_a != nullptr) product.take_a(lane, of(lane).held_a);
    }
    for (int i = 0; i < kWarpRows && wgmma.held_a == nullptr; ++i) {
      read_row<Element>(wgmma.a, false, of_lane<WaitForWgmmas>(lanes, 0).warp * kWarpRows + i, row);
      for (int k = 0; k < Gemm::kInner; ++k) product.a[k][i] = row[k];
    }
    float b[kMostColumns][Gemm::kInner];
    for (int column = 0; column < wgmma.columns; ++column) {
      read_row<Element>(wgmma.b, wgmma.transposed_b, column, b[column]);
    }
    Column columns[kMostColumns];
    multiply_columns(product.a, b[0], Gemm::kInner, std::span(columns).first(wgmma.columns));
    for (int lane = 0; lane < kWarpSize; ++lane) {
      add_own_part(std::span(of(lane).sum, wgmma.columns / 2), lane, columns, wgmma.add);
    }
  }
};

struct Tf32Product {
  float* sum;
  const float* a;
  const float* b;

  static bool run(const Lanes& lanes) {
    constexpr int kInner = kStepBytes / sizeof(float);
    const auto cut = [](float value) { return float_of(bits_of(value) >> 13 << 13); };
    WarpGemm<float> product;
    float rows[8][kInner];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const auto& mine = of_lane<Tf32Product>(lanes, lane);
      for (int i = 0; i < 4; ++i) {
        product.a[place_in_a(lane, i).column][place_in_a(lane, i).row] = cut(mine.a[i]);
      }
      for (int i = 0; i < 2; ++i) {
        rows[place_in_b(lane, i).row][place_in_b(lane, i).column] = cut(mine.b[i]);
      }
    }
    Column columns[8];
    multiply_columns(product.a, rows[0], kInner, columns);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      add_own_part(std::span(of_lane<Tf32Product>(lanes, lane).sum, 4), lane, columns, true);
    }
    return true;
  }
};

}  // namespace

void mma_tf32(float (&sum)[4], const float (&a)[4], const float (&b)[2]) {
  with_warp(Tf32Product{sum, a, b});
}

void start_wgmma(PendingWgmma wgmma) {
  ThreadBlock& block = ThreadBlock::current();
  ThreadBlock::Thread& thread = block.thread();
  if (!thread.began_wgmmas) block.fault("a wgmma lacks its fence");
  if (!wgmma.add) std::fill_n(wgmma.sum, wgmma.columns / 2, std::nanf(""));
  wgmma.group = thread.open_wgmma_group;
  thread.wgmmas.push_back(wgmma);
}

void finish_wgmmas(int pending_groups) {
  ThreadBlock& block = ThreadBlock::current();
  block.thread().began_wgmmas = false;
  with_warp(WaitForWgmmas{&block.thread(), block.thread_index() % kWarpgroupSize / kWarpSize,
                          pending_groups});
}

}  // namespace shoal::cuda
