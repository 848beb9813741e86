#include "runtime/disk/page_files.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <thread>
#include <vector>

#include "base/error.h"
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

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (is_open()) close(number_);
  }

  bool is_open() const { return number_ >= 0; }
  int number() const { return number_; }

  bool read_at(int64_t offset, std::span<std::byte> bytes) const {
    return move_all(pread, offset, bytes);
  }
  bool write_at(int64_t offset, std::span<const std::byte> bytes) const {
    return move_all(pwrite, offset, bytes);
  }

 private:
  bool move_all(auto call, int64_t offset, auto bytes) const {
    while (!bytes.empty()) {
      const ssize_t moved = call(number_, bytes.data(), bytes.size(), offset);
      if (moved < 0 && errno == EINTR) continue;
      if (moved <= 0) return false;
      offset += moved;
      bytes = bytes.subspan(moved);
    }
    return true;
  }

  int number_;
};

// In a parent that all may write to, another user could make the folder anew once it is removed.
bool is_private(const fs::path& folder) {
  struct stat status{};
  return lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == geteuid() && (status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

// A page's, whole or partial. No other file is ever removed, wherever the folder may lead.
bool is_page_name(const std::string& name) {
  return std::min(name.find_first_not_of("0123456789abcdef"), name.size()) == 2 * sizeof(Digest);
}

// Until the file is closed.
bool lock(const Descriptor& file) {
  const auto end = std::chrono::steady_clock::now() + kLockPatience;
  while (flock(file.number(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK || std::chrono::steady_clock::now() > end) return false;
    std::this_thread::sleep_for(200us);
  }
  return true;
}

}  // namespace

Digest digest_of(std::initializer_list<std::span<const std::byte>> parts) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(),
                                                                        EVP_MD_CTX_free);
  bool works = context && EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr) == 1;
  for (const std::span<const std::byte> part : parts) {
    const uint64_t size = part.size();
    works = works && EVP_DigestUpdate(context.get(), &size, sizeof size) == 1 &&
            EVP_DigestUpdate(context.get(), part.data(), part.size()) == 1;
  }
  Digest digest{};
  works = works && EVP_DigestFinal_ex(context.get(), digest.data(), nullptr) == 1;
  SHOAL_CHECK(works, "OpenSSL cannot compute SHA-256");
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
  if (!is_private(folder_)) {
    throw invalid(fmt::format("the disk tier's {} is not a folder that only this user can open",
                              folder_.string()),
                  fmt::format("remove it, or {}", kRemedy));
  }
}

fs::path PageFiles::path_of(const Digest& key) const {
  return folder_ / fmt::format("{:02x}/{:02x}", key[0], fmt::join(key, ""));
}

bool PageFiles::has(const Digest& key) const { return access(path_of(key).c_str(), F_OK) == 0; }

bool PageFiles::read(const Digest& key, std::span<std::byte> page) const {
  const Descriptor file(open(path_of(key).c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.is_open() || !is_private(folder_)) return false;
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
  const fs::path path = path_of(key);
  std::error_code ignored;
  fs::create_directories(folder_.parent_path(), ignored);
  mkdir(folder_.c_str(), S_IRWXU);
  if (!is_private(folder_) || !reserve(int64_t{sizeof(Header)} + std::ssize(page))) return false;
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
  fs::last_write_time(path_of(key), time, error);
  return !error;
}

void PageFiles::remove(const Digest& key) const { unlink(path_of(key).c_str()); }

// The usage file counts a page before it is written, and forgets none until the next trim. So a
// writer that fails or is killed leaves it too high, not too low.
bool PageFiles::reserve(int64_t bytes) const {
  std::error_code error;
  const auto free_bytes = static_cast<int64_t>(fs::space(folder_, error).available);
  if (error || bytes > limit_bytes_) return false;
  const Descriptor usage(
      open((folder_ / kUsageFile).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!usage.is_open() || !lock(usage)) return false;
  int64_t used = 0;
  const std::span<std::byte> stored = std::as_writable_bytes(std::span(&used, 1));
  if (!usage.read_at(0, stored) || used < 0 || used > limit_bytes_) used = trim_to(limit_bytes_);
  const int64_t room = std::min(limit_bytes_, used + free_bytes - kLeftFreeBytes);
  if (bytes > room) return false;
  if (used + bytes > room) used = trim_to(room - std::max(bytes, room / kTrimmedShare));
  used += bytes;
  return usage.write_at(0, stored);
}

// Gives what is left. Files that a killed writer left behind age like any others.
int64_t PageFiles::trim_to(int64_t bytes) const {
  struct File {
    std::pair<int64_t, int64_t> touched;
    int64_t bytes = 0;
    std::string path;
  };
  std::vector<File> files;
  int64_t used = 0;
  std::error_code error;
  for (fs::recursive_directory_iterator next(folder_, error), end; !error && next != end;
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
