#include "base/files.h"

#include <cerrno>
#include <fstream>
#include <sstream>

#include "base/error.h"

namespace shoal {

std::string read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || std::filesystem::is_directory(path)) {
    throw invalid(
        fmt::format("cannot read {}: {}", path.string(), system_message(file ? EISDIR : errno)),
        "check the path and its permissions, or download the file again");
  }
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return std::move(bytes).str();
}

}  // namespace shoal
