#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "runtime/disk/page_files.h"
#include "runtime/step/tier_orders.h"

namespace shoal::disk {

// A rank's host pages of one kind. The ids, from 1 on, go to its sharers by turns.
struct HostPool {
  std::span<std::byte> memory;
  int64_t page_bytes = 0;
  std::string contents;  // See PageArrays.
  int64_t sharers = 1;
  int64_t share = 0;

  int64_t keeper_of(PageId id) const { return (static_cast<int64_t>(id) - 1) % sharers; }
  bool keeps(PageId id) const { return keeper_of(id) == share; }
  std::span<std::byte> page(PageId id) const;  // One that it keeps.
};

// What a rank caches.
struct CacheShape {
  std::string identity;  // All else that changes a cached value, but the salt and the tokens.
  int64_t page_size = 0;
  int64_t tokens_past_page = 0;  // That a page's values depend on.
  int64_t window_tokens = 0;
  bool recurrent = false;
  HostPool full;
  HostPool window;
  HostPool checkpoints;
};

// Carries out one rank's DiskOrders for the pages that it keeps. Look-ups, reads and writes each
// have a thread, so that none waits behind another kind.
class DiskTier {
 public:
  DiskTier(PageFiles files, CacheShape shape);

  void start(DiskOrder order);
  // For the orders that start from now on, on the same thread.
  void rename(std::string identity) { shape_.identity = std::move(identity); }
  // Waits up to `patience` for there to be one.
  std::vector<DiskReport> take_reports(std::chrono::milliseconds patience);
  // Drops the orders that have not begun, except removals, and returns once no order is left. None
  // is reported.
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
    const CacheShape& shape_;
    std::vector<Digest> chain_;
  };

  static const HostPool& pool_of(const CacheShape& shape, Part part);
  std::jthread start_serving(std::deque<DiskOrder>& queue, const char* name);
  void serve(std::deque<DiskOrder>& queue, const std::stop_token& stop);
  DiskReport look_up(const DiskOrder& order, const Keys& keys) const;
  DiskReport read(const DiskOrder& order, const Keys& keys, const std::stop_token& stop) const;
  DiskReport write(const DiskOrder& order, const Keys& keys, const std::stop_token& stop) const;
  DiskReport remove(const DiskOrder& order, const Keys& keys) const;

  const PageFiles files_;
  CacheShape shape_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<DiskOrder> look_ups_;
  std::deque<DiskOrder> reads_;
  std::deque<DiskOrder> writes_;  // And removals.
  int64_t unfinished_ = 0;
  std::vector<DiskReport> reports_;
  std::jthread finder_;
  std::jthread reader_;
  std::jthread writer_;
};

}  // namespace shoal::disk
