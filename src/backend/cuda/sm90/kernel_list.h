#pragma once

#include <vector>

namespace shoal::cuda {

// Every kernel's entry point. The list is complete once the module is loaded.
inline std::vector<const void*>& kernel_list() {
  static std::vector<const void*> entries;
  return entries;
}

}  // namespace shoal::cuda
