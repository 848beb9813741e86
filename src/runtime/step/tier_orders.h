#pragma once

// What a step moves between the prefix cache's tiers. See docs/tiers.md.

#include <string>
#include <vector>

#include "base/ids.h"

namespace shoal {

struct PageCopy {
  PageId device = kReservedPage;
  PageId host = kReservedPage;
};

// Each kind of cached state has page ids of its own, in each tier.
struct PageCopies {
  std::vector<PageCopy> full;
  std::vector<PageCopy> window;
  std::vector<PageCopy> checkpoints;

  int64_t size() const { return std::ssize(full) + std::ssize(window) + std::ssize(checkpoints); }
  bool empty() const { return size() == 0; }
};

// A host page that lies beside the full page with this index.
struct PageBeside {
  int64_t index = 0;
  PageId page = kReservedPage;
};

// Work between a rank's host tier and its disk. It starts with a step, and may outlast many.
struct DiskOrder {
  enum class Kind : uint8_t { kLookUp, kRead, kWrite, kRemove };

  int64_t number = 0;
  Kind kind = Kind::kLookUp;
  std::string salt;
  std::vector<TokenId> tokens;  // From the start, and enough to name its last page.
  int64_t first = 0;            // It concerns the full pages from this index on.
  std::vector<PageId> pages;    // Theirs on the host.
  std::vector<PageBeside> window;
  std::vector<PageBeside> checkpoints;

  bool only_reads_files() const { return kind == Kind::kLookUp || kind == Kind::kRead; }
};

// One rank has finished an order.
struct DiskReport {
  int64_t number = 0;
  // For a look-up, where the longest hit ends. For a read, the full pages before the first that
  // failed. For a write, those of its share that were new.
  int64_t pages = 0;
  bool is_whole = true;  // No file failed.
  int64_t share = 0;     // Ranks with different ones keep different host pages.
  double read_seconds = 0;
};

// A step makes its stores and then its loads, beside its rows. No row reads what its step loads.
struct TierOrders {
  PageCopies stores;
  PageCopies loads;
  bool stores_first = false;  // Its rows overwrite some of what it stores, so they must wait.
  // Its result must show that all of the group's ranks have made their copies.
  bool confirms = false;
  std::vector<DiskOrder> disk;
  bool resets_disk = false;  // Before all else, earlier disk orders end.
  bool awaits_disk = false;  // If the step has no other work, it waits a little for a report.

  bool empty() const {
    return stores.empty() && loads.empty() && !confirms && disk.empty() && !resets_disk &&
           !awaits_disk;
  }
};

}  // namespace shoal
