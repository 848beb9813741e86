#include "net/hub/download.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <iostream>
#include <thread>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/descriptor.h"
#include "base/error.h"
#include "base/gguf_header.h"
#include "base/units.h"
#include "net/hub/blob_hash.h"
#include "net/hub/hub_client.h"
#include "net/hub/progress.h"

namespace shoal {
namespace {

namespace fs = std::filesystem;

constexpr size_t kParallelDownloads = 8;
constexpr int64_t kFirstHeaderBytes = 256 * kKiB;  // Each later read doubles what has been read.

// A file open for writing. Failures throw filesystem_error.
class OpenFile {
 public:
  explicit OpenFile(fs::path path) : path_(std::move(path)), file_(create(path_)) {
    check(file_.is_open());
  }

  bool try_lock() const {
    if (file_.try_lock()) return true;
    check(errno == EWOULDBLOCK);
    return false;
  }

  bool was_removed() const {
    struct stat status{};
    check(fstat(file_.number(), &status) == 0);
    return status.st_nlink == 0;
  }

  void write_at(int64_t offset, std::string_view bytes) const {
    check(file_.write_at(offset, std::as_bytes(std::span(bytes))));
  }

  void truncate() const { check(ftruncate(file_.number(), 0) == 0); }
  void sync() const { check(fsync(file_.number()) == 0); }

 private:
  static int create(const fs::path& path) {
    create_directories(path.parent_path());
    return open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  }

  void check(bool succeeded) const {
    if (!succeeded) throw fs::filesystem_error("write", path_, {errno, std::generic_category()});
  }

  fs::path path_;
  Descriptor file_;
};

// -1 if there is no such file.
int64_t size_on_disk(const fs::path& path) {
  std::error_code absent;
  return static_cast<int64_t>(file_size(path, absent));
}

fs::path partial_path(const fs::path& blob) { return blob.string() + ".incomplete"; }

std::string url_of(const RemoteFile& file, const Listing& listing, const HubSettings& settings) {
  std::string url =
      fmt::format("{}/{}/resolve/{}", settings.endpoint, listing.repo_id, listing.commit);
  for (const fs::path& part : fs::path(file.name)) url += "/" + url_segment(part.string());
  return url;
}

// One thread's downloads.
class Downloader {
 public:
  Downloader(const Listing& listing, const RepoCache& cache, const HubSettings& settings,
             Progress& progress, const std::stop_token& cancel)
      : listing_(listing),
        cache_(cache),
        settings_(settings),
        progress_(progress),
        cancel_(cancel),
        client_(settings, cancel) {}

