#include "runtime/runner/host_pages.h"

#include <sys/mman.h>

#include "base/error.h"
#include "model/plan/buffers.h"
#include "model/plan/size_host_tier.h"

namespace shoal {

HostPages::HostPages(const MemoryPlan& plan, Device& device, const KvPools& kv)
    : device_(device),
      full_(make_kind(plan, kv, PageKind::kFull, plan.host_tier.pages)),
      window_(make_kind(plan, kv, PageKind::kWindow, plan.host_tier.window_pages)),
      checkpoints_(make_kind(plan, kv, PageKind::kCheckpoint, plan.host_tier.checkpoints)) {}

HostPages::Kind HostPages::make_kind(const MemoryPlan& plan, const KvPools& kv, PageKind kind,
                                     int64_t pages) const {
  Kind made{.device_pages = pages_of_kind(plan, kind)};
  if (kind == PageKind::kFull) {
    made.arrays.push_back({reinterpret_cast<std::byte*>(kv.tokens.data),
                           plan.limits.page_size * int64_t{sizeof(TokenId)}});
  }
  for (const auto& [array, layers, memory, places, is_split, allocated] : kv.pools) {
    if (array.kind != kind) continue;
    const int64_t bytes = memory.shape[1] * memory.shape[2] * size_of(array.type);
    for (int64_t layer = 0; layer < std::ssize(layers); ++layer)
      made.arrays.push_back({memory.data + layer * (made.device_pages + 1) * bytes, bytes});
  }
  for (const Array& array : made.arrays) made.host.page_bytes += array.page_bytes;
  SHOAL_CHECK(made.host.page_bytes == host_page_bytes(plan, kind),
              "a page has {} bytes and {} were planned", made.host.page_bytes,
              host_page_bytes(plan, kind));
  made.memory = device_.allocate_staging(pages * made.host.page_bytes);
  made.host.memory = {made.memory.get(), static_cast<size_t>(pages * made.host.page_bytes)};
  // A CPU commits it on first use, within a step, which takes far fewer faults in huge pages.
  if (device_.is_host()) madvise(made.memory.get(), made.host.memory.size(), MADV_HUGEPAGE);
  return made;
}

void HostPages::open_disk(const MemoryPlan& plan, const KvPools& kv, disk::PageFiles files,
                          std::string identity) {
  const StepLimits& limits = plan.limits;
  const Layout& layout = plan.layout;
  // Where a group's ranks cache the same entries, one on each node writes them.
  const bool writes = layout.attention_rank() % ceil_div(layout.world_size(), layout.nodes) == 0 ||
                      std::ranges::any_of(kv.pools, [](const CachePool& pool) {
                        return !pool.array.parts.empty();
                      });
  disk_.emplace(
      std::move(files),
      disk::CacheShape{std::move(identity), limits.page_size, limits.drafting_rows() > 0 ? 1 : 0,
                       limits.window_tokens, limits.recurrent, full_.host, window_.host,
                       checkpoints_.host, writes});
}

std::vector<DiskReport> HostPages::take_disk_reports(bool waits) {
  constexpr std::chrono::milliseconds kPatience(10);
  if (!disk_) return {};
  return disk_->take_reports(waits ? kPatience : kPatience.zero());
}

void HostPages::queue(TierOrders orders) {
  SHOAL_CHECK(disk_ || (orders.disk.empty() && !orders.resets_disk), "there is no disk tier");
  if (orders.resets_disk) disk_->reset();
  for (DiskOrder& order : orders.disk) disk_->start(std::move(order));
  for (const bool loads : {false, true}) {
    const PageCopies& copies = loads ? orders.loads : orders.stores;
    copy(full_, copies.full, loads);
    copy(window_, copies.window, loads);
    copy(checkpoints_, copies.checkpoints, loads);
  }
}

void HostPages::copy(const Kind& kind, const std::vector<PageCopy>& copies, bool loads) {
  for (const PageCopy& pair : copies) {
    const auto device_page = static_cast<int64_t>(pair.device);
    SHOAL_CHECK(device_page >= 1 && device_page <= kind.device_pages, "there is no page {}",
                device_page);
    std::byte* on_host = kind.host.page(pair.host).data();
    for (const auto [first, bytes] : kind.arrays) {
      if (loads) {
        device_.upload(first + device_page * bytes, on_host, bytes);
      } else {
        device_.download(on_host, first + device_page * bytes, bytes);
      }
      on_host += bytes;
    }
  }
}

}  // namespace shoal
