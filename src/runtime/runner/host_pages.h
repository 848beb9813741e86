#pragma once

#include <array>
#include <deque>
#include <mutex>

#include "runtime/disk/disk_tier.h"
#include "runtime/runner/page_relay.h"

namespace shoal {

// One rank's share of the host tier, and the disk tier behind it. Its pages are packed.
class HostPages {
 public:
  // `plan`, `device` and the pools must outlive it. See PageRelay for `relay`.
  HostPages(const MemoryPlan& plan, Device& device, const KvPools& kv, std::byte* relay);

  // See disk::CacheShape for `identity`.
  void open_disk(disk::PageFiles files, std::string identity);
  void rename_disk(std::string identity) { disk_->rename(std::move(identity)); }
  // Carries out the step's TierOrders, beside what `launch_rest` queues for the rest of it.
  PendingStep launch(StepPlan step, Fabric* fabric,
                     const std::function<PendingStep(StepPlan)>& launch_rest);

 private:
  struct Kind {
    PageArrays device;
    std::vector<PageCopy> PageCopies::* copies;
    disk::HostPool host;
    Buffer memory;
  };

  // They wait until this rank has made the copies of so many steps.
  struct HeldOrders {
    int64_t after_steps = 0;
    std::vector<DiskOrder> orders;
  };

  Kind make_kind(const KvPools& kv, PageKind kind, int64_t pages,
                 std::vector<PageCopy> PageCopies::* copies) const;
  std::function<void()> start_copies(const TierOrders& orders);
  std::vector<StridedCopy> own_copies(const PageCopies& pages, bool loads) const;
  std::vector<PageRelay::Load> shared_loads(const PageCopies& loads) const;
  void order_disk(TierOrders& orders);
  void start_due_orders(int64_t copied_steps);
  std::vector<DiskReport> take_disk_reports(bool waits);

  const MemoryPlan& plan_;
  Device& device_;
  std::array<Kind, 3> kinds_;  // Full, window and checkpoint.
  PageRelay relay_;
  std::array<std::unique_ptr<Fence>, kMaxStepsInFlight> copied_;
  int64_t copying_steps_ = 0;  // Launched so far.
  std::mutex mutex_;           // For the next two, which collecting changes too.
  int64_t copied_steps_ = 0;
  std::deque<HeldOrders> held_orders_;
  std::optional<disk::DiskTier> disk_;
};

}  // namespace shoal
