#pragma once

#include <vector>

#include "runtime/cache/side_pool.h"

namespace shoal {

// The window pages that one request holds. They lie beside its full pages from index `first` on.
struct HeldWindow {
  int64_t claim = 0;  // It can always have this many.
  int64_t first = 0;
  std::vector<PageId> pages;

  int64_t end() const { return first + std::ssize(pages); }
  PageId at(int64_t index) const { return pages[index - first]; }
};

// Window pages, with the claims of running requests.
//
// Claims are honoured however windows move. So a page counts once for each window that holds it,
// because each will want a page of its own in its place.
class WindowPool : public SidePool {
 public:
  using SidePool::SidePool;

  int64_t unclaimed() const { return capacity() - claimed_; }
  int64_t spare() const { return capacity() - counted() - owed_; }  // Neither held nor claimed.

  // The claim must be spare. The window starts with the `cached` pages.
  HeldWindow open(int64_t claim, int64_t first, std::vector<PageId> cached);
  // The furthest end() that it can have now.
  int64_t furthest_end(const HeldWindow& window) const;
  void extend(HeldWindow& window, int64_t end);
  // Releases its pages outside [first, end).
  void narrow(HeldWindow& window, int64_t first, int64_t end);
  // Ends its claim. The pages stay held until they are released.
  std::vector<PageId> close(HeldWindow& window);

 private:
  int64_t claimed_ = 0;
  int64_t owed_ = 0;  // Claimed, and not yet taken.
};

}  // namespace shoal
