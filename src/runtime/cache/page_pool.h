#pragma once

#include <list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/ids.h"

namespace shoal {

// One edge of the prefix tree: a full page of tokens after the page `parent`.
struct PageContent {
  PageId parent = kReservedPage;  // The reserved page stands for the root.
  std::span<const TokenId> tokens;
  std::string_view salt;  // Each salt has a root of its own.
};

// The cached pages that begin a sequence, as of one look-up. It does not hold them.
struct PrefixMatch {
  std::vector<PageId> pages;
  int64_t as_of = 0;
};

// Counts who holds each KV page, and remembers what full pages contain in a radix tree whose
// digits are pages. A page that nobody holds keeps its place in the tree until it is needed.
//
// Whoever holds a cached page also holds its ancestors, so leaves are always evicted first.
class PagePool {
 public:
  explicit PagePool(int64_t pages);  // They get the ids 1 to `pages`.

  int64_t capacity() const { return capacity_; }
  int64_t available() const { return capacity_ - held_; }  // Free, or cached and not held.
  int64_t evictable() const { return std::ssize(evictable_); }
  int64_t cached() const { return std::ssize(tree_); }
  int64_t evictions() const { return evictions_; }

  // Holds a free page, or else the cached one that was released longest ago.
  PageId take();
  void hold(PageId page);
  bool is_held(PageId page) const { return state(page).holders > 0; }
  // Takes a sequence's pages in order.
  void release(std::span<const PageId> pages);

  std::optional<PageId> find(const PageContent& content) const;
  // Drops the pages that have left the tree since the match was last checked.
  void recheck(PrefixMatch& match) const;
  bool was_cached_by(PageId page, int64_t as_of) const { return state(page).entry_number <= as_of; }
  // Enters a held page in the tree. If another page has that content, returns that one instead.
  PageId remember(const PageContent& content, PageId page);
  // Takes a page out of the tree, held or not. Its descendants can no longer be reached from the
  // root, and wait to be evicted.
  void forget(PageId page);
  void forget_all();

  // The cached pages that so many calls of take() would evict, in order.
  std::vector<PageId> next_evicted(int64_t takes) const;
  // From the root to this page. Empty if it cannot be reached.
  PrefixMatch path_to(PageId page) const;
  // Of a cached page that was named by so many tokens. It is valid while the page is cached.
  PageContent content(PageId page, int64_t tokens) const;
  // A page is clean from this call until it is next held or released.
  void mark_clean(PageId page) { state(page).is_clean = true; }
  bool is_clean(PageId page) const { return state(page).is_clean; }

 private:
  struct State {
    int32_t holders = 0;
    const std::string* key = nullptr;   // In `tree_`, if cached.
    std::list<PageId>::iterator place;  // In `evictable_`, if cached and not held.
    int64_t entry_number = 0;           // Tells this content from the page's earlier ones.
    PageId parent = kReservedPage;
    bool is_clean = false;
  };

  State& state(PageId page) { return states_[static_cast<size_t>(page)]; }
  const State& state(PageId page) const { return states_[static_cast<size_t>(page)]; }

  std::string key_of(const PageContent& content) const;

  int64_t capacity_;
  int64_t held_ = 0;
  int64_t entries_made_ = 0;
  int64_t last_forgotten_ = 0;  // Counted like entries. Older matches are void.
  int64_t evictions_ = 0;
  std::vector<State> states_{1};  // Grows as pages are first used.
  std::vector<PageId> free_;      // Reused before untouched pages, which cost a CPU no memory.
  std::list<PageId> evictable_;
  std::unordered_map<std::string, PageId> tree_;
};

}  // namespace shoal
