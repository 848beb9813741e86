#include "compute/cuda/emulator/simt.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>

#include "compute/cuda/kernel/fragments.h"

namespace shoal::cuda {
namespace {

using Lanes = ThreadBlock::LaneArguments;

struct Shuffle {
  uint32_t value;
  int source;
  uint32_t result;

  static bool run(const Lanes& lanes) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      auto& mine = of_lane<Shuffle>(lanes, lane);
      mine.result = of_lane<Shuffle>(lanes, mine.source & (kWarpSize - 1)).value;
    }
    return true;
  }
};

struct WarpMax {
  uint32_t value;

  static bool run(const Lanes& lanes) {
    uint32_t most = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      most = std::max(most, of_lane<WarpMax>(lanes, lane).value);
    }
    for (int lane = 0; lane < kWarpSize; ++lane) of_lane<WarpMax>(lanes, lane).value = most;
    return true;
  }
};

struct Transpose {
  uint32_t pair;
  uint32_t result;

  static bool run(const Lanes& lanes) {
    const auto value = [&](int row, int column) {
      return of_lane<Transpose>(lanes, 4 * row + column / 2).pair >> 16 * (column % 2) & 0xFFFF;
    };
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const Place place = place_in_sum(lane, 0);
      of_lane<Transpose>(lanes, lane).result =
          value(place.column, place.row) | value(place.column + 1, place.row) << 16;
    }
    return true;
  }
};

struct SyncWarp {
  static bool run(const Lanes& /*lanes*/) { return true; }
};

template <bool Stores>
struct MoveMatrices {
  uint32_t words[4];
  void* row;

  static bool run(const Lanes& lanes) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      for (int lane = 0; lane < kWarpSize; ++lane) {
        const Place place = place_in_sum(lane, 0);
        void* row = of_lane<MoveMatrices>(lanes, 8 * matrix + place.row).row;
        ThreadBlock::current().require_shared(row, kChunkBytes);
        uint32_t& in_memory = static_cast<uint32_t*>(row)[place.column / 2];
        uint32_t& held = of_lane<MoveMatrices>(lanes, lane).words[matrix];
        (Stores ? in_memory : held) = Stores ? held : in_memory;
      }
    }
    return true;
  }
};

}  // namespace

void sync_warp() { with_warp(SyncWarp{}); }

uint32_t shuffle_word(uint32_t value, int source) {
  return with_warp(Shuffle{value, source, 0}).result;
}

uint32_t warp_max(uint32_t value) { return with_warp(WarpMax{value}).value; }

// Ranks are processes, which do run at the same time.
void raise_signal(uint64_t* counter) { ++std::atomic_ref(*counter); }

bool signal_has_reached(uint64_t* counter, uint64_t count) {
  if (std::atomic_ref(*counter) >= count) return true;
  std::this_thread::sleep_for(std::chrono::microseconds(200));
  return false;
}

uint32_t transpose_matrix(uint32_t pair) { return with_warp(Transpose{pair, 0}).result; }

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
    copy->land();
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

void load_matrices(uint32_t (&out)[4], const void* row) {
  std::ranges::copy(with_warp(MoveMatrices<false>{{}, const_cast<void*>(row)}).words, out);
}

void store_matrices(void* row, const uint32_t (&in)[4]) {
  with_warp(MoveMatrices<true>{{in[0], in[1], in[2], in[3]}, row});
}

uint64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace shoal::cuda
