#include "server/service/adapter_list.h"

#include <algorithm>

namespace shoal::api {

AdapterList::Pointer AdapterList::find(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  const auto found = by_name_.find(name);
  return found != by_name_.end() ? found->second : nullptr;
}

std::vector<AdapterList::Pointer> AdapterList::named() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Pointer> all;
  all.reserve(by_name_.size());
  for (const auto& [name, adapter] : by_name_) all.push_back(adapter);
  return all;
}

std::vector<AdapterList::Pointer> AdapterList::in_slots() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Pointer> all;
  for (const auto& slot : slots_) {
    if (Pointer adapter = slot.lock()) all.push_back(std::move(adapter));
  }
  return all;
}

std::optional<int64_t> AdapterList::free_slot() const {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(slots_, [](const auto& slot) { return slot.expired(); });
  return found != slots_.end() ? std::optional(found - slots_.begin()) : std::nullopt;
}

void AdapterList::add(const Pointer& adapter) {
  const std::scoped_lock lock(mutex_);
  slots_[adapter->slot] = by_name_[adapter->name] = adapter;
}

void AdapterList::remove(const Pointer& adapter) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(by_name_, [&](const auto& named) { return named.second == adapter; });
}

}  // namespace shoal::api
