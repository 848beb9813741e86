#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "runtime/disk/page_files.h"
#include "runtime/step/tier_orders.h"

namespace shoal::disk {

// The host tier's pages of one kind, from id 1 on.
struct HostPool {
  std::span<std::byte> memory;
  int64_t page_bytes = 0;

  std::span<std::byte> page(PageId id) const;
};

// What a rank caches.
struct CacheShape {
  std::string identity;  // All that changes a cached value, apart from the salt and the tokens.
  int64_t page_size = 0;
  int64_t tokens_past_page = 0;  // That a page's values depend on.
  int64_t window_tokens = 0;
  bool recurrent = false;
  HostPool full;
  HostPool window;
  HostPool checkpoints;
  bool writes = true;  // Otherwise another rank writes the same files.
};

// Carries out one rank's DiskOrders on two threads, so that no read waits behind writes.
class DiskTier {
 public:
  DiskTier(PageFiles files, CacheShape shape);

  void start(DiskOrder order);
  // Waits up to `patience` for there to be one.
  std::vector<DiskReport> take_reports(std::chrono::milliseconds patience);
  // Drops the reads and writes that have not begun, and returns once no order is left. None is
  // reported.
  void reset();

 private:
  enum class Part : char { kFull, kWindow, kCheckpoint };

  // A page's key stands for all tokens up to its end.
  class Keys {
   public:
    Keys(const CacheShape& shape, const DiskOrder& order);

    int64_t pages() const { return std::ssize(chain_); }
    Digest of(int64_t index, Part part = Part::kFull) const;

   private:
    std::vector<Digest> chain_;
  };

  void serve(std::deque<DiskOrder>& queue, const std::stop_token& stop);
  DiskReport look_up(const DiskOrder& order, const Keys& keys) const;
  DiskReport read(const DiskOrder& order, const Keys& keys, const std::stop_token& stop) const;
  DiskReport write(const DiskOrder& order, const Keys& keys, const std::stop_token& stop) const;
  DiskReport remove(const DiskOrder& order, const Keys& keys) const;

  const PageFiles files_;
  const CacheShape shape_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<DiskOrder> reads_;   // And look-ups.
  std::deque<DiskOrder> writes_;  // And removals.
  int64_t unfinished_ = 0;
  std::vector<DiskReport> reports_;
  std::jthread reader_;
  std::jthread writer_;
};

}  // namespace shoal::disk
