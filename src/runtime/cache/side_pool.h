#pragma once

#include <optional>
#include <set>
#include <span>
#include <vector>

#include "base/ids.h"

namespace shoal {

// Pages that are cached beside those of the prefix tree: window pages, or checkpoints. It counts
// who holds each, and chooses which to evict.
class SidePool {
 public:
  explicit SidePool(int64_t pages) : capacity_(pages) {}  // They get the ids 1 to `pages`.

  int64_t capacity() const { return capacity_; }
  int64_t held() const { return held_; }
  int64_t evictable() const { return std::ssize(evictable_); }
  int64_t wanted() const { return wanted_; }  // Among the evictable.

  // Holds a free page, or else evicts one.
  PageId take();
  void hold(PageId page) { count(page, 1, 0); }
  void release(PageId page) { count(page, -1, 0); }
  void release(std::span<const PageId> pages);
  void pin(std::span<const PageId> pages);
  void unpin(std::span<const PageId> pages);

  void note_write(PageId page, StepId step) { state(page).written_in = step; }
  bool is_written_in(PageId page, StepId step) const { return state(page).written_in == step; }
  void note_use(PageId page) { ++state(page).uses; }
  int64_t uses(PageId page) const { return state(page).uses; }  // Since it was taken.

  // Caches a held page beside `full`, unless another is there. Returns the one that is.
  PageId attach(PageId full, PageId page);
  // The reserved page if there is none.
  PageId beside(PageId full) const {
    const auto index = static_cast<size_t>(full);
    return index < beside_.size() ? beside_[index] : kReservedPage;
  }
  void detach(PageId full);
  void detach_all();
  void detach_written_since(StepId step);

  // Cached pages of no worth go first. Among the others, one lasts unused for a time in proportion
  // to its worth, which is the GreedyDual rule.
  void set_worth(PageId page, int64_t worth);
  int64_t worth(PageId page) const { return state(page).worth; }
  // Waiting requests will hit these cached pages, so until the next call they outlive all others,
  // and the earlier the later.
  void want(std::span<const PageId> pages);
  // The full pages that so many calls of take() would leave without a page of some worth.
  std::vector<PageId> next_bared(int64_t takes) const;

 protected:
  // A page counts once for each holder, or once if it is only pinned.
  int64_t counted() const { return counted_; }

 private:
  enum class Tier { kWorthless, kKept, kWanted };

  struct Place {  // In the order of eviction.
    Tier tier = Tier::kWorthless;
    int64_t expiry = 0;
    int64_t turn = 0;
    PageId page = kReservedPage;

    auto operator<=>(const Place&) const = default;
  };

  struct State {
    int32_t holders = 0;
    int32_t pins = 0;
    PageId full = kReservedPage;  // The page that it is cached beside, if any.
    int64_t worth = 0;
    int64_t uses = 0;
    std::optional<StepId> written_in;
    std::optional<Place> place;  // While it is cached and not held.

    int64_t weight() const { return std::max(holders, std::min(pins, 1)); }
  };

  State& state(PageId page) { return states_[static_cast<size_t>(page)]; }
  const State& state(PageId page) const { return states_[static_cast<size_t>(page)]; }

  void count(PageId page, int32_t holders, int32_t pins);
  void line_up(PageId page, bool is_wanted);
  void leave_line(PageId page);

  int64_t capacity_;
  int64_t held_ = 0;
  int64_t counted_ = 0;
  int64_t wanted_ = 0;
  int64_t clock_ = 0;  // The expiry of the last kept page that was evicted.
  int64_t turns_ = 0;
  std::vector<State> states_{1};  // Grows as pages are first used.
  std::vector<PageId> free_;
  std::set<Place> evictable_;
  std::vector<PageId> beside_;  // By full page.
};

}  // namespace shoal
