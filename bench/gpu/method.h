#pragma once

// How work on a GPU is timed, ours and the peers' alike. docs/cuda.md describes it.

#include <functional>
#include <vector>

#include "base/arithmetic.h"
#include "bench/timing.h"

namespace shoal::bench {

using Call = std::function<void()>;

struct GraphQueue {
  std::function<Call(const Call&)> capture;
  Call wait;
};

inline constexpr int kSamples = 5;

// How many copies of these bytes to take turns over, so that L2 never holds the next.
constexpr int64_t copies_to_stay_cold(int64_t bytes) {
  constexpr int64_t kColdBytes = 256 * kMiB;  // Four times the largest L2.
  return ceil_div(kColdBytes, bytes);
}

inline double mean_seconds(const GraphQueue& queue, const Call& call, int64_t calls = 1) {
  const double seconds = seconds_of([&] {
    for (int64_t i = 0; i < calls; ++i) call();
    queue.wait();
  });
  return seconds / static_cast<double>(calls);
}

// Each sample is the mean of enough calls to hide the wait at its end.
inline std::vector<double> sample(const GraphQueue& queue, const Call& call, int count = kSamples) {
  constexpr double kSampleSeconds = 0.01;
  mean_seconds(queue, call);
  const auto calls = static_cast<int64_t>(kSampleSeconds / mean_seconds(queue, call)) + 1;
  std::vector<double> samples(count);
  for (double& seconds : samples) seconds = mean_seconds(queue, call, calls);
  return samples;
}

// Captures call(0) to call(copies - 1) in a graph, and gives the times of one call in replays.
// Short rounds are repeated within the graph, to hide the gap between graphs.
inline std::vector<double> sample_in_graph(const GraphQueue& queue, int64_t copies,
                                           const std::function<void(int64_t)>& call,
                                           int count = kSamples) {
  constexpr int64_t kLeastCalls = 8;
  constexpr double kLongRoundSeconds = 0.002;
  int64_t calls = copies;
  const Call all = [&] {
    for (int64_t i = 0; i < calls; ++i) call(i % copies);
  };
  mean_seconds(queue, all);
  if (copies < kLeastCalls && mean_seconds(queue, all) < kLongRoundSeconds) {
    calls = round_up(kLeastCalls, copies);
  }
  std::vector<double> samples = sample(queue, queue.capture(all), count);
  for (double& seconds : samples) seconds /= static_cast<double>(calls);
  return samples;
}

}  // namespace shoal::bench
