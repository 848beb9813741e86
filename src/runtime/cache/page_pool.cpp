#include "runtime/cache/page_pool.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"

namespace shoal {

PagePool::PagePool(int64_t pages) : capacity_(pages) {}

// It names the parent's entry and not its page, which may be reused while an orphan remains.
std::string PagePool::key_of(const PageContent& content) const {
  const int64_t parent = state(content.parent).entry_number;
  std::string key(reinterpret_cast<const char*>(&parent), sizeof parent);
  key.append(reinterpret_cast<const char*>(content.tokens.data()), content.tokens.size_bytes());
  if (content.parent == kReservedPage) key += content.salt;
  return key;
}

PageId PagePool::take() {
  SHOAL_CHECK(available() > 0, "all {} pages are held", capacity_);
  PageId page{};
  if (!free_.empty()) {
    page = free_.back();
    free_.pop_back();
  } else if (std::ssize(states_) <= capacity_) {
    page = static_cast<PageId>(states_.size());
    states_.emplace_back();
  } else {
    page = evictable_.front();
    evictable_.pop_front();
    tree_.erase(tree_.find(*state(page).key));
    ++evictions_;
  }
  state(page) = {.holders = 1};
  ++held_;
  return page;
}

void PagePool::hold(PageId page) {
  State& entry = state(page);
  entry.is_clean = false;
  if (entry.holders++ > 0) return;
  SHOAL_CHECK(entry.key != nullptr, "page {} is free", static_cast<int32_t>(page));
  evictable_.erase(entry.place);
  ++held_;
}

void PagePool::release(std::span<const PageId> pages) {
  for (const PageId page : std::views::reverse(pages)) {
    State& entry = state(page);
    SHOAL_CHECK(entry.holders > 0, "page {} is not held", static_cast<int32_t>(page));
    entry.is_clean = false;
    if (--entry.holders > 0) continue;
    --held_;
    if (entry.key == nullptr) {
      free_.push_back(page);
    } else {
      entry.place = evictable_.insert(evictable_.end(), page);
    }
  }
}

std::optional<PageId> PagePool::find(const PageContent& content) const {
  const auto found = tree_.find(key_of(content));
  return found == tree_.end() ? std::nullopt : std::optional(found->second);
}

void PagePool::recheck(PrefixMatch& match) const {
  if (match.as_of < last_forgotten_) match.pages.clear();
  // Leaves go first, so a page that is still there vouches for all before it.
  while (!match.pages.empty()) {
    const State& last = state(match.pages.back());
    if (last.key != nullptr && last.entry_number <= match.as_of) break;
    match.pages.pop_back();
  }
  match.as_of = entries_made_;
}

PageId PagePool::remember(const PageContent& content, PageId page) {
  const auto [entry, is_new] = tree_.emplace(key_of(content), page);
  if (is_new) {
    state(page).key = &entry->first;
    state(page).entry_number = ++entries_made_;
    state(page).parent = content.parent;
  }
  return entry->second;
}

void PagePool::forget(PageId page) {
  State& entry = state(page);
  if (entry.key == nullptr) return;
  tree_.erase(tree_.find(*entry.key));
  entry.key = nullptr;
  last_forgotten_ = ++entries_made_;
  if (entry.holders > 0) return;
  evictable_.erase(entry.place);
  free_.push_back(page);
}

void PagePool::forget_all() {
  for (State& entry : states_) entry.key = nullptr;
  free_.insert(free_.end(), evictable_.begin(), evictable_.end());
  evictable_.clear();
  tree_.clear();
}

std::vector<PageId> PagePool::next_evicted(int64_t takes) const {
  const int64_t count = std::clamp<int64_t>(takes - (available() - evictable()), 0, evictable());
  return {evictable_.begin(), std::next(evictable_.begin(), count)};
}

PrefixMatch PagePool::path_to(PageId page) const {
  PrefixMatch path{.as_of = entries_made_};
  // A parent whose entry is the later one has been reused.
  for (int64_t child = INT64_MAX; page != kReservedPage; page = state(page).parent) {
    if (state(page).key == nullptr || state(page).entry_number > child) return {};
    child = state(page).entry_number;
    path.pages.push_back(page);
  }
  std::ranges::reverse(path.pages);
  return path;
}

PageContent PagePool::content(PageId page, int64_t tokens) const {
  const std::string_view named = std::string_view(*state(page).key).substr(sizeof(int64_t));
  return {state(page).parent,
          {reinterpret_cast<const TokenId*>(named.data()), static_cast<size_t>(tokens)},
          named.substr(tokens * sizeof(TokenId))};
}

}  // namespace shoal
