#pragma once

#include <memory>
#include <string_view>

#include "base/memory_budget.h"
#include "runtime/engine/engine.h"
#include "server/service/monitoring_options.h"

namespace shoal::api {

struct ServiceOptions;

// What /metrics shows, under SGLang's names. Thread-safe. Times are in seconds, and each sequence
// counts as a request.
class Metrics {
 public:
  // `service` must outlive it.
  explicit Metrics(const ServiceOptions& service);
  ~Metrics();

  // `route` must come from a short list, and not from the client.
  void count_response(std::string_view route, int status);

  // These are quick enough to call from a request's sink.
  void count_start(int64_t group, double waited);
  void count_first_output(bool stream, int64_t prompt_tokens, const Output& output, double waited);
  // `gap` is the time since the sequence's last tokens, if it had any.
  void count_tokens(bool stream, int64_t tokens, std::optional<double> gap);
  void count_finish(bool stream, int64_t prompt_tokens, int64_t tokens, double took);
  void count_abort();

  // Prometheus's text format. The groups' series all come from the one status, so they add up.
  std::string scrape(const EngineStatus& status, const MemoryBudget& memory,
                     const TokenCache& token_cache) const;

 private:
  struct Series;
  std::unique_ptr<Series> series_;
};

}  // namespace shoal::api
