#pragma once

#include "base/write_policy.h"
#include "runtime/cache/page_pool.h"
#include "runtime/cache/side_pool.h"

namespace shoal {

struct HostTierOptions {
  int64_t pages = 0;  // 0: there is no such tier.
  int64_t window_pages = 0;
  int64_t checkpoints = 0;
  int64_t step_pages = 0;  // The most full pages that a step loads, and about as many stored.
  WritePolicy policy = WritePolicy::kThrough;
};

// Which cached state has a copy in host memory. It has the form of the device's cache: a prefix
// tree of full pages, with window pages and checkpoints beside them.
struct HostTier {
  explicit HostTier(const HostTierOptions& options)
      : pages(options.pages), windows(options.window_pages), checkpoints(options.checkpoints) {}

  PageId take() {
    const PageId page = pages.take();
    detach(page);
    return page;
  }
  void forget(PageId page) {
    pages.forget(page);
    detach(page);
  }
  void forget_all() {
    pages.forget_all();
    windows.detach_all();
    checkpoints.detach_all();
  }

  PagePool pages;
  SidePool windows;
  SidePool checkpoints;

 private:
  void detach(PageId page) {
    windows.detach(page);
    checkpoints.detach(page);
  }
};

}  // namespace shoal
