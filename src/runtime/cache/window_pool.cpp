#include "runtime/cache/window_pool.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"

namespace shoal {
namespace {

int64_t owed_to(const HeldWindow& window) {
  return std::max<int64_t>(window.claim - std::ssize(window.pages), 0);
}

}  // namespace

HeldWindow WindowPool::open(int64_t claim, int64_t first, std::vector<PageId> cached) {
  SHOAL_CHECK(std::ssize(cached) <= claim && claim <= spare(), "{} window pages are not spare",
              claim);
  HeldWindow window{claim, first, std::move(cached)};
  for (const PageId page : window.pages) count(page, 1, 0);
  claimed_ += claim;
  owed_ += owed_to(window);
  return window;
}

// Wanted pages may keep up to half of the spare ones from it. A pin that outlasts its window's hold
// can leave even a claim short for a while.
int64_t WindowPool::furthest_end(const HeldWindow& window) const {
  const auto beyond_claim =
      std::max<int64_t>({spare() - std::ssize(evictable_[kWanted]), spare() / 2, 0});
  return window.end() + std::min(owed_to(window) + beyond_claim, capacity_ - held_);
}

void WindowPool::extend(HeldWindow& window, int64_t end) {
  owed_ -= owed_to(window);
  while (window.end() < end) window.pages.push_back(take());
  owed_ += owed_to(window);
}

void WindowPool::narrow(HeldWindow& window, int64_t first, int64_t end) {
  owed_ -= owed_to(window);
  for (; window.end() > end; window.pages.pop_back()) count(window.pages.back(), -1, 0);
  const int64_t passed = std::max<int64_t>(first - window.first, 0);
  release(std::span(window.pages).first(passed));
  window.pages.erase(window.pages.begin(), window.pages.begin() + passed);
  window.first += passed;
  owed_ += owed_to(window);
}

std::vector<PageId> WindowPool::close(HeldWindow& window) {
  claimed_ -= window.claim;
  owed_ -= owed_to(window);
  return std::exchange(window, {}).pages;
}

void WindowPool::release(std::span<const PageId> pages) {
  for (const PageId page : pages) count(page, -1, 0);
}

void WindowPool::pin(std::span<const PageId> pages) {
  for (const PageId page : pages) count(page, 0, 1);
}

void WindowPool::unpin(std::span<const PageId> pages) {
  for (const PageId page : pages) count(page, 0, -1);
}

PageId WindowPool::take() {
  SHOAL_CHECK(held_ < capacity_, "all {} window pages are held", capacity_);
  if (free_.empty() && std::ssize(states_) <= capacity_) {
    free_.push_back(static_cast<PageId>(states_.size()));
    states_.emplace_back();
  }
  for (const std::list<PageId>& tier : evictable_) {
    if (free_.empty() && !tier.empty()) detach(state(tier.front()).full);
  }
  const PageId page = free_.back();
  free_.pop_back();
  state(page) = {.holders = 1};
  ++held_;
  ++counted_;
  return page;
}

void WindowPool::count(PageId page, int32_t holders, int32_t pins) {
  State& entry = state(page);
  const int64_t before = entry.weight();
  entry.holders += holders;
  entry.pins += pins;
  SHOAL_CHECK(entry.holders >= 0 && entry.pins >= 0 && (before > 0 || entry.full != kReservedPage),
              "window page {} is not held", static_cast<int32_t>(page));
  counted_ += entry.weight() - before;
  if (before == 0) {
    ++held_;
    evictable_[entry.tier].erase(entry.place);
  }
  if (entry.weight() > 0) return;
  --held_;
  if (entry.full == kReservedPage) {
    free_.push_back(page);
  } else {
    entry.tier = entry.own_tier();
    entry.place = evictable_[entry.tier].insert(evictable_[entry.tier].end(), page);
  }
}

PageId WindowPool::attach(PageId full, PageId page) {
  if (const PageId there = beside(full); there != kReservedPage) return there;
  const auto index = static_cast<size_t>(full);
  beside_.resize(std::max(beside_.size(), index + 1), kReservedPage);
  state(page).full = full;
  return beside_[index] = page;
}

void WindowPool::detach(PageId full) {
  if (beside(full) == kReservedPage) return;
  const PageId page = std::exchange(beside_[static_cast<size_t>(full)], kReservedPage);
  State& entry = state(page);
  entry.full = kReservedPage;
  if (entry.weight() > 0) return;
  evictable_[entry.tier].erase(entry.place);
  free_.push_back(page);
}

void WindowPool::detach_all() {
  for (const State& entry : states_) detach(entry.full);
}

void WindowPool::keep(PageId page) {
  state(page).is_kept = true;
  move_to(kKept, page);
}

void WindowPool::want(std::span<const PageId> pages) {
  const std::list<PageId>& wanted = evictable_[kWanted];
  while (!wanted.empty()) move_to(state(wanted.front()).own_tier(), wanted.front());
  for (const PageId page : std::views::reverse(pages)) move_to(kWanted, page);
}

// Makes it the last of the tier to be evicted, unless it is held.
void WindowPool::move_to(Tier tier, PageId page) {
  State& entry = state(page);
  if (entry.weight() > 0) return;
  evictable_[tier].splice(evictable_[tier].end(), evictable_[entry.tier], entry.place);
  entry.tier = tier;
}

}  // namespace shoal
