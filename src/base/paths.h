#pragma once

#include <algorithm>
#include <filesystem>
#include <string_view>

namespace shoal {

// Whether `path`, put under a folder, names a file inside it.
inline bool stays_inside(std::string_view path) {
  const std::filesystem::path parts = path;
  return !path.empty() && parts.is_relative() && path.find('\0') == std::string_view::npos &&
         std::ranges::none_of(parts, [](const std::filesystem::path& part) {
           return part.empty() || part == "." || part == "..";
         });
}

}  // namespace shoal
