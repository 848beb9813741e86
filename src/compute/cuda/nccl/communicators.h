#pragma once

// Owns what NCCL gives a rank, and gives it back without waiting for a peer.
//
// Ending it takes two steps. ncclCommRevoke stops NCCL's kernels and frees nothing. ncclCommAbort
// would at once unmap the windows that our own queued kernels still use, so it comes last. Revoking
// clears NCCL's abort flag when its kernels have ended, so the Queue lets none be launched after
// it.

#include <nccl.h>

#include <mutex>
#include <thread>
#include <vector>

#include "compute/cuda/nccl/nccl_fabric.h"

namespace shoal::cuda {

class Communicators {
 public:
  explicit Communicators(const NcclRank& rank) : rank_(rank) {}
  Communicators(const Communicators&) = delete;
  ~Communicators();

  void connect(Bootstrap& bootstrap);

  const NcclRank& rank() const { return rank_; }
  ncclComm_t replica() const { return replica_; }
  ncclComm_t group() const { return group_; }  // Null if it is one rank, or all.

  void abort();  // Safe on any thread, and does not block.
  // Makes `calls`, which free something, once the GPU has stopped using it. Errors are dropped.
  void release(const std::function<void()>& calls) noexcept;

 private:
  void check_network();

  NcclRank rank_;
  ncclComm_t replica_ = nullptr;
  ncclComm_t group_ = nullptr;
  std::optional<std::list<std::function<void()>>::iterator> network_check_;  // In the stream's.
  std::mutex mutex_;
  bool aborted_ = false;
  std::vector<std::jthread> revokers_;
};

// Zeroed memory that a window can be registered over. It must not outlive `owner`.
class WindowMemory {
 public:
  WindowMemory(Communicators& owner, int64_t bytes);
  WindowMemory(const WindowMemory&) = delete;
  ~WindowMemory();

  std::byte* data() const { return memory_.get(); }
  // Waits for every rank, so no peer writes to the memory before it is cleared.
  ncclWindow_t register_with(ncclComm_t communicator);

 private:
  Communicators& owner_;
  int64_t bytes_;
  Buffer memory_;
  ncclComm_t communicator_ = nullptr;
  ncclWindow_t window_ = nullptr;
};

}  // namespace shoal::cuda
