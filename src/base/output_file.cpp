#include "base/output_file.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>

#include "base/error.h"

namespace shoal {
namespace {

namespace fs = std::filesystem;

Error cannot_write(const fs::path& path, int error_number) {
  return invalid(fmt::format("cannot write {:?}: {}", path.string(), system_message(error_number)),
                 "check that its folder exists, is writable and has room");
}

// Gives 0, or the errno of the first step that failed.
int write_durably(const fs::path& path, std::string_view bytes) {
  std::FILE* file = std::fopen(path.c_str(), "wbx");
  if (file == nullptr) return errno;
  const bool written = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size() &&
                       std::fflush(file) == 0 && fsync(fileno(file)) == 0;
  const int error_number = written ? 0 : errno;
  return std::fclose(file) == 0 || !written ? error_number : errno;
}

}  // namespace

void check_can_write(const fs::path& path) {
  if (path.empty()) throw cannot_write(path, ENOENT);
  if (access(fs::absolute(path).parent_path().c_str(), W_OK) != 0) throw cannot_write(path, errno);
  if (fs::exists(path) && !fs::is_regular_file(path)) {
    throw invalid(fmt::format("{:?} exists and is not a plain file", path.string()),
                  "choose another name");
  }
}

void save_file(const fs::path& path, std::string_view bytes) {
  check_can_write(path);
  const fs::path target = fs::weakly_canonical(path);
  const fs::path draft = fmt::format("{}.{:08x}.tmp", target.string(), std::random_device()());
  int error_number = write_durably(draft, bytes);
  if (error_number == 0 && std::rename(draft.c_str(), target.c_str()) != 0) error_number = errno;
  if (error_number != 0) {
    std::remove(draft.c_str());
    throw cannot_write(path, error_number);
  }
}

}  // namespace shoal
