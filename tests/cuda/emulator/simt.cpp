#include "cuda/emulator/simt.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "backend/cuda/kernel/fragments.h"

namespace shoal::cuda {
namespace {

using Lanes = ThreadBlock::LaneArguments;

template <class Argument>
Argument& of_lane(const Lanes& lanes, int lane) {
  return *static_cast<Argument*>(lanes[lane]);
}

struct Shuffle {
  uint32_t value;
  int source;
  uint32_t result;

  static void run(const Lanes& lanes) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      auto& mine = of_lane<Shuffle>(lanes, lane);
      mine.result = of_lane<Shuffle>(lanes, mine.source & (kWarpSize - 1)).value;
    }
  }
};

template <bool Transposed>
struct LoadMatrices {
  uint32_t* out;
  const void* row;

  static void run(const Lanes& lanes) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      uint16_t values[8][8];
      for (int row = 0; row < 8; ++row) {
        const void* source = of_lane<LoadMatrices>(lanes, 8 * matrix + row).row;
        ThreadBlock::current().require_shared(source, kChunkBytes);
        std::memcpy(values[row], source, kChunkBytes);
      }
      for (int lane = 0; lane < kWarpSize; ++lane) {
        const Place low = place_in_matrix(lane, 0, Transposed);
        const Place high = place_in_matrix(lane, 1, Transposed);
        of_lane<LoadMatrices>(lanes, lane).out[matrix] =
            uint32_t{values[high.row][high.column]} << 16 | values[low.row][low.column];
      }
    }
  }
};

float widen(BF16 value) { return to_float(value); }

float widen(Fp8 value) {
  static constexpr auto kTable = [] {
    std::array<float, 256> table{};
    for (int bits = 0; bits < 256; ++bits) table[bits] = to_float(static_cast<Fp8>(bits));
    return table;
  }();
  return kTable[static_cast<int>(value)];
}

// Sums in FP32 in rising order. The hardware's own order and truncation are not published.
template <class Element>
struct Mma {
  static constexpr int kPerWord = 4 / sizeof(Element);
  static constexpr int kInner = 8 * kPerWord;

  float* sum;
  const uint32_t* a;
  uint32_t b[2];

  template <int Rows>
  static void unpack(uint32_t word, Place place, float (&transposed)[kInner][Rows]) {
    const auto elements = std::bit_cast<std::array<Element, kPerWord>>(word);
    for (int i = 0; i < kPerWord; ++i) {
      transposed[place.column * kPerWord + i][place.row] = widen(elements[i]);
    }
  }

  static void run(const Lanes& lanes) {
    float a[kInner][16];
    float b[kInner][8];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const auto& mine = of_lane<Mma>(lanes, lane);
      for (int i = 0; i < 4; ++i) unpack(mine.a[i], place_in_a(lane, i), a);
      for (int i = 0; i < 2; ++i) unpack(mine.b[i], place_in_b(lane, i), b);
    }
    float product[8][16] = {};
    for (int column = 0; column < 8; ++column) {
      for (int k = 0; k < kInner; ++k) {
        for (int row = 0; row < 16; ++row) product[column][row] += a[k][row] * b[k][column];
      }
    }
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const Place place = place_in_sum(lane, i);
        of_lane<Mma>(lanes, lane).sum[i] += product[place.column][place.row];
      }
    }
  }
};

template <class Instruction>
Instruction with_warp(Instruction mine) {
  ThreadBlock::current().meet_warp(Instruction::run, &mine);
  return mine;
}

}  // namespace

uint32_t shuffle_word(uint32_t value, int source) {
  return with_warp(Shuffle{value, source, 0}).result;
}

void start_copy(void* shared, const void* global, int bytes, bool valid) {
  ThreadBlock& block = ThreadBlock::current();
  block.require_shared(shared, bytes);
  if ((reinterpret_cast<intptr_t>(global) & (bytes - 1)) != 0) {
    block.fault("a copy's source is misaligned");
  }
  std::memset(shared, 0xFF, bytes);
  block.thread().copies.push_back(
      {shared, valid ? global : nullptr, bytes, block.thread().open_group});
}

void land_copies(int pending_groups) {
  ThreadBlock::Thread& thread = ThreadBlock::current().thread();
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.open_group - pending_groups; ++copy) {
    if (copy->from != nullptr) {
      std::memcpy(copy->to, copy->from, copy->bytes);
    } else {
      std::memset(copy->to, 0, copy->bytes);
    }
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

void load_matrices(uint32_t (&out)[4], const void* row) {
  with_warp(LoadMatrices<false>{out, row});
}

void load_matrices_transposed(uint32_t (&out)[4], const void* row) {
  with_warp(LoadMatrices<true>{out, row});
}

void mma_bf16(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  with_warp(Mma<BF16>{sum, a, {b0, b1}});
}

void mma_fp8(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  with_warp(Mma<Fp8>{sum, a, {b0, b1}});
}

}  // namespace shoal::cuda
