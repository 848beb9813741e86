#pragma once

#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <span>

namespace shoal {

// Owns what open() gave, which may be its failure. A call that gives false leaves its cause in
// errno.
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

  // The lock that Python's filelock takes. It lasts until the file is closed.
  bool try_lock() const { return flock(number_, LOCK_EX | LOCK_NB) == 0; }

  // These two give whether all of the bytes moved.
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

}  // namespace shoal
