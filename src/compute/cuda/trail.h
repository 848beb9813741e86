#pragma once

// A GPU reports a fault late and without a place, and its memory cannot be read afterwards. So now
// and then a kernel writes a number to host memory, and the host knows the ops that follow it. A
// kernel cannot end before such a write has crossed the bus, which is why not every op makes one.

#include <cstdint>
#include <deque>
#include <mutex>
#include <string>
#include <vector>

namespace shoal::cuda {

// An op and its shape.
struct OpLabel {
  static constexpr int32_t kNoLayer = -1;

  const char* format = nullptr;  // A literal with up to three {}.
  int32_t numbers[3] = {};
  int32_t layer = kNoLayer;  // The last whose cache was written in this forward pass.

  std::string text() const;
};

// What the first kernel of a stretch writes, and where.
struct Breadcrumb {
  int64_t* last_started = nullptr;  // Null in all other kernels.
  int64_t stretch = 0;
};

// The ops that were queued, in numbered stretches. Safe on several threads.
class Trail {
 public:
  // Begins a stretch, and gives its number, which is not 0. A graph's is never forgotten.
  int64_t begin(bool in_graph);
  void add(const OpLabel& op);
  // Names the ops of a stretch. Empty if it is not known.
  std::string describe(int64_t stretch) const;

 private:
  using Stretch = std::vector<OpLabel>;
  static constexpr int64_t kRecent = 8192;  // CUDA queues about 1,000 launches ahead.

  mutable std::mutex mutex_;
  std::deque<Stretch> captured_;  // Numbered -1, -2 and so on.
  std::vector<Stretch> recent_{kRecent};
  int64_t begun_ = 0;
  Stretch* open_ = nullptr;
};

}  // namespace shoal::cuda
