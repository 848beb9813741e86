#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "compute/ops/device.h"
#include "compute/ops/expert_split.h"
#include "compute/ops/offload_ops.h"

namespace shoal {

// A CPU device, and the cores that it keeps to.
struct HostPool {
  std::function<std::unique_ptr<Device>()> open;
  std::function<void()> pin = [] {};  // The calling thread.
};

namespace offload {

// One layer's offloaded experts.
struct HostExperts {
  int64_t number = 0;                        // Among the layers that have any, from 1.
  std::vector<std::unique_ptr<Ffns>> pools;  // Each one's share.
};

// The CPU devices of one rank. Each has a thread that answers the mailbox and never calls the GPU,
// so nothing that holds up the GPU's driver can hold it up.
class HostPools {
 public:
  HostPools(std::vector<HostPool> pools, const ExpertSplit& split);
  HostPools(const HostPools&) = delete;
  HostPools& operator=(const HostPools&) = delete;
  ~HostPools();

  const Device& device(int64_t pool) const { return *devices_[pool]; }
  int64_t allocated_bytes() const;

  // `read` is asked for the offloaded slots, in order. The result lasts as long as the pools.
  const HostExperts& pack(const FfnShape& shape, const FfnReader& read);
  void repack(const HostExperts& layer, const FfnReader& read);  // While no round is queued.
  // The mailbox's memory must outlast the pools.
  void start(const SplitSizing& sizing, const Workload& workload, const Mailbox& mailbox);
  // Threads sleep unless they know of a round that is queued, since the GPU cannot wake them.
  void expect(int64_t rounds);
  // Throws an Error if a pool has failed, or the GPU has given up on one. Safe on any thread.
  void check() const;

 private:
  // Threads that `work` starts, and pages that it first touches, keep to the pool's cores too.
  void on_cores_of(int64_t pool, const std::function<void()>& work) const;
  FfnReader reader_of(int64_t pool, const FfnReader& read) const;
  void serve(int64_t pool);
  bool await(int64_t round) const;
  void answer(int64_t pool) const;

  std::vector<HostPool> pools_;
  ExpertSplit split_;
  std::vector<std::unique_ptr<Device>> devices_;
  std::vector<std::unique_ptr<HostExperts>> layers_;
  Mailbox mailbox_;
  std::atomic<int64_t> expected_ = 0;
  mutable std::mutex failure_mutex_;
  std::string failure_;
  std::vector<std::jthread> threads_;
};

}  // namespace offload
}  // namespace shoal
