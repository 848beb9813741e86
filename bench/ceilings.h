#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>

#include "bench/usage.h"

namespace shoal::bench {

// The most that some threads can do, with the machine's widest vectors.
struct Ceilings {
  double bytes_per_second = 0;  // Reading memory, in the best of several patterns.
  Operations per_second;        // In registers, with no unpacking or scaling. AMX does more.

  // If reading and multiplying overlapped perfectly.
  double least_seconds(const Usage& usage) const;
};

// A shared machine's pace changes within seconds, so this is quick enough to follow every trial.
class CeilingProbe {
 public:
  explicit CeilingProbe(int threads);

  Ceilings measure() const;

 private:
  int threads_;
  int64_t count_;  // Of each thread's values.
  std::unique_ptr<uint64_t, void (*)(void*)> memory_{nullptr, std::free};
};

}  // namespace shoal::bench
