// What the HashModel does with a step's TierOrders.

#include <gtest/gtest.h>

#include <algorithm>

#include "base/window_pages.h"
#include "runtime/scheduler/simulation.h"

namespace shoal {
namespace {

size_t index_of(PageId page) {
  EXPECT_NE(page, kReservedPage);
  return static_cast<size_t>(page);
}

template <class T>
std::span<T> page_in(std::vector<T>& pool, PageId page, size_t entries) {
  return {&pool.at(index_of(page) * entries), entries};
}

}  // namespace

void HashModel::copy(const PageCopies& copies, bool loads) {
  const auto move = [&](auto& pool, PageId page, auto& on_host) {
    const auto on_device = page_in(pool, page, on_host.size());
    if (loads) {
      std::ranges::copy(on_host, on_device.begin());
    } else {
      std::ranges::copy(on_device, on_host.begin());
    }
  };
  for (const auto [device, host] : copies.full)
    move(slots_, device, host_pages_.at(index_of(host)));
  for (const auto [device, host] : copies.window) {
    move(window_slots_, device, host_windows_.at(index_of(host)).slots);
    move(states_, device, host_windows_.at(index_of(host)).states);
  }
  for (const auto [device, host] : copies.checkpoints) {
    std::span on_host(&host_checkpoints_.at(index_of(host)), 1);
    move(checkpoints_, device, on_host);
  }
}

void HashModel::damage_file(uint64_t which) {
  if (files_.empty()) return;
  std::next(files_.begin(), static_cast<int64_t>(which % files_.size()))->second = std::monostate();
}

void HashModel::take_disk_orders(const TierOrders& orders) {
  if (orders.resets_disk) {
    for (const DiskOrder& order : std::exchange(disk_orders_, {})) carry_out(order);
  }
  disk_orders_.insert(disk_orders_.end(), orders.disk.begin(), orders.disk.end());
}

// It comes before the step's copies, so an order that is sent too soon meets the wrong values.
std::vector<DiskReport> HashModel::work_on_disk(StepId step) {
  std::vector<DiskReport> reports = std::exchange(late_reports_, {});
  if (disk_orders_.empty() || mix_bits(static_cast<uint64_t>(step)) % disk_steps_ != 0)
    return reports;
  const DiskReport report = carry_out(disk_orders_.front());
  // Only the last rank's report tells of a failure.
  DiskReport hopeful = report;
  if (disk_orders_.front().kind == DiskOrder::Kind::kRead)
    hopeful = {report.number, std::ssize(disk_orders_.front().pages)};
  disk_orders_.pop_front();
  reports.insert(reports.end(), disk_ranks_ - 1, hopeful);
  (disk_ranks_ > 1 ? late_reports_ : reports).push_back(report);
  return reports;
}

DiskReport HashModel::carry_out(const DiskOrder& order) {
  using enum DiskOrder::Kind;
  const int64_t past = mtp_ ? 1 : 0;
  const int64_t pages = (std::ssize(order.tokens) - past) / page_size_;
  const auto name = [&](int64_t index, size_t kind) {
    EXPECT_LT(index, pages);
    const auto first = order.tokens.begin();
    return FileName{order.salt, {first, first + (index + 1) * page_size_ + past}, kind};
  };
  DiskReport report{.number = order.number};
  // Gives whether it was read, or newly written.
  const auto move = [&]<class T>(int64_t index, T& on_host) {
    const FileName own = name(index, File(on_host).index());
    if (order.kind == kWrite) return files_.emplace(own, on_host).second;
    const auto found = files_.find(own);
    const T* stored = found == files_.end() ? nullptr : std::get_if<T>(&found->second);
    if (stored == nullptr) files_.erase(own);
    report.is_whole &= stored != nullptr;
    if (report.is_whole) on_host = *stored;
    return report.is_whole;
  };
  for (int64_t i = 0; i < std::ssize(order.pages); ++i)
    report.pages += move(order.first + i, host_pages_.at(index_of(order.pages[i]))) ? 1 : 0;
  for (const auto [index, page] : order.window) move(index, host_windows_.at(index_of(page)));
  for (const auto [index, page] : order.checkpoints)
    move(index, host_checkpoints_.at(index_of(page)));

  for (int64_t index = order.first; order.kind == kRemove && index < pages; ++index) {
    for (const size_t kind : {0, 1, 2}) files_.erase(name(index, kind));
  }
  for (int64_t hit = 1; order.kind == kLookUp && hit <= pages; ++hit) {
    if (hit > order.first && !files_.contains(name(hit - 1, 0))) break;
    bool has_state = recurrences_.empty() || files_.contains(name(hit - 1, 2));
    for (int64_t i = first_window_page(hit * page_size_, window_tokens_, page_size_); i < hit; ++i)
      has_state &= files_.contains(name(i, 1));
    if (has_state) report.pages = hit;
  }
  return report;
}

void HashModel::spoil(const TierOrders& orders) {
  const Slot garbage{.hash = 0xbad};
  take_disk_orders(orders);
  for (const PageCopy& store : orders.stores.full)
    std::ranges::fill(host_pages_.at(index_of(store.host)), garbage);
  for (const PageCopy& store : orders.stores.window)
    host_windows_.at(index_of(store.host)) = {std::vector(page_size_, garbage)};
  for (const PageCopy& store : orders.stores.checkpoints)
    host_checkpoints_.at(index_of(store.host)) = {};
  for (const PageCopy& load : orders.loads.full)
    std::ranges::fill(page_in(slots_, load.device, page_size_), garbage);
  for (const PageCopy& load : orders.loads.window)
    std::ranges::fill(page_in(window_slots_, load.device, page_size_), garbage);
  for (const PageCopy& load : orders.loads.checkpoints) checkpoints_.at(index_of(load.device)) = {};
}

}  // namespace shoal
