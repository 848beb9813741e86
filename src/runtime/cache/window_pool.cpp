#include "runtime/cache/window_pool.h"

#include <algorithm>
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
  for (const PageId page : window.pages) hold(page);
  claimed_ += claim;
  owed_ += owed_to(window);
  return window;
}

// Wanted pages may keep up to half of the spare ones from it. A pin that outlasts its window's hold
// can leave even a claim short for a while.
int64_t WindowPool::furthest_end(const HeldWindow& window) const {
  const auto beyond_claim = std::max<int64_t>({spare() - wanted(), spare() / 2, 0});
  return window.end() + std::min(owed_to(window) + beyond_claim, capacity() - held());
}

void WindowPool::extend(HeldWindow& window, int64_t end) {
  owed_ -= owed_to(window);
  while (window.end() < end) window.pages.push_back(take());
  owed_ += owed_to(window);
}

void WindowPool::narrow(HeldWindow& window, int64_t first, int64_t end) {
  owed_ -= owed_to(window);
  for (; window.end() > end; window.pages.pop_back()) release(window.pages.back());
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

}  // namespace shoal
