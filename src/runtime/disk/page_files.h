#pragma once

// The disk tier's folder: one file for each page. docs/tiers.md gives the format.

#include <array>
#include <filesystem>
#include <initializer_list>
#include <span>
#include <string_view>

namespace shoal::disk {

using Digest = std::array<unsigned char, 32>;

// SHA-256 of the parts, each with its length.
Digest digest_of(std::initializer_list<std::span<const std::byte>> parts);

inline std::span<const std::byte> bytes_of(const auto& items) {
  return std::as_bytes(std::span(items));
}

// Any number of threads, processes and machines may use one folder. Once it is open, a fault of the
// disk only makes a call give false.
class PageFiles {
 public:
  // Uses a folder of this user's within `parent`. Throws an Error if it cannot have one.
  PageFiles(const std::filesystem::path& parent, int64_t limit_bytes);

  const std::filesystem::path& folder() const { return folder_; }

  bool has(const Digest& key) const;
  // A file that is not exactly what was written for this key is removed, and leaves `page` spoilt.
  bool read(const Digest& key, std::span<std::byte> page) const;
  // Removes the files that were touched longest ago, if it needs their room.
  bool write(const Digest& key, std::span<const std::byte> page) const;
  bool touch(const Digest& key, std::filesystem::file_time_type time) const;  // False if absent.
  void remove(const Digest& key) const;

 private:
  bool reserve(const std::filesystem::path& folder, int64_t bytes) const;
  static int64_t trim_to(const std::filesystem::path& folder, int64_t bytes);

  std::filesystem::path folder_;
  int64_t limit_bytes_;
};

}  // namespace shoal::disk
