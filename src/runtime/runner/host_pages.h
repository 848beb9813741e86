#pragma once

#include "compute/ops/device.h"
#include "model/layers/cache.h"
#include "model/plan/plan.h"
#include "runtime/disk/disk_tier.h"

namespace shoal {

// One rank's memory for the host tier, and the disk tier behind it. A page lies in one piece, with
// all of its layers.
class HostPages {
 public:
  // `device` and the pools must outlive it.
  HostPages(const MemoryPlan& plan, Device& device, const KvPools& kv);

  // See disk::CacheShape for `identity`.
  void open_disk(const MemoryPlan& plan, const KvPools& kv, disk::PageFiles files,
                 std::string identity);
  void queue(TierOrders orders);
  // Safe on a second thread. With `waits`, it waits a few milliseconds for there to be one.
  std::vector<DiskReport> take_disk_reports(bool waits);

 private:
  // One layer's array on the device.
  struct Array {
    std::byte* first = nullptr;
    int64_t page_bytes = 0;
  };

  struct Kind {
    disk::HostPool host;
    std::vector<Array> arrays;
    int64_t device_pages = 0;
    Buffer memory;
  };

  Kind make_kind(const MemoryPlan& plan, const KvPools& kv, PageKind kind, int64_t pages) const;
  void copy(const Kind& kind, const std::vector<PageCopy>& copies, bool loads);

  Device& device_;
  Kind full_;
  Kind window_;
  Kind checkpoints_;
  std::optional<disk::DiskTier> disk_;
};

}  // namespace shoal
