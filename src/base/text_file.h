#pragma once

#include "base/error.h"
#include "base/files.h"

namespace shoal {

// The text of a file that a user has saved, less any byte order mark. Throws an Error for UTF-16.
inline std::string read_text_file(const std::filesystem::path& path) {
  constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";
  std::string text = read_file(path);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw invalid(fmt::format("{:?} is in UTF-16", path.string()), "save it as UTF-8");
  }
  if (text.starts_with(kUtf8Mark)) text.erase(0, kUtf8Mark.size());
  return text;
}

}  // namespace shoal
