// `shoal serve`, and what it does on node 0.

#include <spdlog/logger.h>

#include "base/log.h"
#include "base/machine.h"
#include "base/stop_signals.h"
#include "cluster/launch/numa_layout.h"
#include "cluster/launch/secret.h"
#include "net/http/server.h"
#include "server/app/commands.h"
#include "server/app/deployment.h"
#include "server/app/follower.h"
#include "server/app/launch_check.h"
#include "server/app/routes.h"

namespace shoal {
namespace {

using namespace std::chrono_literals;

constexpr auto kGoodbyeTime = 3s;  // For last replies to be read, and the running step to end.

// A step or a load cannot be interrupted, so its threads and memory are left to the kernel.
[[noreturn]] void die(LeadNode* lead, const Error& error) {
  exit_at_once(report(lead != nullptr ? lead->fail(error) : error));
}

int passed_on_signal(const LeadNode* lead) {
  return lead != nullptr ? lead->passed_on_signal() : 0;
}

// Runs a part of start-up, which a signal or another rank's fault may end at any moment.
void interruptibly(const StopSignals& signals, LeadNode* lead, api::Api& routes,
                   const std::function<void()>& work) {
  const std::jthread interrupter([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      if (const int signal = std::max(signals.poll(), passed_on_signal(lead))) {
        if (lead != nullptr) lead->stop();
        exit_at_once(StopSignals::exit_code(signal));
      }
      if (lead == nullptr) continue;
      if (const std::optional<Error> fault = lead->watch()) die(lead, *fault);
      routes.close(lead->leader().phase());
    }
  });
  work();
}

Error overdue(const EngineStatus& status) {
  return failure(
      fmt::format("a step with up to {} requests has run for {:.3g} s", status.load.running,
                  std::chrono::duration<double>(status.step_age).count()),
      "if the machine is only slow, raise --watchdog-timeout or lower --chunked-prefill-size");
}

// Returns when the server should stop: on a fault, on SIGINT, or once SIGTERM's drain is over.
void watch(const Invocation& call, Deployment& deployment, LeadNode* lead, api::Api& routes,
           const http::Server& server, const StopSignals& signals) {
  Engine& engine = deployment.engine();
  for (bool draining = false, signalled = false;;) {
    const int signal = signals.poll();
    if (const auto fault = lead != nullptr ? lead->watch() : std::nullopt) engine.fail(*fault);
    const EngineStatus status = engine.status();
    const int64_t requests = status.load.running + status.load.waiting;
    if (status.fault || signal == SIGINT || (signal == SIGTERM && signalled)) return;
    if (passed_on_signal(lead) == SIGINT) return;
    if (draining && requests == 0 && server.open_replies() == 0) return;
    if (draining && status.holds_steps) return;  // Its requests would wait for ever.
    signalled |= signal == SIGTERM;
    if (!draining && (signalled || passed_on_signal(lead) == SIGTERM)) {
      draining = true;
      routes.close("shutting down");
      if (lead != nullptr) lead->leader().announce("shutting down");
      call.log.info("finishing {} requests before stopping; signal again to stop now", requests);
    }
    if (status.step_age <= deployment.step_limit()) continue;
    if (lead != nullptr) {
      const int64_t ranks = call.options.plan.layout.replica_ranks();
      lead->leader().blame(status.oldest_step_replica * ranks, ranks, overdue(status));
    } else {
      engine.fail(overdue(status));
    }
  }
}

// `own` is the call's options, which get a layout if they have none.
void run_leader(const Invocation& call, Options& own, const ServerOptions& options) {
  const Clock::time_point started = Clock::now();
  const StopSignals signals;
  raise_descriptor_limit();

  // The port opens before anything loads, so that probes learn the phase. It is declared last of
  // these, and so closes first, because its replies use the others.
  MemoryBudget memory(call.options.request_memory_bytes);
  std::unique_ptr<LeadNode> lead;
  std::optional<Deployment> deployment;
  api::Api routes;
  const http::Server server(options.http, routes, memory, call.log);
  ModelConfig model;
  routes.close("planning");
  interruptibly(signals, nullptr, routes, [&] {
    model = model_to_serve(call);
    take_numa_layout(call, own, &model);
    if (call.options.plan.layout.world_size() > 1)
      lead = std::make_unique<LeadNode>(call, server.port());
  });
  try {
    interruptibly(signals, lead.get(), routes, [&] {
      deployment.emplace(call, options, model, lead.get(), server.port(), memory,
                         [&](const std::string& doing) { routes.close(doing); });
    });
  } catch (const Error& error) {
    die(lead.get(), error);
  }
  if (lead) lead->leader().announce(cluster::kServing);
  routes.open(deployment->service());
  call.log.info("The server is fired up and ready to roll at {} after {:.1f} s",
                server.url().text(), std::chrono::duration<double>(Clock::now() - started).count());

  watch(call, *deployment, lead.get(), routes, server, signals);

  Engine& engine = deployment->engine();
  routes.close("shutting down");
  engine.abort(std::nullopt, api::kAbortedForShutdown);
  const Clock::time_point deadline = Clock::now() + kGoodbyeTime;
  const std::optional<Error> fault = engine.status().fault;
  const auto computing = [&] { return !fault && engine.status().load.steps_in_flight > 0; };
  while ((server.open_replies() > 0 || computing()) && Clock::now() < deadline) signals.poll();

  if (fault) die(lead.get(), *fault);
  if (lead) lead->stop();
  if (computing()) exit_at_once(0);
}

}  // namespace

CommandBody serve_command(FlagTable& flags) {
  auto& options = flags.keep<Options>();
  auto& server = flags.keep<ServerOptions>();
  declare_serve_flags(flags, options, server);
  flags.defer_refusals();
  return [&] {
    spdlog::logger log = stderr_log(options.log_level, /*with_times=*/true);
    for (const std::string& note : flags.notes()) log.info("{}", note);
    const Invocation asked{flags, options, flags.environment(), log};
    // With a flag refused, the model's faults are told too. After a typo, nothing is fetched.
    if (!flags.refusals().empty() && flags.is_understood()) model_to_serve(asked);
    flags.refusals().throw_if_any();
    const Invocation call = with_secret(asked, server.http.keys);
    if (options.cluster.node > 0) return run_follower(call, server);
    run_leader(call, options, server);
  };
}

}  // namespace shoal
