#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <vector>

namespace shoal {

// Calls `work` for each index below `count`, on threads of its own. If a call
// throws, no more begin, and this throws the same.
inline void in_parallel(int64_t count, int64_t threads, const std::function<void(int64_t)>& work) {
  std::atomic<int64_t> next = 0;
  std::vector<std::future<void>> workers(std::min(count, threads));
  for (std::future<void>& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      try {
        for (int64_t index = next++; index < count; index = next++) work(index);
      } catch (...) {
        next = count;
        throw;
      }
    });
  }
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace shoal
