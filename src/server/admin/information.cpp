// The routes that answer at once.

#include <fmt/chrono.h>

#include "net/http/url.h"
#include "server/admin/admin_routes.h"
#include "server/service/adapter_list.h"
#include "server/service/metrics.h"
#include "server/service/weight_control.h"

namespace shoal::api {
namespace {

Json with_current_weights(const Service& service, Json info) {
  if (service.options.weights != nullptr)
    info["model_path"] = service.options.weights->model_path();
  info["weight_version"] = service.engine.weight_version();
  return info;
}

Json model_card(const Service& service) {
  return {{"id", service.options.model_name},
          {"object", "model"},
          {"created", service.started_at},
          {"owned_by", "sglang"},  // Clients detect the dialect by this.
          {"root", service.options.model_name},
          {"parent", nullptr},
          {"max_model_len", service.options.context_length},
          // For Anthropic's clients.
          {"type", "model"},
          {"display_name", service.options.model_name},
          {"created_at", fmt::format("{:%FT%TZ}", std::chrono::sys_seconds(
                                                      std::chrono::seconds(service.started_at)))}};
}

}  // namespace

Json model_cards(const Service& service) {
  Json cards = Json::array({model_card(service)});
  if (service.options.adapters == nullptr) return cards;
  for (const auto& adapter : service.options.adapters->named()) {
    cards.emplace_back(model_card(service))
        .update(Json{{"id", adapter->name},
                     {"display_name", adapter->name},
                     {"root", adapter->path},
                     {"parent", service.options.model_name}});
  }
  return cards;
}

http::Piece list_models(const Service& service, const Field& /*body*/) {
  return json_piece({{"object", "list"}, {"data", model_cards(service)}});
}

http::Piece model_info(const Service& service, const Field& /*body*/) {
  return json_piece(with_current_weights(service, service.options.model_info));
}

http::Piece server_info(const Service& service, const Field& /*body*/) {
  const EngineStatus status = service.engine.status();
  Json info = with_current_weights(service, service.options.server_info);
  const int64_t page_size = service.options.page_size;
  const Json fixed = info.at("internal_states").at(0);
  Json& states = info.at("internal_states") = Json::array();
  for (const auto& [load, recent, halved_steps] : status.groups) {
    states.emplace_back(fixed).update(Json{{"last_gen_throughput", recent.generated_per_second},
                                           {"num_running_reqs", load.running},
                                           {"num_waiting_reqs", load.waiting},
                                           {"num_used_tokens", load.held_pages * page_size},
                                           {"num_cached_tokens", load.cached_pages * page_size}});
    if (load.slots > 0) {
      states.back().update(Json{{"num_state_slots", load.slots},
                                {"num_used_state_slots", load.held_slots},
                                {"num_state_checkpoints", load.checkpoints},
                                {"num_cached_state_checkpoints", load.evictable_checkpoints}});
    }
    if (load.drafts.steps > 0)
      states.back()["avg_spec_accept_length"] = load.drafts.tokens_per_step();
  }
  return json_piece(info);
}

http::Piece get_load(const Service& service, const Field& /*body*/) {
  const EngineStatus status = service.engine.status();
  Json loads = Json::array();
  for (const GroupStatus& group : status.groups) {
    loads.push_back({{"dp_rank", loads.size()},
                     {"num_reqs", group.load.running + group.load.waiting},
                     {"num_waiting_reqs", group.load.waiting},
                     {"num_tokens", group.load.held_pages * service.options.page_size +
                                        group.load.waiting_tokens},
                     {"num_pending_tokens", group.load.waiting_tokens}});
  }
  return json_piece(loads);
}

http::Piece list_loads(const Service& service, std::string_view target) {
  if (http::query_value(target, "format").value_or("json") != "json") {
    throw invalid("/v1/loads has no format but json", "scrape /metrics for Prometheus's");
  }
  const std::optional<std::string> asked = http::query_value(target, "dp_rank");
  const ServiceOptions& options = service.options;
  const EngineStatus status = service.engine.status();
  Json loads = Json::array();
  for (int64_t rank = 0; rank < std::ssize(status.groups); ++rank) {
    if (asked && *asked != std::to_string(rank)) continue;
    const auto& [load, recent, halved_steps] = status.groups[rank];
    const int64_t used = load.held_pages * options.page_size;
    loads.push_back({{"dp_rank", rank},
                     {"num_running_reqs", load.running},
                     {"num_waiting_reqs", load.waiting},
                     {"num_total_reqs", load.running + load.waiting},
                     {"num_waiting_uncached_tokens", load.waiting_tokens},
                     {"num_used_tokens", used},
                     {"num_total_tokens", used + load.waiting_tokens},
                     {"max_total_num_tokens", options.kv_tokens},
                     {"max_running_requests", options.server_info.at("max_running_requests")},
                     {"token_usage", load.fullest_usage()},
                     {"gen_throughput", load.running > 0 ? recent.generated_per_second : 0},
                     {"cache_hit_rate", recent.cache_hit_rate}});
  }
  if (loads.empty()) {
    throw invalid(fmt::format("there is no dp_rank {:.20}", *asked),
                  fmt::format("use 0 to {}", status.groups.size() - 1));
  }
  return json_piece({{"version", options.server_info.at("version")},
                     {"process_start_time", service.started_at},
                     {"loads", std::move(loads)}});
}

http::Piece metrics(const Service& service, const Field& /*body*/) {
  if (!service.metrics) {
    throw Error(ErrorKind::kNotFound, "metrics are off", "start the server with --enable-metrics");
  }
  return {.content_type = "text/plain; version=0.0.4; charset=utf-8",
          .bytes = service.metrics->scrape(service.engine.status(), service.memory,
                                           *service.token_cache)};
}

http::Piece flush_cache(const Service& service, const Field& /*body*/) {
  const bool flushed = service.engine.flush_cache();
  if (flushed) service.token_cache->clear();
  return {.status = flushed ? 200 : 400,
          .content_type = "text/plain; charset=utf-8",
          .bytes = flushed ? "Cache flushed.\n"
                           : "The cache was not flushed, because requests are running or waiting. "
                             "Try again when they have finished.\n"};
}

http::Piece abort_request(const Service& service, const Field& body) {
  const bool all = body["abort_all"].flag(false);
  service.engine.abort(all ? std::nullopt : std::optional(body["rid"].text()), kAbortedOnRequest);
  return {};
}

}  // namespace shoal::api
