#pragma once

#include <array>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "base/ids.h"

namespace shoal {

// The window pages that one request holds. They lie beside its full pages from index `first` on.
struct HeldWindow {
  int64_t claim = 0;  // It can always have this many.
  int64_t first = 0;
  std::vector<PageId> pages;

  int64_t end() const { return first + std::ssize(pages); }
  PageId at(int64_t index) const { return pages[index - first]; }
};

// Counts who holds each window page, and remembers which lies beside which page of the prefix tree.
//
// Claims are honoured however windows move. So a page counts once for each window that holds it,
// because each will want a page of its own in its place.
class WindowPool {
 public:
  explicit WindowPool(int64_t pages) : capacity_(pages) {}  // They get the ids 1 to `pages`.

  int64_t capacity() const { return capacity_; }
  int64_t held() const { return held_; }
  int64_t evictable() const { return std::ssize(states_) - 1 - held_ - std::ssize(free_); }
  int64_t unclaimed() const { return capacity_ - claimed_; }
  int64_t spare() const { return capacity_ - counted_ - owed_; }  // Neither held nor claimed.

  // The claim must be spare. The window starts with the `cached` pages.
  HeldWindow open(int64_t claim, int64_t first, std::vector<PageId> cached);
  // The furthest end() that it can have now.
  int64_t furthest_end(const HeldWindow& window) const;
  void extend(HeldWindow& window, int64_t end);
  // Releases its pages outside [first, end).
  void narrow(HeldWindow& window, int64_t first, int64_t end);
  // Ends its claim. The pages stay held until they are released.
  std::vector<PageId> close(HeldWindow& window);
  void release(std::span<const PageId> pages);
  void pin(std::span<const PageId> pages);
  void unpin(std::span<const PageId> pages);

  void note_write(PageId page, StepId step) { state(page).written_in = step; }
  bool is_written_in(PageId page, StepId step) const { return state(page).written_in == step; }

  // Caches a held page beside `full`, unless another is there. Returns the one that is.
  PageId attach(PageId full, PageId page);
  // The reserved page if there is none.
  PageId beside(PageId full) const {
    const auto index = static_cast<size_t>(full);
    return index < beside_.size() ? beside_[index] : kReservedPage;
  }
  void detach(PageId full);
  void detach_all();
  // The cached page is likely to be hit, so it outlives those that windows merely slid past.
  void keep(PageId page);
  // Waiting requests will hit these cached pages, so until the next call they outlive all others,
  // and the earlier the later.
  void want(std::span<const PageId> pages);

 private:
  enum Tier { kPassed, kKept, kWanted };  // In the order of eviction.

  struct State {
    int32_t holders = 0;
    int32_t pins = 0;
    PageId full = kReservedPage;  // The page that it is cached beside, if any.
    bool is_kept = false;
    std::optional<StepId> written_in;
    Tier tier = kPassed;  // These two count while it is cached and not held.
    std::list<PageId>::iterator place;

    int64_t weight() const { return std::max(holders, std::min(pins, 1)); }
    Tier own_tier() const { return is_kept ? kKept : kPassed; }
  };

  State& state(PageId page) { return states_[static_cast<size_t>(page)]; }
  const State& state(PageId page) const { return states_[static_cast<size_t>(page)]; }

  PageId take();
  void count(PageId page, int32_t holders, int32_t pins);
  void move_to(Tier tier, PageId page);

  int64_t capacity_;
  int64_t held_ = 0;
  int64_t counted_ = 0;  // The sum of the pages' weights.
  int64_t claimed_ = 0;
  int64_t owed_ = 0;              // Claimed, and not yet taken.
  std::vector<State> states_{1};  // Grows as pages are first used.
  std::vector<PageId> free_;
  std::array<std::list<PageId>, 3> evictable_;  // By tier, the oldest first.
  std::vector<PageId> beside_;                  // By full page.
};

}  // namespace shoal
