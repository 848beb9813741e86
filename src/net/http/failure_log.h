#pragma once

#include <spdlog/fwd.h>

#include <chrono>
#include <mutex>
#include <set>

#include "net/http/message.h"

namespace shoal::http {

// One line for each request that is refused or fails, at a bounded rate. Thread-safe.
class FailureLog {
 public:
  explicit FailureLog(spdlog::logger& log) : log_(log) {}

  // `status` is the response's, so 200 for a stream that fails later, and 0 if there is none.
  void write(const Request& head, std::string_view client, int status, std::string_view problem);
  // An agent repeats itself in every request, so each list is written once.
  void write_left_out(const Request& head, const std::string& parts);
  // Says how many lines were left out, if any were since the last time.
  void report_skipped();

 private:
  static constexpr double kBurstLines = 100;
  static constexpr double kLinesPerSecond = 10;

  // Refusals and failures each have one, so that a flood of the first hides none of the second.
  struct Allowance {
    double lines = kBurstLines;
    std::chrono::steady_clock::time_point counted = std::chrono::steady_clock::now();
  };

  bool admit(Allowance& allowance);

  spdlog::logger& log_;
  std::mutex mutex_;
  Allowance refusals_;
  Allowance failures_;
  int64_t skipped_ = 0;
  std::set<std::string> left_out_;
};

}  // namespace shoal::http
