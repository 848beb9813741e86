#pragma once

#include "compute/ops/device.h"
#include "model/layers/cache.h"
#include "model/plan/plan.h"

namespace shoal {

// Where one kind's pages lie on the device. Packed, a page lies in one piece with all of its
// layers.
class PageArrays {
 public:
  PageArrays(const MemoryPlan& plan, const KvPools& kv, PageKind kind);

  int64_t page_bytes() const { return page_bytes_; }
  // Equal where pages hold the same layers' and heads' entries in the same form.
  const std::string& contents() const { return contents_; }

  // Each adds one copy for each pool.
  void pack(PageId page, std::byte* packed, std::vector<StridedCopy>& copies) const;
  void unpack(PageId page, const std::byte* packed, std::vector<StridedCopy>& copies) const;

 private:
  // [layers, 1 + pages, bytes]
  struct Array {
    std::byte* first = nullptr;
    int64_t layers = 0;
    int64_t bytes = 0;
  };

  std::byte* place_of(PageId page, const Array& array) const;

  int64_t pages_;
  std::vector<Array> arrays_;
  int64_t page_bytes_ = 0;
  std::string contents_;
};

}  // namespace shoal
