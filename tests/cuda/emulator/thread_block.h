#pragma once

// Runs a block's threads as fibers on one host thread.
//
// A warp runs alone from one barrier to the next, and successive blocks take their threads in
// opposite orders. So code that lacks a barrier reads stale data here every time, not rarely.
// Shared memory starts as NaN.

#include <array>
#include <cstddef>
#include <functional>
#include <vector>

#include "backend/cuda/runtime.h"

namespace shoal::cuda {

// One asynchronous copy that has not landed. With no source it writes zeros.
struct PendingCopy {
  void* to = nullptr;
  const void* from = nullptr;
  int bytes = 0;
  int group = 0;
};

class ThreadBlock {
 public:
  struct Thread {
    void* stack_pointer = nullptr;
    std::vector<PendingCopy> copies;
    int open_group = 0;
  };
  using LaneArguments = std::array<void*, kWarpSize>;
  using Collective = void (*)(const LaneArguments& lanes);

  ThreadBlock();

  // Runs `body` on every thread. Throws an Error if one of them calls fault().
  void run(const Grid& index, int threads, int shared_bytes,
           const std::function<void(void*)>& body);

  // The rest is for the running threads.
  static ThreadBlock& current() { return *running; }
  const Grid& index() const { return index_; }
  int thread_index() const { return thread_; }
  Thread& thread() { return threads_[thread_]; }

  // Waits until all 32 lanes have named the same `collective`, and runs it once.
  void meet_warp(Collective collective, void* argument);
  void meet_block();
  void require_shared(const void* address, int bytes);
  [[noreturn]] void fault(const char* problem);

 private:
  enum class Stop { kCollective, kBarrier, kExit };

  [[noreturn]] static void start_thread();
  void arrive(Stop stop, Collective collective);
  void resume(int turn);

  // Kernels name their thread through functions that take no argument.
  static inline thread_local ThreadBlock* running = nullptr;

  std::vector<std::byte> stacks_;
  std::vector<std::byte> shared_memory_;
  std::vector<Thread> threads_;
  void* host_stack_pointer_ = nullptr;

  const std::function<void(void*)>* body_ = nullptr;
  Grid index_;
  int count_ = 0;
  std::byte* shared_ = nullptr;
  int shared_bytes_ = 0;
  bool reversed_ = false;
  int turn_ = 0;  // The running thread's place in the order.
  int thread_ = 0;

  Stop warp_stop_{};
  Stop block_stop_{};
  Collective collective_ = nullptr;
  LaneArguments lanes_{};
  const char* problem_ = nullptr;
};

}  // namespace shoal::cuda
