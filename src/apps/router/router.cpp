#include "apps/router/router.h"

#include <fmt/ranges.h>

#include "apps/router/broadcast.h"
#include "apps/router/relay.h"
#include "apps/router/request_body.h"
#include "apps/router/stored_responses.h"
#include "apps/router/worker_routes.h"
#include "net/http/error_forms.h"
#include "request/endpoints.h"

namespace shoal::router {
namespace {

using http::Access;

enum class Way {
  kGenerate,
  kAnyWorker,
  kEveryWorker,
  kEveryModel,
  kPool,
  kReadiness,
  kLiveness,
  kMetrics
};

struct Route {
  std::string_view path;  // A last * stands for any text.
  Way way;
  Access access = Access::kUser;
  std::string_view method;  // Empty if the router takes any.
  http::Piece (*on_pool)(WorkerPool&, const http::Request&) = nullptr;

  bool has(std::string_view asked) const {
    if (asked.ends_with('/')) asked.remove_suffix(1);
    return path.ends_with('*') ? asked.starts_with(path.substr(0, path.size() - 1)) : asked == path;
  }
};

constexpr auto kGeneratingRoutes = [] {
  std::array<Route, kEndpointPaths.size()> routes{};
  std::ranges::transform(kEndpointPaths, routes.begin(),
                         [](std::string_view path) { return Route{path, Way::kGenerate}; });
  return routes;
}();

constexpr Route kRoutes[] = {
    {"/v1/*", Way::kAnyWorker},
    {"/model_info", Way::kAnyWorker},
    {"/get_model_info", Way::kAnyWorker},
    {"/server_info", Way::kAnyWorker},
    {"/get_server_info", Way::kAnyWorker},
    {"/tokenize", Way::kAnyWorker},
    {"/detokenize", Way::kAnyWorker},
    {"/parse_function_call", Way::kAnyWorker},
    {"/separate_reasoning", Way::kAnyWorker},
    {"/flush_cache", Way::kEveryWorker, Access::kAdmin},
    {"/abort_request", Way::kEveryWorker, Access::kAdmin},
    {"/update_weights_from_disk", Way::kEveryModel, Access::kAdmin},
    {"/pause_generation", Way::kEveryModel, Access::kAdmin},
    {"/continue_generation", Way::kEveryModel, Access::kAdmin},
    {"/release_memory_occupation", Way::kEveryModel, Access::kAdmin},
    {"/resume_memory_occupation", Way::kEveryModel, Access::kAdmin},
    {"/load_lora_adapter", Way::kEveryModel, Access::kAdmin},
    {"/unload_lora_adapter", Way::kEveryModel, Access::kAdmin},
    {"/health", Way::kReadiness, Access::kAnyone},
    {"/health_generate", Way::kReadiness, Access::kAnyone},
    {"/ready", Way::kReadiness, Access::kAnyone},
    {"/readiness", Way::kReadiness, Access::kAnyone},
    {"/liveness", Way::kLiveness, Access::kAnyone},
    {"/metrics", Way::kMetrics, Access::kAnyone},
    {"/workers", Way::kPool, Access::kAdmin, "GET", list_workers},
    {"/workers", Way::kPool, Access::kAdmin, "POST", add_worker},
    {"/workers/*", Way::kPool, Access::kAdmin, "GET", show_worker},
    {"/workers/*", Way::kPool, Access::kAdmin, "DELETE", remove_worker},
    {"/list_workers", Way::kPool, Access::kAdmin, "GET", list_worker_urls},
    {"/add_worker", Way::kPool, Access::kAdmin, "POST", add_worker_url},
    {"/remove_worker", Way::kPool, Access::kAdmin, "POST", remove_worker_url},
};

ReplyPtr ready(http::Piece piece) { return std::make_unique<http::ReadyReply>(std::move(piece)); }

const Route* find_route(const http::Request& request) {
  for (const Route& route : kGeneratingRoutes) {
    if (route.has(request.path)) return &route;
  }
  const auto* found = std::ranges::find_if(kRoutes, [&](const Route& route) {
    return route.has(request.path) && (route.method.empty() || route.method == request.method);
  });
  return found == std::end(kRoutes) ? nullptr : found;
}

http::Piece no_route(const http::Request& request) {
  std::vector<std::string_view> methods;
  for (const Route& route : kRoutes) {
    if (route.has(request.path)) methods.push_back(route.method);
  }
  if (methods.empty()) {
    return http::error_piece({ErrorKind::kNotFound,
                              fmt::format("the router has no route {:.200}", request.path),
                              "end an OpenAI client's base URL with /v1, or call a worker itself"});
  }
  return http::error_piece(
      invalid(fmt::format("{:.200} does not take {:.20}", request.path, request.method),
              fmt::format("use {}", fmt::join(methods, " or "))),
      405);
}

}  // namespace

Router::Router(Options options, MemoryBudget& memory, spdlog::logger& log)
    : context_(std::move(options), memory, log),
      health_checks_(context_.options, context_.pool, context_.network) {}

ReplyPtr Router::handle(const http::Request& request, http::Wake wake) {
  try {
    return dispatch(request, std::move(wake));
  } catch (const Error& error) {
    return ready(error_piece(http::error_form_of(request.path), error));
  }
}

Access Router::access(const http::Request& head) const {
  const Route* route = find_route(head);
  return route != nullptr ? route->access : Access::kUser;
}

http::Piece Router::refuse(const http::Request& head, const Error& error, int status) {
  return error_piece(http::error_form_of(head.path), error, status);
}

void Router::require_open() const {
  if (closed_) throw Error(ErrorKind::kUnavailable, "the router is shutting down");
}

ReplyPtr Router::dispatch(const http::Request& request, http::Wake wake) {
  const Route* route = find_route(request);
  if (route == nullptr) return ready(no_route(request));
  const http::Keys& keys = context_.options.keys;
  if (route->way == Way::kPool && request.method != "GET" && !request.is_local &&
      keys.user.empty() && keys.admin.empty()) {
    return ready(http::error_piece(
        invalid("changing the workers from another machine needs a key, and the router has none",
                "start it with --admin-api-key, or call it from its own machine"),
        403));
  }
  const std::vector<Role> roles = context_.options.roles();
  switch (route->way) {
    case Way::kGenerate:
    case Way::kAnyWorker: {
      require_open();
      const bool generates = route->way == Way::kGenerate;
      Journey journey{route->path, generates ? roles : std::vector{roles.back()},
                      JsonOutline::of(*request.body)};
      const auto ids = generates && journey.outline ? ids_of(*journey.outline)
                                                    : std::vector<http::LiveIds::Id>();
      const std::optional<std::string> stored = stored_response_of(request, journey.outline);
      return live_ids_.hold_while(ids, [&] {
        return stored
                   ? relay_to_store(context_, request, *stored, std::move(journey), std::move(wake))
                   : relay(context_, request, std::move(journey), std::move(wake));
      });
    }
    case Way::kEveryWorker:
      if (route->path == "/flush_cache") context_.pool.forget_prefixes();
      if (route->path == "/abort_request") context_.aborts.note(*request.body);
      return broadcast(context_, request, wake);
    case Way::kEveryModel:
      if (const std::optional<Error> refusal = keys.weight_refusal())
        return ready(http::error_piece(*refusal, 403));
      if (route->path == "/update_weights_from_disk" || route->path == "/release_memory_occupation")
        context_.pool.forget_prefixes();
      return change_models(context_, request, wake);
    case Way::kPool:
      return ready(route->on_pool(context_.pool, request));
    case Way::kMetrics:
      return ready({200, "text/plain; version=0.0.4; charset=utf-8",
                    context_.metrics.scrape(context_.pool.workers(), context_.memory)});
    case Way::kReadiness:
      require_open();
      for (const Role role : roles) context_.pool.require(role);
      break;
    case Way::kLiveness:
      break;
  }
  return ready({});
}

}  // namespace shoal::router
