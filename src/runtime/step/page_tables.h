#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "runtime/step/step.h"

namespace shoal {

// Each request index's whole list of pages, of which a row gives only the end.
class PageTables {
 public:
  // Takes the rows of all steps in order. The list is valid until the index's next row.
  std::span<const PageId> update(const StepRow& row) {
    std::vector<PageId>& table = tables_[row.request_index];
    SHOAL_CHECK(row.kept_pages >= 0 && row.kept_pages <= std::ssize(table),
                "a row keeps {} pages of {}", row.kept_pages, table.size());
    if (row.kept_pages == 0) return table = std::vector(row.pages);  // Frees a longer list.
    table.resize(row.kept_pages);
    table.insert(table.end(), row.pages.begin(), row.pages.end());
    return table;
  }
  std::span<const PageId> of(int32_t request_index) const { return tables_.at(request_index); }

 private:
  std::unordered_map<int32_t, std::vector<PageId>> tables_;
};

}  // namespace shoal
