#include <spdlog/logger.h>

#include <csignal>

#include "api/api.h"
#include "cli/deployment.h"
#include "cli/machine.h"
#include "http/server.h"

namespace shoal {
namespace {

using namespace std::chrono_literals;

constexpr auto kGoodbyeTime = 3s;  // For last replies to be read, and the running step to end.

// Takes over SIGINT and SIGTERM for this thread and all that it starts later.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&set_);
    sigaddset(&set_, SIGINT);
    sigaddset(&set_, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &set_, nullptr);
  }

  // Waits a moment. Returns the signal, or 0.
  int poll() const {
    const timespec moment{.tv_sec = 0, .tv_nsec = 50'000'000};
    return std::max(0, sigtimedwait(&set_, nullptr, &moment));
  }

 private:
  sigset_t set_{};
};

// Returns when the server should stop: on a fault, on SIGINT, or once SIGTERM's drain is over.
void watch(Deployment& deployment, api::Api& routes, const http::Server& server,
           const StopSignals& signals, spdlog::logger& log) {
  for (bool draining = false;;) {
    const int signal = signals.poll();
    const EngineStatus status = deployment.engine().status();
    const int64_t requests = status.load.running + status.load.waiting;
    if (status.fault || signal == SIGINT || (signal == SIGTERM && draining)) return;
    if (draining && requests == 0 && server.open_replies() == 0) return;
    if (signal == SIGTERM) {
      draining = true;
      routes.close("shutting down");
      log.info("finishing {} requests before stopping; signal again to stop now", requests);
    }
    if (status.step_age > deployment.step_limit()) {
      deployment.engine().fail(failure(
          fmt::format("a step with up to {} requests has run for {:.3g} s", status.load.running,
                      std::chrono::duration<double>(status.step_age).count()),
          "if the machine is only slow, raise --watchdog-timeout or lower --chunked-prefill-size"));
    }
  }
}

}  // namespace

void run_serve(const Invocation& call) {
  const Clock::time_point started = Clock::now();
  const ServerOptions& options = call.options.server;
  const StopSignals signals;
  raise_descriptor_limit();

  // The port opens first, so that probes learn the phase, and closes first, as replies use the
  // rest.
  std::optional<Deployment> deployment;
  api::Api routes(options.keys);
  const http::Server server(options.host, options.port, routes);
  {
    const std::jthread interrupter([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        if (const int signal = signals.poll()) std::_Exit(signal == SIGTERM ? 0 : 128 + signal);
      }
    });
    deployment.emplace(call, server.port(), [&](const std::string& doing) { routes.close(doing); });
  }
  routes.open(deployment->service());
  const bool is_ipv6 = options.host.find(':') != std::string::npos;
  call.log.info("The server is fired up and ready to roll at http://{}:{} after {:.1f} s",
                is_ipv6 ? "[" + options.host + "]" : options.host, server.port(),
                std::chrono::duration<double>(Clock::now() - started).count());

  watch(*deployment, routes, server, signals, call.log);

  Engine& engine = deployment->engine();
  routes.close("shutting down");
  engine.abort(std::nullopt, "the server is shutting down");
  const Clock::time_point deadline = Clock::now() + kGoodbyeTime;
  const auto computing = [&] { return engine.status().load.steps_in_flight > 0; };
  while ((server.open_replies() > 0 || computing()) && Clock::now() < deadline) signals.poll();

  // A step cannot be interrupted, so its threads and memory are left to the kernel.
  if (const std::optional<Error> fault = engine.status().fault) std::_Exit(report(*fault));
  if (computing()) std::_Exit(0);
}

}  // namespace shoal
