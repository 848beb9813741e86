#include "net/http/failure_log.h"

#include <spdlog/logger.h>

namespace shoal::http {

bool FailureLog::admit(Allowance& allowance) {
  const std::scoped_lock lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double> passed = now - std::exchange(allowance.counted, now);
  allowance.lines = std::min(kBurstLines, allowance.lines + passed.count() * kLinesPerSecond);
  const bool admitted = allowance.lines >= 1;
  if (admitted) --allowance.lines;
  skipped_ += admitted ? 0 : 1;
  return admitted;
}

// Whatever a client wrote is escaped, so it can neither start a line nor steer a terminal.
void FailureLog::write(const Request& head, std::string_view client, int status,
                       std::string_view problem) {
  constexpr size_t kLongestRoute = 120;
  constexpr size_t kLongestProblem = 500;
  const bool refused = status < 500 && status != 200;
  if (!admit(refused ? refusals_ : failures_)) return;
  const std::string route = head.method.empty() ? "" : head.method + " " + head.path;
  log_.warn("request.{} status={} route={:?} client={} request_id={:?} message={:?}",
            refused ? "refused" : "failed", status, route.substr(0, kLongestRoute), client,
            head.trace.request_id, problem.substr(0, kLongestProblem));
}

void FailureLog::write_left_out(const Request& head, const std::string& parts) {
  constexpr size_t kMostRemembered = 256;
  {
    const std::scoped_lock lock(mutex_);
    if (left_out_.size() == kMostRemembered) left_out_.clear();
    if (!left_out_.insert(parts).second) return;
  }
  if (!admit(refusals_)) return;
  log_.warn("request.left_out route={:?} request_id={:?} parts={:?}", head.method + " " + head.path,
            head.trace.request_id, parts);
}

void FailureLog::report_skipped() {
  const std::scoped_lock lock(mutex_);
  if (skipped_ == 0) return;
  log_.warn("{} more requests were refused or failed", std::exchange(skipped_, 0));
}

}  // namespace shoal::http
