#pragma once

// The part of simt.h for mbarriers and the TMA.

#include "compute/cuda/tensor_map.h"

namespace shoal::cuda {

// In shared memory. A phase ends when all arrivals, and all bytes that they announced, have come.
struct Barrier {
  uint64_t state;
};

SHOAL_DEVICE void init_barrier(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(arrivals)
               : "memory");
}

SHOAL_DEVICE void arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

// At the barrier that lies in the same place in this block of the cluster.
SHOAL_DEVICE void arrive_in_block(Barrier& barrier, int block) {
  asm volatile(
      "{\n.reg .b32 theirs;\nmapa.shared::cluster.u32 theirs, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [theirs];\n}" ::"r"(shared_address(&barrier)),
      "r"(block)
      : "memory");
}

SHOAL_DEVICE void arrive_expecting(Barrier& barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
      "r"(bytes)
      : "memory");
}

// Arrives once this thread's copy_async() calls so far have landed, and does not wait for that.
SHOAL_DEVICE void arrive_after_copies(Barrier& barrier) {
  asm volatile(
      "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
      : "memory");
}

// Collective: waits while the current phase has this parity. The first has parity 0.
SHOAL_DEVICE void wait_for_phase(Barrier& barrier, int parity) {
  asm volatile(
      "{\n.reg .pred ended;\nretry:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra retry;\n}" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
}

// Lets later wgmma and TMA instructions see ordinary writes to shared memory, copy_async()'s too.
SHOAL_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Starts to copy bytes that count at `barrier`. Their number and both addresses are multiples
// of 16.
SHOAL_DEVICE void load_bytes(void* shared, const void* global, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(__cvta_generic_to_global(global)), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// Starts to copy the box whose corner is given. All its bytes count at `barrier`, zeros too.
SHOAL_DEVICE void load_box(void* panel, const TensorMap& map, Barrier& barrier, int32_t byte,
                           int32_t first, int32_t second, int32_t third) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(panel)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(byte), "r"(first), "r"(second), "r"(third)
      : "memory");
}

// The same for both blocks of a cluster of two, with one read of L2.
SHOAL_DEVICE void multicast_box(void* panel, const TensorMap& map, Barrier& barrier, int32_t byte,
                                int32_t first, int32_t second, int32_t third) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(shared_address(panel)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(byte), "r"(first), "r"(second), "r"(third),
      "h"(uint16_t{3})
      : "memory");
}

// Fetches a map ahead of its first box.
SHOAL_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Asks L2 for such a box. It changes no result.
SHOAL_DEVICE void prefetch_box(const TensorMap& map, int32_t byte, int32_t first, int32_t second,
                               int32_t third) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(byte), "r"(first), "r"(second), "r"(third));
}

}  // namespace shoal::cuda
