#include "compute/cuda/emulator/thread_block.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "base/arithmetic.h"
#include "base/error.h"

// Saves the x86-64 callee-saved registers on this stack and takes them from another. A tensor-core
// instruction costs 32 switches, and swapcontext makes a system call for each.
extern "C" void shoal_switch_stack(void** save, void* load);
asm(R"(
  .pushsection .text
  .type shoal_switch_stack, @function
shoal_switch_stack:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
  .popsection
)");

namespace shoal::cuda {
namespace {

constexpr int kMaxThreads = 1024;
#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kStackBytes = 128 * kKiB + 320;  // Every variable has guards.
#else
constexpr int64_t kStackBytes = 32 * kKiB + 320;  // Uneven, to spread the stacks over cache sets.
#endif
constexpr int kSavedRegisters = 6;
constexpr int64_t kSharedAlignment = kSwizzleBytes;

}  // namespace

ThreadBlock::ThreadBlock()
    : stacks_(std::make_unique_for_overwrite<std::byte[]>(kMaxThreads * kStackBytes)),
      shared_memory_(2 * kSharedStride),
      threads_(kMaxThreads) {
  const auto address = reinterpret_cast<intptr_t>(shared_memory_.data());
  shared_ = shared_memory_.data() + (round_up(address, kSharedAlignment) - address);
}

void ThreadBlock::run(const Grid& index, int block_threads, int shared_bytes,
                      const std::function<void(void*)>& body) {
  const int threads = index.cluster * block_threads;
  if (index.cluster > 2 || threads > kMaxThreads || shared_bytes > kMaxSharedBytes)
    throw failure("a block is too large");
  index_ = index;
  block_threads_ = block_threads;
  count_ = threads;
  shared_bytes_ = shared_bytes;
  body_ = &body;
  reversed_ = !reversed_;
  problem_ = nullptr;
  for (int member = 0; member < index.cluster; ++member) {
    std::fill_n(shared_ + member * kSharedStride, shared_bytes, std::byte{0xFF});
    ended_threads_[member] = 0;
  }
  for (int i = 0; i < threads; ++i) {
    void** top = reinterpret_cast<void**>(stacks_.get() + (i + 1) * kStackBytes);
    // Its last thread ended inside some frames, whose guards would still stand.
    if (void* left = threads_[i].stack_pointer; left != nullptr) {
      ASAN_UNPOISON_MEMORY_REGION(left, (top - static_cast<void**>(left)) * sizeof(void*));
    }
    // The first switch pops the registers and returns into start_thread, aligned as after a call.
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(&start_thread);
    threads_[i].stack_pointer = static_cast<void*>(top - 2 - kSavedRegisters);
    threads_[i].copies.clear();
    threads_[i].wgmmas.clear();
    threads_[i].began_wgmmas = false;
  }
  warps_.assign(threads / kWarpSize, {});
  barriers_.clear();

  running = this;
  take_turn(0);
  shoal_switch_stack(&host_stack_pointer_, thread().stack_pointer);
  if (problem_ != nullptr) {
    throw failure(fmt::format("{} in thread {} of block ({}, {}, {})", problem_, thread_index(),
                              index.x + member_, index.y, index.z));
  }
}

void ThreadBlock::start_thread() {
  ThreadBlock& block = current();
  (*block.body_)(block.shared().data());
  if (!block.thread().copies.empty()) block.fault("a copy is still in flight at exit");
  if (!block.thread().wgmmas.empty()) block.fault("a wgmma is still in flight at exit");
  ++block.ended_threads_[block.member_];
  block.arrive(Stop::kExit, nullptr);
  std::abort();  // Nothing resumes a thread that has ended.
}

void ThreadBlock::meet_warp(Collective collective, void* argument) {
  warps_[turn_ / kWarpSize].lanes[thread_ % kWarpSize] = argument;
  arrive(Stop::kCollective, collective);
}

void ThreadBlock::meet_block() {
  if (index_.cluster > 1) fault("one block's barrier in a cluster is not emulated");
  meet_cluster();
}

void ThreadBlock::meet_cluster() { arrive(Stop::kBarrier, nullptr); }

void* ThreadBlock::in_block(void* shared_address, int member) {
  if (member >= index_.cluster || ended_threads_[member] == block_threads_) {
    fault("shared memory is used of a block that is not running");
  }
  return static_cast<std::byte*>(shared_address) + (member - member_) * kSharedStride;
}

void ThreadBlock::arrive(Stop stop, Collective collective) {
  Warp& warp = warps_[turn_ / kWarpSize];
  const int lanes_before = turn_ % kWarpSize;
  if (lanes_before == 0) {
    warp.stop = stop;
    warp.collective = collective;
  } else if (stop != warp.stop || collective != warp.collective) {
    fault("lanes of one warp wait at different instructions");
  }
  if (lanes_before < kWarpSize - 1) return resume(turn_ + 1);
  resume_a_warp();
}

// The same one if it can go on, and else the next that can.
void ThreadBlock::resume_a_warp() {
  const int count = count_ / kWarpSize;
  for (int i = 0; i < count; ++i) {
    const int next = (turn_ / kWarpSize + i) % count;
    Warp& warp = warps_[next];
    member_ = (reversed_ ? count - 1 - next : next) * kWarpSize / block_threads_;
    if (warp.stop == Stop::kNone ||
        (warp.stop == Stop::kCollective && warp.collective(warp.lanes))) {
      return resume(next * kWarpSize);
    }
  }
  const auto stopped_at = [&](Stop stop) { return std::ranges::count(warps_, stop, &Warp::stop); };
  if (stopped_at(Stop::kCollective) > 0) fault("a warp waits for a phase that cannot end");
  if (stopped_at(Stop::kBarrier) == count) {
    for (Warp& warp : warps_) warp.stop = Stop::kNone;
    return resume(0);
  }
  if (stopped_at(Stop::kExit) < count) fault("one warp ends while another waits at a barrier");
  for (const auto& [address, barrier] : barriers_) {
    if (!barrier.copies.empty()) fault("a copy is still in flight at exit");
  }
  shoal_switch_stack(&thread().stack_pointer, host_stack_pointer_);
}

void ThreadBlock::take_turn(int turn) {
  turn_ = turn;
  thread_ = reversed_ ? count_ - 1 - turn : turn;
  member_ = thread_ < block_threads_ ? 0 : 1;
}

void ThreadBlock::resume(int turn) {
  void** save = &thread().stack_pointer;
  take_turn(turn);
  shoal_switch_stack(save, thread().stack_pointer);
}

void ThreadBlock::require_shared(const void* address, int bytes) {
  const auto offset =
      reinterpret_cast<intptr_t>(address) - reinterpret_cast<intptr_t>(shared().data());
  if (offset < 0 || offset + bytes > shared_bytes_) fault("an address is outside shared memory");
  if ((offset & (bytes - 1)) != 0) fault("a shared address is misaligned");
}

void ThreadBlock::fault(const char* problem) {
  problem_ = problem;
  shoal_switch_stack(&thread().stack_pointer, host_stack_pointer_);
  std::abort();  // Nothing resumes a block that has faulted.
}

}  // namespace shoal::cuda
