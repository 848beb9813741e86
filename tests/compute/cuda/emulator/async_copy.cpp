// mbarriers and the TMA.

#include <algorithm>

#include "compute/cuda/emulator/simt.h"

namespace shoal::cuda {
namespace {

BarrierState& state_of(const Barrier& barrier) {
  ThreadBlock& block = ThreadBlock::current();
  const auto found = block.barriers().find(&barrier);
  if (found == block.barriers().end()) block.fault("an mbarrier is not initialised");
  return found->second;
}

// A phase ends, and its copies land, only when a thread could tell.
void settle(BarrierState& state) {
  if (state.missing_arrivals > 0 || state.missing_bytes != 0) return;
  for (const PendingCopy& copy : state.copies) copy.land();
  state.copies.clear();
  state.missing_arrivals = state.arrivals;
  state.parity ^= 1;
}

BarrierState& count_arrival(const Barrier& barrier) {
  BarrierState& state = state_of(barrier);
  settle(state);
  if (--state.missing_arrivals < 0)
    ThreadBlock::current().fault("an mbarrier has too many arrivals");
  return state;
}

struct WaitForPhase {
  BarrierState* state;
  int parity;

  static bool run(const ThreadBlock::LaneArguments& lanes) {
    const auto& wait = of_lane<WaitForPhase>(lanes, 0);
    if (wait.state->parity == wait.parity) settle(*wait.state);
    return wait.state->parity != wait.parity;
  }
};

// `target` is a block of the cluster.
void start_box(int target, void* panel, const TensorMap& map, Barrier& barrier, int32_t byte,
               int32_t first, int32_t second, int32_t third) {
  ThreadBlock& block = ThreadBlock::current();
  BoxedArray array;
  std::memcpy(static_cast<void*>(&array), map.opaque, sizeof(array));
  const auto& [inner, middle, outer] = array.outer;
  const uint32_t start = shared_address(panel);
  if (array.data == nullptr) block.fault("a tensor map is empty");
  if (start % kSwizzleBytes != 0 || byte % kChunkBytes != 0) block.fault("a box is misaligned");

  BarrierState& state = state_of(*static_cast<Barrier*>(block.in_block(&barrier, target)));
  auto* shared = static_cast<std::byte*>(block.in_block(block.shared().data(), target));
  const int rows = inner.box * middle.box * outer.box;
  state.missing_bytes -= rows * kPanelBytes;
  for (int row = 0; row < rows; ++row) {
    const int64_t i = first + row % inner.box;
    const int64_t j = second + row / inner.box % middle.box;
    const int64_t k = third + row / inner.box / middle.box;
    const bool inside =
        std::min({i, j, k}) >= 0 && i < inner.size && j < middle.size && k < outer.size;
    const int64_t offset =
        i * inner.stride_bytes + j * middle.stride_bytes + k * outer.stride_bytes;
    for (int column = 0; column < kPanelBytes; column += kChunkBytes) {
      const uint32_t address = swizzled(start + row * kPanelBytes + column);
      block.require_shared(block.shared().data() + address, kChunkBytes);
      std::byte* to = shared + address;
      std::memset(to, 0xFF, kChunkBytes);
      const bool reads = inside && byte + column < array.row_bytes;
      state.copies.push_back(
          {to, reads ? array.data + offset + byte + column : nullptr, kChunkBytes});
    }
  }
}

}  // namespace

void init_barrier(Barrier& barrier, int arrivals) {
  ThreadBlock& block = ThreadBlock::current();
  block.require_shared(&barrier, sizeof(barrier));
  block.barriers()[&barrier] = {.arrivals = arrivals, .missing_arrivals = arrivals};
}

void arrive(Barrier& barrier) { count_arrival(barrier); }

void arrive_in_block(Barrier& barrier, int block) {
  count_arrival(*static_cast<Barrier*>(ThreadBlock::current().in_block(&barrier, block)));
}

void arrive_expecting(Barrier& barrier, int bytes) {
  count_arrival(barrier).missing_bytes += bytes;
}

void arrive_after_copies(Barrier& barrier) {
  std::vector<PendingCopy>& mine = ThreadBlock::current().thread().copies;
  std::ranges::copy(mine, std::back_inserter(count_arrival(barrier).copies));
  mine.clear();
}

void wait_for_phase(Barrier& barrier, int parity) {
  with_warp(WaitForPhase{&state_of(barrier), parity});
}

void load_bytes(void* shared, const void* global, int bytes, Barrier& barrier) {
  ThreadBlock& block = ThreadBlock::current();
  if ((reinterpret_cast<intptr_t>(global) | bytes) % kChunkBytes != 0) {
    block.fault("a bulk copy is misaligned");
  }
  block.require_shared(shared, kChunkBytes);
  block.require_shared(static_cast<std::byte*>(shared) + bytes - kChunkBytes, kChunkBytes);
  std::memset(shared, 0xFF, bytes);
  BarrierState& state = state_of(barrier);
  state.missing_bytes -= bytes;
  state.copies.push_back({shared, global, bytes});
}

void load_box(void* panel, const TensorMap& map, Barrier& barrier, int32_t byte, int32_t first,
              int32_t second, int32_t third) {
  start_box(ThreadBlock::current().member(), panel, map, barrier, byte, first, second, third);
}

void multicast_box(void* panel, const TensorMap& map, Barrier& barrier, int32_t byte, int32_t first,
                   int32_t second, int32_t third) {
  for (const int target : {0, 1})
    start_box(target, panel, map, barrier, byte, first, second, third);
}

}  // namespace shoal::cuda
