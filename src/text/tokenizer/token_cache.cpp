#include "text/tokenizer/token_cache.h"

#include <utility>

namespace shoal {

bool TokenCache::Path::find(std::string_view block, std::vector<TokenId>& ids) {
  TokenCache& cache = *cache_;
  const std::scoped_lock lock(cache.mutex_);
  const auto found = cache.tree_.find(std::tuple(parent_, salt_, block));
  if (found == cache.tree_.end()) return false;
  const Entry& entry = found->second;
  ids.insert(ids.end(), entry.ids.begin(), entry.ids.end());
  cache.reused_tokens_ += std::ssize(entry.ids);
  cache.by_use_.splice(cache.behind(parent_), cache.by_use_, cache.places_.at(entry.number));
  parent_ = entry.number;
  salt_ = {};
  return true;
}

void TokenCache::Path::store(std::string_view block, std::span<const TokenId> ids) {
  TokenCache& cache = *cache_;
  const int64_t parent = std::exchange(parent_, kNotCached);
  const std::string_view salt = std::exchange(salt_, {});
  if (!stores_) return;
  const std::scoped_lock lock(cache.mutex_);
  auto entry = cache.tree_.find(std::tuple(parent, salt, block));  // Another thread may have won.
  if (entry == cache.tree_.end()) {
    if (!cache.make_room(bytes_of(salt, block, ids.size()), parent)) return;
    entry = cache.tree_
                .try_emplace({parent, std::string(salt), std::string(block)},
                             Entry{++cache.entries_made_, {ids.begin(), ids.end()}})
                .first;
    cache.places_[entry->second.number] = cache.by_use_.insert(cache.behind(parent), entry);
  }
  parent_ = entry->second.number;
}

bool TokenCache::clear() {
  const std::scoped_lock lock(mutex_);
  const bool held_any = !tree_.empty();
  places_ = decltype(places_)();
  by_use_.clear();
  tree_.clear();
  memory_.try_resize(0);
  return held_any;
}

int64_t TokenCache::reused_tokens() const {
  const std::scoped_lock lock(mutex_);
  return reused_tokens_;
}

int64_t TokenCache::bytes_of(std::string_view salt, std::string_view block, size_t tokens) {
  constexpr size_t kEntryBytes = 320;  // Its three nodes, and the allocator's headers.
  return static_cast<int64_t>(kEntryBytes + salt.size() + block.size() + tokens * sizeof(TokenId));
}

TokenCache::Order::iterator TokenCache::behind(int64_t parent) {
  return parent == kRoot ? by_use_.begin() : std::next(places_.at(parent));
}

// Claims `bytes` for a child of `parent`. It evicts only what is older than that, so a text too
// long for the cache keeps its beginning.
bool TokenCache::make_room(int64_t bytes, int64_t parent) {
  if (bytes > capacity_bytes_ || (parent != kRoot && !places_.contains(parent))) return false;
  while (memory_.bytes() + bytes > capacity_bytes_ ||
         !memory_.try_resize(memory_.bytes() + bytes)) {
    if (behind(parent) == by_use_.end()) return false;
    const auto& [key, entry] = *by_use_.back();
    const int64_t freed = bytes_of(std::get<1>(key), std::get<2>(key), entry.ids.size());
    places_.erase(entry.number);
    tree_.erase(by_use_.back());
    by_use_.pop_back();
    memory_.try_resize(memory_.bytes() - freed);
  }
  return true;
}

}  // namespace shoal
