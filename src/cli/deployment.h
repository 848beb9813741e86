#pragma once

#include "api/service.h"
#include "cli/commands.h"
#include "runner/runner.h"

namespace shoal {

// A loaded model with its engine running: everything that start-up builds.
class Deployment {
 public:
  using Phase = std::function<void(const std::string& doing)>;

  // Checks what is cheap before what is slow: the flags, the plan and the tokenizer come before
  // any weight is downloaded or read.
  Deployment(const Invocation& call, uint16_t port, const Phase& phase);

  const api::Service& service() const { return *service_; }
  Engine& engine() { return *engine_; }
  Clock::duration step_limit() const { return step_limit_; }

 private:
  std::unique_ptr<Device> device_;
  SingleRank comm_;
  std::optional<Runner> runner_;
  std::optional<Engine> engine_;
  std::optional<api::Service> service_;
  Clock::duration step_limit_{};
};

}  // namespace shoal
