#pragma once

#include <spdlog/logger.h>

#include <filesystem>

#include "bench/host/child.h"
#include "bench/host/stand_in.h"
#include "net/http/server.h"
#include "server/app/routes.h"
#include "server/service/service.h"

namespace shoal::bench {

// Node 0's process as `shoal serve --enable-metrics` has it, for a stand-in's ranks.
class HostServer {
 public:
  // `ranks` is told the leader's port. `folder` has the tokenizer and the chat template.
  HostServer(const StandIn& model, std::filesystem::path folder, const Child& ranks);

  uint16_t port() const { return http_->port(); }
  void use_style(api::StreamStyle style);  // For the requests that come later.
  const api::Service& service(api::StreamStyle style) const { return services_.at(style); }
  int64_t generated_tokens() const;
  void await_requests(int64_t count) const;  // Until exactly so many are running.

 private:
  const StandIn& model_;
  std::filesystem::path folder_;
  spdlog::logger log_;
  MemoryBudget memory_;
  std::optional<cluster::Leader> leader_;
  std::deque<cluster::RemoteGroup> groups_;
  std::optional<Engine> engine_;
  std::map<api::StreamStyle, api::Service> services_;
  api::Api routes_;
  std::optional<http::Server> http_;
};

// `shoal router` in front of the port that the parent names. It answers with its own.
void run_router(const Line& parent);

}  // namespace shoal::bench
