#pragma once

// Runs the threads of a block, or of a cluster of two, as fibers on one host thread.
//
// A warp runs alone until it has to wait, and successive blocks take their threads in opposite
// orders. So code that lacks a barrier reads stale data here every time, not rarely. Shared memory
// starts as NaN.

#include <array>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "compute/cuda/emulator/in_flight.h"
#include "compute/cuda/runtime.h"

namespace shoal::cuda {

class ThreadBlock {
 public:
  struct Thread {
    void* stack_pointer = nullptr;
    std::vector<PendingCopy> copies;
    int open_group = 0;
    std::vector<PendingWgmma> wgmmas;
    int open_wgmma_group = 0;
    bool began_wgmmas = false;
  };
  using LaneArguments = std::array<void*, kWarpSize>;
  // It may say that the warp must wait, and is then asked again after other warps have run.
  using Collective = bool (*)(const LaneArguments& lanes);

  ThreadBlock();

  // Runs `body` on every thread of the cluster that starts at `index`.
  // Throws an Error if one of them calls fault().
  void run(const Grid& index, int block_threads, int shared_bytes,
           const std::function<void(void*)>& body);

  // The rest is for the running threads.
  static ThreadBlock& current() { return *running; }
  int member() const { return member_; }  // Of the cluster.
  Grid index() const { return {index_.x + member_, index_.y, index_.z}; }
  int thread_index() const { return thread_ - member_ * block_threads_; }
  Thread& thread() { return threads_[thread_]; }
  std::span<std::byte> shared() const {
    return {shared_ + member_ * kSharedStride, static_cast<size_t>(shared_bytes_)};
  }
  // The same place in a block of the cluster, which must still be running.
  void* in_block(void* shared_address, int member);
  std::map<const void*, BarrierState>& barriers() { return barriers_; }

  // Waits until all 32 lanes have named the same `collective`, and runs it once.
  void meet_warp(Collective collective, void* argument);
  void meet_block();
  void meet_cluster();
  void require_shared(const void* address, int bytes);
  [[noreturn]] void fault(const char* problem);

 private:
  static constexpr int64_t kSharedStride = 256 << 10;

  enum class Stop { kNone, kCollective, kBarrier, kExit };

  struct Warp {
    Stop stop = Stop::kNone;
    Collective collective = nullptr;
    LaneArguments lanes{};
  };

  [[noreturn]] static void start_thread();
  void arrive(Stop stop, Collective collective);
  void resume_a_warp();
  void take_turn(int turn);
  void resume(int turn);

  // Kernels name their thread through functions that take no argument.
  static inline thread_local ThreadBlock* running = nullptr;

  std::unique_ptr<std::byte[]> stacks_;  // Little of each is ever touched.
  std::vector<std::byte> shared_memory_;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;  // In their order of turns.
  std::map<const void*, BarrierState> barriers_;
  void* host_stack_pointer_ = nullptr;

  const std::function<void(void*)>* body_ = nullptr;
  Grid index_;
  int block_threads_ = 0;
  int count_ = 0;
  int ended_threads_[2] = {};
  std::byte* shared_ = nullptr;
  int shared_bytes_ = 0;
  bool reversed_ = false;
  int turn_ = 0;  // The running thread's place in the order.
  int thread_ = 0;
  int member_ = 0;
  const char* problem_ = nullptr;
};

// Runs `Instruction::run` on the whole warp's instructions, and returns this lane's.
template <class Instruction>
Instruction with_warp(Instruction mine) {
  ThreadBlock::current().meet_warp(Instruction::run, &mine);
  return mine;
}

template <class Instruction>
Instruction& of_lane(const ThreadBlock::LaneArguments& lanes, int lane) {
  return *static_cast<Instruction*>(lanes[lane]);
}

}  // namespace shoal::cuda