  void fetch(const RemoteFile& file) {
    for (int waits = 0; !cancel_.stop_requested(); ++waits) {
      // A holder may remove the lock file as it lets go, so it is opened anew for each try.
      if (const OpenFile lock(cache_.lock(file)); lock.try_lock() && !lock.was_removed()) {
        if (size_on_disk(cache_.blob(file)) == file.bytes) {
          progress_.add_present(file.bytes);
        } else {
          fetch_blob(file);
        }
        return cache_.link(listing_.commit, file);
      }
      if (waits == 0 && settings_.show_progress) {
        std::cerr << fmt::format("waiting for another download of {}\n", file.name);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  }

 private:
  void fetch_blob(const RemoteFile& file) {
    const std::string subject = fmt::format("{} of {}", file.name, listing_.repo_id);
    const fs::path path = partial_path(cache_.blob(file));
    const OpenFile partial(path);
    int64_t stored = size_on_disk(path);
    progress_.add_present(stored);
    BlobHash hash(file);
    const auto start_over = [&] {
      partial.truncate();
      hash = BlobHash(file);
      progress_.add_present(-std::exchange(stored, 0));
    };
    // A whole reply of another size or hash is not this file, so none of it is kept.
    const auto wrong_file = [&](const std::string& how) {
      start_over();
      return Error(ErrorKind::kUnavailable, fmt::format("{} arrived {}", subject, how),
                   "check the proxy and HF_ENDPOINT, then run again");
    };
    const auto wrong_size = [&](const char* comparison) {
      return wrong_file(fmt::format("{} than its listed {} bytes", comparison, file.bytes));
    };
    const auto store = [&](int64_t offset, std::string_view bytes) {
      if (offset < stored) start_over();
      if (offset + std::ssize(bytes) > file.bytes) throw wrong_size("longer");
      partial.write_at(offset, bytes);
      hash.add(bytes);
      stored += std::ssize(bytes);
      progress_.add_received(std::ssize(bytes));
    };
    const auto attempt = [&] {
      if (stored < file.bytes)
        client_.get(url_of(file, listing_, settings_), subject, stored, store);
      if (stored < file.bytes) throw wrong_size("shorter");
      if (const std::string found = hash.finish(); found != file.blob) {
        throw wrong_file(
            fmt::format("damaged: its hash is {}, not the listed {}", found, file.blob));
      }
    };

    if (stored > file.bytes) start_over();
    hash.add_file(path);
    client_.retry(kHubAttempts, attempt, stored);
    partial.sync();
    rename(path, cache_.blob(file));
  }

  const Listing& listing_;
  const RepoCache& cache_;
  const HubSettings& settings_;
  Progress& progress_;
  std::stop_token cancel_;
  HubClient client_;
};

void check_free_space(std::span<const RemoteFile> files, const RepoCache& cache,
                      const fs::path& folder) {
  int64_t needed = 0;
  for (const RemoteFile& file : files) {
    const fs::path blob = cache.blob(file);
    if (size_on_disk(blob) == file.bytes) continue;
    needed += file.bytes - std::clamp<int64_t>(size_on_disk(partial_path(blob)), 0, file.bytes);
  }
  create_directories(folder);
  // Some network file systems report no capacity at all.
  const fs::space_info space = fs::space(folder);
  if (space.capacity > 0 && std::cmp_greater(needed, space.available)) {
    throw failure(fmt::format("the download needs {}, but {} has {} free", format_bytes(needed),
                              folder.string(), format_bytes(static_cast<int64_t>(space.available))),
                  "free some space, or set HF_HOME to a folder on a larger disk");
  }
}

}  // namespace

void download_gguf_header(const RemoteFile& file, const Listing& listing, const RepoCache& cache,
                          const HubSettings& settings) {
  if (is_regular_file(cache.headers(listing.commit) / file.name)) return;
  const std::string subject = fmt::format("{} of {}", file.name, listing.repo_id);
  HubClient client(settings);
  std::string start;
  const auto next = [&] {
    const int64_t first = std::ssize(start);
    const int64_t end = std::min(first + std::max(first, kFirstHeaderBytes), file.bytes);
    if (first == end) return std::string();
    struct Enough : std::exception {};  // Stops a server that ignores the range.
    const auto keep = [&](int64_t offset, std::string_view bytes) {
      start.replace(offset, bytes.size(), bytes.substr(0, end - offset));
      if (offset + std::ssize(bytes) > end) throw Enough();
    };
    client.retry(kHubAttempts, [&] {
      try {
        client.get(url_of(file, listing, settings), subject, first, keep, end - 1);
      } catch (const Enough&) {
        return;
      }
    });
    return start.substr(first);
  };
  start.resize(parse_gguf_header(next, subject).bytes);
  cache.keep_header(listing.commit, file, start);
}

void download_files(std::span<const RemoteFile> files, const Listing& listing,
                    const RepoCache& cache, const HubSettings& settings) {
  std::vector<RemoteFile> missing;
  int64_t total_bytes = 0;
  for (const RemoteFile& file : files) {
    if (size_on_disk(cache.snapshot(listing.commit) / file.name) == file.bytes) continue;
    missing.push_back(file);
    total_bytes += file.bytes;
  }
  if (missing.empty()) return;
  check_free_space(missing, cache, settings.cache);

  const std::string what =
      missing.size() == 1 ? missing[0].name : fmt::format("{} files", missing.size());
  Progress progress(fmt::format("{} of {}", what, listing.repo_id), total_bytes,
                    settings.show_progress);
  std::atomic<size_t> next = 0;
  std::stop_source cancel;
  std::exception_ptr first_error;
  std::vector<std::jthread> threads(std::min(missing.size(), kParallelDownloads));
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      try {
        Downloader downloader(listing, cache, settings, progress, cancel.get_token());
        for (size_t i = next++; i < missing.size(); i = next++) downloader.fetch(missing[i]);
      } catch (...) {
        if (cancel.request_stop()) first_error = std::current_exception();
      }
    });
  }
  threads.clear();
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace shoal
