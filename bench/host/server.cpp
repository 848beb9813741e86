#include "bench/host/server.h"

#include "apps/router/router.h"
#include "base/arithmetic.h"
#include "base/log.h"
#include "base/thread_name.h"
#include "bench/host/thread_times.h"

namespace shoal::bench {
namespace {

constexpr int64_t kPageSize = 64;
constexpr int64_t kRequestMemoryBytes = 4 * kGiB;
constexpr std::chrono::seconds kLongestWait{60};

}  // namespace

HostServer::HostServer(const StandIn& model, std::filesystem::path folder, const Child& ranks)
    : model_(model),
      folder_(std::move(folder)),
      log_(stderr_log("warn", false)),
      memory_(kRequestMemoryBytes) {
  // A thread that takes no name of its own keeps that of the thread that started it.
  name_thread("control");
  cluster::LeaderOptions cluster;
  cluster.address = {"127.0.0.1", 0};
  cluster.rules = model.rules;
  cluster.ranks = model.groups;
  leader_.emplace(cluster, log_);
  ranks.ask(leader_->port());
  leader_->await_ranks();
  std::vector<Executor*> executors(model.groups);
  for (int64_t rank = 0; rank < model.groups; ++rank)
    executors[rank] = &groups_.emplace_back(*leader_, rank, 1);

  name_thread("engine");
  const cluster::StepBounds& bounds = model.bounds;
  EngineOptions options;
  options.scheduler = {.pages = bounds.request_indices * bounds.longest_request / kPageSize,
                       .page_size = kPageSize,
                       .max_running = bounds.request_indices,
                       .prefill_tokens = bounds.tokens - bounds.request_indices};
  options.vocab = bounds.vocab;
  options.longest_request = bounds.longest_request;
  options.max_waiting = INT32_MAX;
  options.replica_groups = model.groups;
  options.balance = GroupPolicy::kFewestRequests;
  engine_.emplace(options, executors, log_);

  name_thread("http worker");
  http_.emplace(http::ServerOptions(), routes_, memory_, log_);
  name_thread(kMeasuringThread);
}

void HostServer::use_style(api::StreamStyle style) {
  if (!services_.contains(style)) {
    api::ServiceOptions options;
    options.model_name = "a-publisher/a-stand-in";
    options.vocab = model_.bounds.vocab;
    options.context_length = options.kv_tokens = model_.bounds.longest_request;
    options.page_size = kPageSize;
    options.groups = model_.groups;
    options.stream_style = style;
    options.monitoring.metrics.emplace();
    services_.try_emplace(style, options, *engine_, Tokenizer::load(folder_),
                          ChatTemplate::load(folder_), memory_, log_);
  }
  routes_.open(services_.at(style));
}

int64_t HostServer::generated_tokens() const {
  int64_t tokens = 0;
  for (const GroupStatus& group : engine_->status().groups) tokens += group.load.generated_tokens;
  return tokens;
}

void HostServer::await_requests(int64_t count) const {
  for (const Clock::time_point deadline = Clock::now() + kLongestWait;;) {
    const EngineStatus status = engine_->status();
    if (status.fault) throw Error(*status.fault);
    if (status.load.running == count && status.load.waiting == 0) return;
    if (Clock::now() > deadline)
      throw failure(fmt::format("{} requests are running, not {}", status.load.running, count));
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

void run_router(const Line& parent) {
  router::Options options;
  options.workers = {{http::Url{"127.0.0.1", parent.receive().get<uint16_t>()}}};
  options.health.enabled = false;
  MemoryBudget memory(kRequestMemoryBytes);
  spdlog::logger log = stderr_log("warn", false);
  router::Router routes(options, memory, log);
  const http::Server server({}, routes, memory, log);
  parent.send(server.port());
  parent.receive();
}

}  // namespace shoal::bench
