// wgmma. An instruction's products are summed in FP32 in rising order, and then added to
// the sum. The hardware's own order and truncation are not published.

#include <algorithm>
#include <array>
#include <cstring>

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

// A warp's share of one instruction.
template <class Element>
struct WarpGemm {
  static constexpr int kInner = kStepBytes / sizeof(Element);
  static constexpr int kPerWord = 4 / sizeof(Element);
  using Column = std::array<float, kWarpRows>;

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

  Column times(const float (&b)[kInner]) const {
    Column product{};
    for (int k = 0; k < kInner; ++k) {
      for (int row = 0; row < kWarpRows; ++row) product[row] += a[k][row] * b[k];
    }
    return product;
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
    typename Gemm::Column columns[kMostColumns];
    for (int column = 0; column < wgmma.columns; ++column) {
      read_row<Element>(wgmma.b, wgmma.transposed_b, column, row);
      columns[column] = product.times(row);
    }
    for (int lane = 0; lane < kWarpSize; ++lane) {
      float* sum = of(lane).sum;
      for (int i = 0; i < wgmma.columns / 2; ++i) {
        const Place place = place_in_wide_sum(lane, i);
        sum[i] = (wgmma.add ? sum[i] : 0) + columns[place.column][place.row];
      }
    }
  }
};

}  // namespace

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
