#include "runtime/disk/disk_tier.h"

#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/quiet_thread.h"
#include "base/thread_name.h"
#include "base/window_pages.h"

namespace shoal::disk {

std::span<std::byte> HostPool::page(PageId id) const {
  const auto number = static_cast<int64_t>(id);
  const int64_t offset = (number - 1) / sharers * page_bytes;
  SHOAL_CHECK(number >= 1 && offset + page_bytes <= std::ssize(memory), "there is no host page {}",
              number);
  return memory.subspan(offset, page_bytes);
}

const HostPool& DiskTier::pool_of(const CacheShape& shape, Part part) {
  if (part == Part::kFull) return shape.full;
  return part == Part::kWindow ? shape.window : shape.checkpoints;
}

DiskTier::Keys::Keys(const CacheShape& shape, const DiskOrder& order) : shape_(shape) {
  const int64_t named = shape.page_size + shape.tokens_past_page;
  Digest key{};
  std::memcpy(key.data(), order.salt.data(), sizeof key);  // See start().
  for (std::span left(order.tokens); std::ssize(left) >= named;
       left = left.subspan(shape.page_size)) {
    key = chain_.emplace_back(digest_of({bytes_of(key), bytes_of(left.first(named))}));
  }
}

Digest DiskTier::Keys::of(int64_t index, Part part) const {
  SHOAL_CHECK(index >= 0 && index < pages(), "an order names page {} of {}", index, pages());
  return digest_of({bytes_of(chain_[index]), std::as_bytes(std::span(&part, 1)),
                    bytes_of(pool_of(shape_, part).contents)});
}

DiskTier::DiskTier(PageFiles files, CacheShape shape)
    : files_(std::move(files)),
      shape_(std::move(shape)),
      finder_(start_serving(look_ups_, "disk finder")),
      reader_(start_serving(reads_, "disk reader")),
      writer_(start_serving(writes_, "disk writer")) {}

std::jthread DiskTier::start_serving(std::deque<DiskOrder>& queue, const char* name) {
  return start_without_signals([this, &queue, name](const std::stop_token& stop) {
    name_thread(name);
    serve(queue, stop);
  });
}

// The identity goes into the salt at once, since it may change while the order waits.
void DiskTier::start(DiskOrder order) {
  const Digest root = digest_of({bytes_of(shape_.identity), bytes_of(order.salt)});
  order.salt.assign(reinterpret_cast<const char*>(root.data()), sizeof root);
  using enum DiskOrder::Kind;
  std::deque<DiskOrder>& queue = order.kind == kLookUp ? look_ups_
                                 : order.kind == kRead ? reads_
                                                       : writes_;
  const std::scoped_lock lock(mutex_);
  queue.push_back(std::move(order));
  ++unfinished_;
  changed_.notify_all();
}

std::vector<DiskReport> DiskTier::take_reports(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  if (patience.count() > 0) changed_.wait_for(lock, patience, [&] { return !reports_.empty(); });
  return std::exchange(reports_, {});
}

void DiskTier::reset() {
  std::unique_lock lock(mutex_);
  unfinished_ -= std::ssize(std::exchange(look_ups_, {})) + std::ssize(std::exchange(reads_, {}));
  unfinished_ -= static_cast<int64_t>(std::erase_if(
      writes_, [](const DiskOrder& order) { return order.kind == DiskOrder::Kind::kWrite; }));
  changed_.wait(lock, [&] { return unfinished_ == 0; });
  reports_.clear();
}

void DiskTier::serve(std::deque<DiskOrder>& queue, const std::stop_token& stop) {
  using enum DiskOrder::Kind;
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return !queue.empty(); }) && !stop.stop_requested()) {
    const DiskOrder order = std::move(queue.front());
    queue.pop_front();
    lock.unlock();
    const Keys keys(shape_, order);
    DiskReport report = order.kind == kLookUp  ? look_up(order, keys)
                        : order.kind == kRead  ? read(order, keys, stop)
                        : order.kind == kWrite ? write(order, keys, stop)
                                               : remove(order, keys);
    report.number = order.number;
    report.share = shape_.full.share;
    lock.lock();
    reports_.push_back(report);
    --unfinished_;
    changed_.notify_all();
  }
}

DiskReport DiskTier::look_up(const DiskOrder& order, const Keys& keys) const {
  const auto has_state = [&](int64_t pages) {
    if (shape_.recurrent && !files_.has(keys.of(pages - 1, Part::kCheckpoint))) return false;
    const int64_t first =
        first_window_page(pages * shape_.page_size, shape_.window_tokens, shape_.page_size);
    for (int64_t index = pages - 1; index >= first; --index) {
      if (!files_.has(keys.of(index, Part::kWindow))) return false;
    }
    return true;
  };
  int64_t hit = order.first;
  while (hit < keys.pages() && files_.has(keys.of(hit))) ++hit;
  while (hit > 0 && !has_state(hit)) --hit;
  return {.pages = hit};
}

DiskReport DiskTier::read(const DiskOrder& order, const Keys& keys,
                          const std::stop_token& stop) const {
  const auto started = std::chrono::steady_clock::now();
  DiskReport report;
  const auto read_one = [&](int64_t index, Part part, PageId page) {
    const HostPool& pool = pool_of(shape_, part);
    if (stop.stop_requested()) return report.is_whole = false;
    if (!pool.keeps(page)) return report.is_whole;
    // What damaged one file may have damaged those after it, which a write would pass over.
    if (!report.is_whole) files_.remove(keys.of(index, part));
    report.is_whole = report.is_whole && files_.read(keys.of(index, part), pool.page(page));
    return report.is_whole;
  };
  for (int64_t index = order.first; const PageId page : order.pages) {
    if (read_one(index++, Part::kFull, page)) ++report.pages;
  }
  for (const auto [index, page] : order.window) read_one(index, Part::kWindow, page);
  for (const auto [index, page] : order.checkpoints) read_one(index, Part::kCheckpoint, page);
  report.read_seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  return report;
}

// A later page gets an earlier time, so that a prefix loses its end first.
DiskReport DiskTier::write(const DiskOrder& order, const Keys& keys,
                           const std::stop_token& stop) const {
  DiskReport report;
  const auto now = std::filesystem::file_time_type::clock::now();
  // Gives whether the file is new.
  const auto write_one = [&](int64_t index, Part part, PageId page) {
    const HostPool& pool = pool_of(shape_, part);
    if (!pool.keeps(page)) return false;
    const Digest key = keys.of(index, part);
    const auto time = now - std::chrono::nanoseconds(index);
    if (files_.touch(key, time)) return false;
    report.is_whole =
        report.is_whole && !stop.stop_requested() && files_.write(key, pool.page(page));
    return report.is_whole && files_.touch(key, time);
  };
  for (int64_t index = 0; index < std::ssize(order.pages); ++index)
    report.pages += write_one(index, Part::kFull, order.pages[index]) ? 1 : 0;
  for (const auto [index, page] : order.window) write_one(index, Part::kWindow, page);
  for (const auto [index, page] : order.checkpoints) write_one(index, Part::kCheckpoint, page);
  return report;
}

DiskReport DiskTier::remove(const DiskOrder& order, const Keys& keys) const {
  for (int64_t index = order.first; index < keys.pages(); ++index) {
    for (const Part part : {Part::kFull, Part::kWindow, Part::kCheckpoint})
      files_.remove(keys.of(index, part));
  }
  return {};
}

}  // namespace shoal::disk
