#include "runtime/disk/page_files.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <thread>
#include <vector>

#include "base/descriptor.h"
#include "base/error.h"
#include "base/hasher.h"
#include "base/units.h"

namespace shoal::disk {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr uint64_t kFormatVersion = 1;
constexpr std::string_view kUsageFile = "usage";
constexpr int64_t kLeftFreeBytes = kGiB;  // Of the file system, for its other users.
constexpr int64_t kTrimmedShare = 8;      // Trimming frees one part in this many, so it is rare.
constexpr auto kLockPatience = 2s;

struct Header {
  std::array<char, 8> magic{'S', 'H', 'O', 'A', 'L', 'K', 'V', '\n'};
  uint64_t version = kFormatVersion;
  Digest checksum{};  // Of the key and the page.

  bool operator==(const Header&) const = default;
};

Header header_for(const Digest& key, std::span<const std::byte> page) {
  return {.checksum = digest_of({bytes_of(key), page})};
}

// The folder as it is now, if it is this user's alone. Others may be able to rename it or a parent,
// and put their own in its place, so every path goes through the descriptor that was checked.
class PrivateFolder {
 public:
  explicit PrivateFolder(const fs::path& path)
      : held_(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)) {
    struct stat status{};
    if (held_.is_open() && fstat(held_.number(), &status) == 0 && status.st_uid == geteuid() &&
        (status.st_mode & (S_IRWXG | S_IRWXO)) == 0) {
      path_ = fmt::format("/proc/self/fd/{}/", held_.number());
    }
  }

  bool exists() const { return !path_.empty(); }
  // These two are empty if it does not, and so name no file.
  const fs::path& path() const { return path_; }
  fs::path path_of(const Digest& key) const {
    return exists() ? path_ / fmt::format("{:02x}/{:02x}", key[0], fmt::join(key, "")) : path_;
  }

 private:
  Descriptor held_;
  fs::path path_;
};

// A page's, whole or partial. No other file is ever removed, wherever the folder may lead.
bool is_page_name(const std::string& name) {
  return std::min(name.find_first_not_of("0123456789abcdef"), name.size()) == 2 * sizeof(Digest);
}

// Until the file is closed.
bool lock(const Descriptor& file) {
  const auto end = std::chrono::steady_clock::now() + kLockPatience;
  while (!file.try_lock()) {
    if (errno != EWOULDBLOCK || std::chrono::steady_clock::now() > end) return false;
    std::this_thread::sleep_for(200us);
  }
  return true;
}

}  // namespace

Digest digest_of(std::initializer_list<std::span<const std::byte>> parts) {
  Hasher hasher;
  for (const std::span<const std::byte> part : parts) {
    hasher.add(bytes_of(std::array<uint64_t, 1>{part.size()}));
    hasher.add(part);
  }
  Digest digest{};
  std::ranges::copy(hasher.finish(), digest.begin());
  return digest;
}

PageFiles::PageFiles(const fs::path& parent, int64_t limit_bytes)
    : folder_(parent / fmt::format("shoal-v{}-{}", kFormatVersion, geteuid())),
      limit_bytes_(limit_bytes) {
  constexpr const char* kRemedy =
      "set SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR to a folder that you can write to";
  std::error_code error;
  fs::create_directories(parent, error);
  if ((mkdir(folder_.c_str(), S_IRWXU) != 0 && errno != EEXIST) ||
      access(folder_.c_str(), R_OK | W_OK | X_OK) != 0) {
    throw invalid(fmt::format("the disk tier cannot use {}: {}", folder_.string(),
                              error ? error.message() : system_message(errno)),
                  kRemedy);
  }
  const PrivateFolder folder(folder_);
  if (!folder.exists()) {
    throw invalid(fmt::format("the disk tier's {} is not a folder that only this user can open",
                              folder_.string()),
                  fmt::format("remove it, or {}", kRemedy));
  }
  if (access(folder.path().c_str(), W_OK) != 0)
    throw invalid("the disk tier needs /proc/self/fd",
                  "mount /proc, or drop --hicache-storage-backend");
}

