#include "runtime/runner/host_pages.h"

#include <sys/mman.h>

#include "base/error.h"
#include "model/plan/size_host_tier.h"

namespace shoal {

HostPages::HostPages(const MemoryPlan& plan, Device& device, const KvPools& kv, std::byte* relay)
    : plan_(plan),
      device_(device),
      kinds_{make_kind(kv, PageKind::kFull, plan.host_tier.pages, &PageCopies::full),
             make_kind(kv, PageKind::kWindow, plan.host_tier.window_pages, &PageCopies::window),
             make_kind(kv, PageKind::kCheckpoint, plan.host_tier.checkpoints,
                       &PageCopies::checkpoints)},
      relay_(plan, device, relay) {
  for (std::unique_ptr<Fence>& fence : copied_) fence = device.make_fence();
  device.copy_aside({})();  // Whatever that needs is taken now.
}

HostPages::Kind HostPages::make_kind(const KvPools& kv, PageKind kind, int64_t pages,
                                     std::vector<PageCopy> PageCopies::* copies) const {
  Kind made{PageArrays(plan_, kv, kind), copies};
  const int64_t sharers = host_sharers(plan_, kind);
  const int64_t bytes = ceil_div(pages, sharers) * made.device.page_bytes();
  made.memory = device_.allocate_staging(bytes);
  made.host = {.memory = {made.memory.get(), static_cast<size_t>(bytes)},
               .page_bytes = made.device.page_bytes(),
               .contents = made.device.contents(),
               .sharers = sharers,
               .share = plan_.layout.attention_rank() % sharers};
  // A CPU commits it on first use, within a step, which takes far fewer faults in huge pages.
  if (device_.is_host()) madvise(made.memory.get(), bytes, MADV_HUGEPAGE);
  return made;
}

PendingStep HostPages::launch(StepPlan step, Fabric* fabric,
                              const std::function<PendingStep(StepPlan)>& launch_rest) {
  const std::vector<StepSize> sizes = step.sizes();
  const bool is_idle = step.is_idle();
  TierOrders orders = std::exchange(step.tiers, {});
  const bool waits = orders.awaits_disk && orders.loads.empty() &&
                     std::ranges::max(sizes, {}, &StepSize::tokens).tokens == 0;
  order_disk(orders);

  const std::function<void()> await_copies = start_copies(orders);
  PendingStep collect;
  try {
    collect = launch_rest(std::move(step));
  } catch (const PeerLost&) {
    await_copies();  // Later steps must not overtake them.
    throw;
  }
  await_copies();
  const bool relays = relay_.is_needed(sizes);
  if (relays) relay_.run(*fabric, sizes, shared_loads(orders.loads));
  Fence* copied = nullptr;
  if (relays || !orders.stores.empty() || !orders.loads.empty()) {
    copied = copied_.at(copying_steps_++ % copied_.size()).get();
    copied->record();
  }
  return [this, collect, copied, steps = copying_steps_, is_idle, waits] {
    StepResult result = collect();
    if (copied != nullptr) {
      copied->wait();
      start_due_orders(steps);
    }
    if (!is_idle) result.disk = take_disk_reports(waits);
    return result;
  };
}

// Copies

// Gives the wait for them.
std::function<void()> HostPages::start_copies(const TierOrders& orders) {
  std::vector<StridedCopy> copies = own_copies(orders.stores, false);
  if (orders.stores_first) device_.copy_aside(std::exchange(copies, {}))();
  std::ranges::copy(own_copies(orders.loads, true), std::back_inserter(copies));
  if (copies.empty()) return [] {};
  return device_.copy_aside(copies);
}

std::vector<StridedCopy> HostPages::own_copies(const PageCopies& pages, bool loads) const {
  std::vector<StridedCopy> copies;
  for (const Kind& kind : kinds_) {
    for (const auto [device, host] : pages.*kind.copies) {
      if (!kind.host.keeps(host)) continue;
      if (loads) {
        kind.device.unpack(device, kind.host.page(host).data(), copies);
      } else {
        kind.device.pack(device, kind.host.page(host).data(), copies);
      }
    }
  }
  return copies;
}

std::vector<PageRelay::Load> HostPages::shared_loads(const PageCopies& loads) const {
  std::vector<PageRelay::Load> shared;
  for (const Kind& kind : kinds_) {
    if (kind.host.sharers == 1) continue;
    for (const auto [device, host] : loads.*kind.copies)
      shared.push_back({&kind.device, device, kind.host.keeper_of(host)});
  }
  return shared;
}

// The disk

void HostPages::open_disk(disk::PageFiles files, std::string identity) {
  const StepLimits& limits = plan_.limits;
  disk_.emplace(std::move(files),
                disk::CacheShape{std::move(identity), limits.page_size,
                                 limits.drafting_rows() > 0 ? 1 : 0, limits.window_tokens,
                                 limits.recurrent, kinds_[0].host, kinds_[1].host, kinds_[2].host});
}

// The scheduler has only the answering rank's word that earlier steps have finished.
void HostPages::order_disk(TierOrders& orders) {
  if (orders.disk.empty() && !orders.resets_disk) return;
  SHOAL_CHECK(disk_.has_value(), "there is no disk tier");
  {
    const std::scoped_lock lock(mutex_);
    if (orders.resets_disk) {
      held_orders_.clear();
      copied_steps_ = copying_steps_;  // Some may have been lost.
      disk_->reset();
    }
    held_orders_.push_back({copying_steps_, std::move(orders.disk)});
  }
  start_due_orders(0);
}

void HostPages::start_due_orders(int64_t copied_steps) {
  const std::scoped_lock lock(mutex_);
  copied_steps_ = std::max(copied_steps_, copied_steps);
  for (; !held_orders_.empty() && held_orders_.front().after_steps <= copied_steps_;
       held_orders_.pop_front()) {
    for (DiskOrder& order : held_orders_.front().orders) disk_->start(std::move(order));
  }
}

// With `waits`, it waits a few milliseconds for there to be one.
std::vector<DiskReport> HostPages::take_disk_reports(bool waits) {
  constexpr std::chrono::milliseconds kPatience(10);
  if (!disk_) return {};
  return disk_->take_reports(waits ? kPatience : kPatience.zero());
}

}  // namespace shoal
