#pragma once

#include "apps/bench/bench_api.h"
#include "net/http/async_client.h"

namespace shoal::client {

struct BenchServer {
  std::string label;
  http::Url url;
  std::string authorization;
  http::Seconds timeout{};  // For each silence.
  Asking asking;
};

struct Pace {
  std::optional<int64_t> concurrency;  // The most requests open at once.
  std::optional<double> rate;  // Poisson arrivals of sessions a second, or else all at once.
  uint64_t seed = 0;
};

// What became of one request. Times are in seconds, from when it was sent.
struct Timing {
  std::string failure;  // Empty if it succeeded.
  bool is_later_turn = false;
  int64_t prompt_tokens = 0;
  std::optional<int64_t> cached_tokens;
  int64_t new_tokens = 0;
  double first_token = 0;
  double end = 0;
  // The time between two events, shared equally by the tokens of the later one.
  struct Gap {
    float seconds_each;
    int32_t tokens;
  };
  std::vector<Gap> gaps;
};

struct Load {
  std::vector<Timing> timings;
  double seconds = 0;
};

// Sends each request when it is due and has a place, the earliest first, and waits for them all.
// `progress` is told, often, how many have ended and how many of those failed.
Load run_load(const BenchServer& server, std::vector<BenchRequest> requests, const Pace& pace,
              const std::function<void(int64_t ended, int64_t failed)>& progress);

}  // namespace shoal::client