bool PageFiles::has(const Digest& key) const {
  return access(PrivateFolder(folder_).path_of(key).c_str(), F_OK) == 0;
}

bool PageFiles::read(const Digest& key, std::span<std::byte> page) const {
  const Descriptor file(open(PrivateFolder(folder_).path_of(key).c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.is_open()) return false;
  Header header;
  if (file.read_at(0, std::as_writable_bytes(std::span(&header, 1))) &&
      file.read_at(sizeof header, page) && header == header_for(key, page)) {
    return true;
  }
  remove(key);
  return false;
}

// A file gets its name only once it is whole. It is not synced, since the checksum shows a loss.
bool PageFiles::write(const Digest& key, std::span<const std::byte> page) const {
  std::error_code ignored;
  fs::create_directories(folder_.parent_path(), ignored);
  mkdir(folder_.c_str(), S_IRWXU);
  const PrivateFolder folder(folder_);
  if (!folder.exists() || !reserve(folder.path(), int64_t{sizeof(Header)} + std::ssize(page)))
    return false;
  const fs::path path = folder.path_of(key);
  mkdir(path.parent_path().c_str(), S_IRWXU);
  std::string partial = path.string() + ".XXXXXX";
  const Header header = header_for(key, page);
  bool is_whole = false;
  {
    const Descriptor file(mkostemp(partial.data(), O_CLOEXEC));
    if (!file.is_open()) return false;
    is_whole = file.write_at(0, std::as_bytes(std::span(&header, 1))) &&
               file.write_at(sizeof header, page);
  }
  if (is_whole && rename(partial.c_str(), path.c_str()) == 0) return true;
  unlink(partial.c_str());
  return false;
}

bool PageFiles::touch(const Digest& key, fs::file_time_type time) const {
  std::error_code error;
  fs::last_write_time(PrivateFolder(folder_).path_of(key), time, error);
  return !error;
}

void PageFiles::remove(const Digest& key) const {
  unlink(PrivateFolder(folder_).path_of(key).c_str());
}

// The usage file counts a page before it is written, and forgets none until the next trim. So a
// writer that fails or is killed leaves it too high, not too low.
bool PageFiles::reserve(const fs::path& folder, int64_t bytes) const {
  std::error_code error;
  const auto free_bytes = static_cast<int64_t>(fs::space(folder, error).available);
  if (error || bytes > limit_bytes_) return false;
  const Descriptor usage(
      open((folder / kUsageFile).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!usage.is_open() || !lock(usage)) return false;
  int64_t used = 0;
  const std::span<std::byte> stored = std::as_writable_bytes(std::span(&used, 1));
  if (!usage.read_at(0, stored) || used < 0 || used > limit_bytes_)
    used = trim_to(folder, limit_bytes_);
  const int64_t room = std::min(limit_bytes_, used + free_bytes - kLeftFreeBytes);
  if (bytes > room) return false;
  if (used + bytes > room) used = trim_to(folder, room - std::max(bytes, room / kTrimmedShare));
  used += bytes;
  return usage.write_at(0, stored);
}

// Gives what is left. Files that a killed writer left behind age like any others.
int64_t PageFiles::trim_to(const fs::path& folder, int64_t bytes) {
  struct File {
    std::pair<int64_t, int64_t> touched;
    int64_t bytes = 0;
    std::string path;
  };
  std::vector<File> files;
  int64_t used = 0;
  std::error_code error;
  for (fs::recursive_directory_iterator next(folder, error), end; !error && next != end;
       next.increment(error)) {
    struct stat status{};
    if (next.depth() != 1 || !is_page_name(next->path().filename()) ||
        lstat(next->path().c_str(), &status) != 0 || !S_ISREG(status.st_mode)) {
      continue;
    }
    files.push_back(
        {{status.st_mtim.tv_sec, status.st_mtim.tv_nsec}, status.st_size, next->path()});
    used += status.st_size;
  }
  std::ranges::sort(files, {}, &File::touched);
  for (const File& file : files) {
    if (used <= bytes) break;
    if (unlink(file.path.c_str()) == 0) used -= file.bytes;
  }
  return used;
}

}  // namespace shoal::disk
