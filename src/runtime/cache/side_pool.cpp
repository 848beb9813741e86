#include "runtime/cache/side_pool.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"

namespace shoal {

PageId SidePool::take() {
  SHOAL_CHECK(held_ < capacity_, "all {} side pages are held", capacity_);
  if (free_.empty() && std::ssize(states_) <= capacity_) {
    free_.push_back(static_cast<PageId>(states_.size()));
    states_.emplace_back();
  }
  if (free_.empty()) {
    const Place first = *evictable_.begin();
    clock_ = std::max(clock_, first.expiry);
    detach(state(first.page).full);
  }
  const PageId page = free_.back();
  free_.pop_back();
  state(page) = {.holders = 1};
  ++held_;
  ++counted_;
  return page;
}

void SidePool::release(std::span<const PageId> pages) {
  for (const PageId page : pages) release(page);
}

void SidePool::pin(std::span<const PageId> pages) {
  for (const PageId page : pages) count(page, 0, 1);
}

void SidePool::unpin(std::span<const PageId> pages) {
  for (const PageId page : pages) count(page, 0, -1);
}

void SidePool::count(PageId page, int32_t holders, int32_t pins) {
  State& entry = state(page);
  const int64_t before = entry.weight();
  entry.holders += holders;
  entry.pins += pins;
  SHOAL_CHECK(entry.holders >= 0 && entry.pins >= 0 && (before > 0 || entry.place),
              "side page {} is not held", static_cast<int32_t>(page));
  counted_ += entry.weight() - before;
  if (before == 0) {
    ++held_;
    leave_line(page);
  }
  if (entry.weight() > 0) return;
  --held_;
  if (entry.full == kReservedPage) {
    free_.push_back(page);
  } else {
    line_up(page, false);
  }
}

PageId SidePool::attach(PageId full, PageId page) {
  if (const PageId there = beside(full); there != kReservedPage) return there;
  const auto index = static_cast<size_t>(full);
  beside_.resize(std::max(beside_.size(), index + 1), kReservedPage);
  state(page).full = full;
  return beside_[index] = page;
}

void SidePool::detach(PageId full) {
  if (beside(full) == kReservedPage) return;
  const PageId page = std::exchange(beside_[static_cast<size_t>(full)], kReservedPage);
  state(page).full = kReservedPage;
  if (state(page).weight() > 0) return;
  leave_line(page);
  free_.push_back(page);
}

void SidePool::detach_all() {
  for (const State& entry : states_) detach(entry.full);
}

void SidePool::detach_written_since(StepId step) {
  for (const State& entry : states_) {
    if (entry.written_in >= step) detach(entry.full);
  }
}

void SidePool::set_worth(PageId page, int64_t worth) {
  State& entry = state(page);
  entry.worth = worth;
  if (!entry.place || entry.place->tier != Tier::kWanted) line_up(page, false);
}

void SidePool::want(std::span<const PageId> pages) {
  while (wanted_ > 0) line_up(evictable_.lower_bound({Tier::kWanted})->page, false);
  for (const PageId page : std::views::reverse(pages)) line_up(page, true);
}

std::vector<PageId> SidePool::next_bared(int64_t takes) const {
  const int64_t count = std::max<int64_t>(takes - (capacity_ - held_ - evictable()), 0);
  std::vector<PageId> pages;
  for (const Place& place : evictable_ | std::views::take(count)) {
    if (worth(place.page) > 0) pages.push_back(state(place.page).full);
  }
  return pages;
}

// Makes it the last of its like to be evicted, unless it is held.
void SidePool::line_up(PageId page, bool is_wanted) {
  State& entry = state(page);
  if (entry.weight() > 0) return;
  leave_line(page);
  const Tier tier = is_wanted ? Tier::kWanted : entry.worth > 0 ? Tier::kKept : Tier::kWorthless;
  entry.place = {tier, tier == Tier::kKept ? clock_ + entry.worth : 0, ++turns_, page};
  evictable_.insert(*entry.place);
  wanted_ += is_wanted ? 1 : 0;
}

void SidePool::leave_line(PageId page) {
  const std::optional<Place> place = std::exchange(state(page).place, std::nullopt);
  if (!place) return;
  evictable_.erase(*place);
  wanted_ -= place->tier == Tier::kWanted ? 1 : 0;
}

}  // namespace shoal
