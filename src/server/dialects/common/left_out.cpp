#include "server/dialects/common/left_out.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace shoal::api {

void LeftOut::add(std::string_view name) {
  constexpr size_t kMostNames = 32;
  constexpr size_t kLongestName = 64;
  std::string plain(name.substr(0, kLongestName));
  std::ranges::replace_if(plain, [](char c) { return c <= ' ' || c > '~' || c == ','; }, '?');
  names_.insert(names_.size() < kMostNames || names_.contains(plain) ? plain : "others");
}

std::string LeftOut::header() const { return fmt::to_string(fmt::join(names_, ", ")); }

}  // namespace shoal::api
