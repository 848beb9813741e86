#pragma once

#include <map>

#include "compute/host/host_exchange_ops.h"
#include "compute/ops/device.h"

namespace shoal {

// What the back ends that compute on the host share: work is done when its call returns.
class HostDevice : public Device {
 public:
  bool is_host() const final { return true; }
  ExchangeOps& exchange_ops() final { return exchange_ops_; }
  Buffer allocate(int64_t bytes) final;
  Buffer allocate_staging(int64_t bytes) final;
  int64_t allocated_bytes() const final { return allocated_bytes_; }
  void allocate_in(Region region) final { region_ = region; }
  void release(Region region) final;
  void restore(Region /*region*/) final {}  // Its pages come back as they are touched.

  void upload(void* device, const void* host, int64_t bytes) final;
  void download(void* host, const void* device, int64_t bytes) final;
  std::unique_ptr<Fence> make_fence() final;
  std::function<void()> capture(std::function<void()> calls) override { return calls; }

 private:
  HostExchangeOps exchange_ops_;
  int64_t allocated_bytes_ = 0;
  Region region_ = Region::kLasting;
  std::map<Region, std::map<std::byte*, int64_t>> releasable_;  // The bytes at each start.
};

}  // namespace shoal
