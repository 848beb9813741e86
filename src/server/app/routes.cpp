#include "server/app/routes.h"

#include <algorithm>
#include <utility>

#include "base/ascii.h"
#include "base/split.h"
#include "base/trim.h"
#include "net/http/error_forms.h"
#include "request/endpoints.h"
#include "server/admin/admin_routes.h"
#include "server/dialects/anthropic/messages.h"
#include "server/dialects/native/generate.h"
#include "server/dialects/native/text_routes.h"
#include "server/dialects/openai_chat/chat_completions.h"
#include "server/dialects/openai_completions/completions.h"
#include "server/dialects/openai_responses/responses.h"
#include "server/generation/grammar_wait.h"
#include "server/generation/journal.h"
#include "server/service/metrics.h"

namespace shoal::api {
namespace {

using http::Access;
using AnswerAtOnce = http::Piece (*)(const Service&, const Field&);
using Start = ReplyPtr (*)(const Service&, const Field&, http::Wake);
using OnText = ReplyPtr (*)(const Service&, const Field&, MemoryClaim);
using Count = http::Piece (*)(const Service&, const Field&, MemoryClaim&);

struct Route {
  std::string_view path;
  std::string_view methods;
  AnswerAtOnce answer = nullptr;
  Start start = nullptr;
  Access access = Access::kUser;
  const Dialect* dialect = nullptr;  // Of a route that generates.
  OnText on_text = nullptr;
  http::Piece (*on_query)(const Service&, std::string_view target) = nullptr;
  Count count = nullptr;  // In place of generating.
  bool changes_model = false;

  bool takes(std::string_view method) const {
    return std::ranges::any_of(split(methods, ','),
                               [&](std::string_view each) { return trimmed(each) == method; });
  }

  bool takes_new_work() const {
    return dialect != nullptr || start != nullptr || path.starts_with("/health") ||
           path == "/ready";
  }
};

constexpr Route generating(Endpoint endpoint, std::string_view methods, const Dialect& dialect) {
  return {path_of(endpoint), methods, nullptr, nullptr, Access::kUser, &dialect};
}

constexpr Route counting(std::string_view path, const Dialect& dialect, Count count) {
  return {path, "POST", nullptr, nullptr, Access::kUser, &dialect, nullptr, nullptr, count};
}

constexpr Route on_text(std::string_view path, OnText work) {
  return {path, "POST", nullptr, nullptr, Access::kUser, nullptr, work};
}

constexpr Route changing_model(std::string_view path, std::string_view methods, Start start) {
  return {.path = path,
          .methods = methods,
          .start = start,
          .access = Access::kAdmin,
          .changes_model = true};
}

// From the engine's state, so it waits for no step.
http::Piece health(const Service& service, const Field& /*body*/) {
  if (const std::optional<Error> fault = service.engine.check_health()) {
    throw Error(ErrorKind::kUnavailable, fault->what(), fault->remedy());
  }
  return {};
}

constexpr int64_t kUsualBodyCopies = 4;
constexpr std::chrono::seconds kLargeBodyPatience{10};  // For others to finish parsing.
constexpr std::string_view kModelPrefix = "/v1/models/";
constexpr std::string_view kResponsePrefix = "/v1/responses/";
constexpr std::array kRoutes{
    generating(Endpoint::kGenerate, "POST, PUT", kNative),
    generating(Endpoint::kCompletions, "POST", kOpenAiCompletions),
    generating(Endpoint::kChat, "POST", kOpenAiChat),
    generating(Endpoint::kMessages, "POST", kAnthropicMessages),
    generating(Endpoint::kResponses, "POST", kOpenAiResponses),
    counting("/v1/messages/count_tokens", kAnthropicMessages, count_message_tokens),
    counting("/v1/responses/input_tokens", kOpenAiResponses, count_input_tokens),
    Route{"/ready", "GET, HEAD", health, nullptr, Access::kAnyone},
    Route{"/v1/models", "GET, HEAD", list_models},
    Route{"/health", "GET, HEAD", health, nullptr, Access::kAnyone},
    Route{"/health_generate", "GET, HEAD", health, nullptr, Access::kAnyone},
    Route{"/metrics", "GET, HEAD", metrics, nullptr, Access::kAnyone},
    Route{"/model_info", "GET, HEAD", model_info},
    Route{"/get_model_info", "GET, HEAD", model_info},
    Route{"/server_info", "GET, HEAD", server_info},
    Route{"/get_server_info", "GET, HEAD", server_info},
    Route{"/get_load", "GET, HEAD", get_load},
    Route{.path = "/v1/loads", .methods = "GET, HEAD", .on_query = list_loads},
    Route{"/flush_cache", "GET, POST", flush_cache, nullptr, Access::kAdmin},
    Route{"/abort_request", "POST", abort_request, nullptr, Access::kAdmin},
    Route{"/start_expert_distribution_record", "GET, POST", nullptr, start_expert_record,
          Access::kAdmin},
    Route{"/stop_expert_distribution_record", "GET, POST", nullptr, stop_expert_record,
          Access::kAdmin},
    Route{"/dump_expert_distribution_record", "GET, POST", nullptr, dump_expert_record,
          Access::kAdmin},
    Route{"/start_profile", "GET, POST", nullptr, start_profile, Access::kAdmin},
    Route{"/stop_profile", "GET, POST", nullptr, stop_profile, Access::kAdmin},
    changing_model("/update_weights_from_disk", "POST", update_weights),
    changing_model("/pause_generation", "POST", pause_generation),
    changing_model("/continue_generation", "POST", continue_generation),
    changing_model("/release_memory_occupation", "GET, POST", release_memory),
    changing_model("/resume_memory_occupation", "GET, POST", resume_memory),
    changing_model("/load_lora_adapter", "POST", load_adapter),
    changing_model("/unload_lora_adapter", "POST", unload_adapter),
    on_text("/tokenize", tokenize),
    on_text("/v1/tokenize", tokenize),
    on_text("/detokenize", detokenize),
    on_text("/v1/detokenize", detokenize),
    on_text("/parse_function_call", parse_function_call),
    on_text("/separate_reasoning", separate_reasoning),
};

const Route* find_route(std::string_view path) {
  if (path.ends_with('/')) path.remove_suffix(1);
  const auto* route = std::ranges::find(kRoutes, path, &Route::path);
  return route == kRoutes.end() ? nullptr : route;
}

Error no_route(std::string_view path) {
  constexpr std::string_view kVersion = "/v1";
  if (path.starts_with("/update_weights_from_")) {
    return {ErrorKind::kNotFound, fmt::format("there is no route {:.200}", path),
            "save the weights, and call /update_weights_from_disk"};
  }
  const bool has_one_too_many =
      path.starts_with("/v1/v1/") && find_route(path.substr(kVersion.size()));
  return {ErrorKind::kNotFound, fmt::format("there is no route {:.200}", path),
          has_one_too_many ? "take /v1 off the end of the client's base URL"
          : find_route(fmt::format("{}{}", kVersion, path)) ? "end the client's base URL with /v1"
                                                            : ""};
}

// Counts a response when its status is known, which may be long after its request.
class CountedReply final : public http::Reply {
 public:
  CountedReply(ReplyPtr reply, Metrics& metrics, std::string_view route)
      : reply_(std::move(reply)), metrics_(metrics), route_(route) {}

  std::optional<http::Piece> next() override {
    std::optional<http::Piece> piece = reply_->next();
    if (piece && !std::exchange(counted_, true)) metrics_.count_response(route_, piece->status);
    return piece;
  }

 private:
  ReplyPtr reply_;
  Metrics& metrics_;
  std::string_view route_;
  bool counted_ = false;
};

ReplyPtr ready(http::Piece piece) { return std::make_unique<http::ReadyReply>(std::move(piece)); }

http::Piece refusal_of(const http::Request& request, const Error& error,
                       std::optional<int> status = {}) {
  return error_piece(http::error_form_of(request.path), error, status);
}

MemoryClaim claim_for_parsing(const Service& service, const Route& route, std::string_view body) {
  const int64_t copies = route.dialect != nullptr ? route.dialect->body_copies : kUsualBodyCopies;
  MemoryClaim claim(service.memory);
  claim.resize(copies * http::parsed_bytes(body), "reading the request body",
               body.size() > http::kLargeBodyBytes ? kLargeBodyPatience : std::chrono::seconds(0));
  return claim;
}

Json body_of(const http::Request& request, std::string_view body) {
  if (body.empty()) return Json::object();
  if (request.path.starts_with("/v1/") && !request.content_type.empty() &&
      lower_case(request.content_type).find("json") == std::string::npos) {
    throw invalid(fmt::format("Content-Type is {:.80}", request.content_type),
                  "send Content-Type: application/json");
  }
  return parse_body(body);
}

ReplyPtr generate(const Service& service, const Route& route, const http::Request& request,
                  http::LiveIds& live_ids, http::Wake wake) {
  const JournalRequest asked(request);
  MemoryClaim memory = claim_for_parsing(service, route, asked.body);
  std::optional<Journal> journal;
  if (!asked.records.empty()) journal.emplace(service, asked.records);
  Origin origin = journal
                      ? journal->origin()
                      : Origin{{service.fresh_salt()}, unix_seconds(), service.options.model_name};
  ParsedRequest parsed = route.dialect->parse(service, Field(body_of(request, asked.body)), origin);
  parsed.generation.request_id = request.trace.request_id;
  return live_ids.hold_while(parsed.ids, [&] {
    PreparedRequest prepared = prepare(service, std::move(parsed.generation), std::move(memory));
    prepared.origin = std::move(origin);
    prepared.is_routed = asked.is_wanted;
    if (journal) std::move(*journal).resume(prepared, *parsed.writer);
    return generate_when_compiled(service, std::move(prepared), parsed.writer, std::move(wake));
  });
}

http::Piece one_model(const Service& service, std::string_view name) {
  for (const Json& card : model_cards(service)) {
    const std::string id = card.at("id");
    const bool is_adapter = !card.at("parent").is_null();
    if (name == id || (is_adapter && name == service.options.model_name + ":" + id))
      return json_piece(card);
  }
  throw Error(ErrorKind::kNotFound, fmt::format("the model {:.200} does not exist", name),
              "this server has " + service.options.model_name, "model");
}

}  // namespace

void Api::open(const Service& service) {
  const std::scoped_lock lock(mutex_);
  service_ = &service;
  open_ = true;
}

void Api::close(std::string phase) {
  const std::scoped_lock lock(mutex_);
  open_ = false;
  phase_ = std::move(phase);
}

const Service& Api::ready_service(bool for_new_work) const {
  const std::scoped_lock lock(mutex_);
  if (service_ == nullptr || (for_new_work && !open_)) {
    throw Error(ErrorKind::kUnavailable, "the server is " + phase_);
  }
  return *service_;
}

Metrics* Api::current_metrics() const {
  const std::scoped_lock lock(mutex_);
  return service_ != nullptr ? service_->metrics.get() : nullptr;
}

Access Api::access(const http::Request& head) const {
  const Route* route = find_route(head.path);
  return route != nullptr ? route->access : Access::kUser;
}

ReplyPtr Api::handle(const http::Request& request, http::Wake wake) {
  const Route* route = find_route(request.path);
  ReplyPtr reply;
  try {
    try {
      reply = dispatch(request, wake);
    } catch (const BudgetSpent&) {  // What is only kept for later gives way to a request.
      if (!ready_service(false).give_back_memory()) throw;
      reply = dispatch(request, std::move(wake));
    }
  } catch (const Error& error) {
    reply = ready(refusal_of(request, error));
  } catch (const std::exception& error) {
    reply = ready(refusal_of(request, failure(fmt::format("internal error: {}", error.what()))));
  }
  Metrics* counts = current_metrics();
  if (counts == nullptr) return reply;
  return std::make_unique<CountedReply>(std::move(reply), *counts, route ? route->path : "other");
}

http::Piece Api::refuse(const http::Request& head, const Error& error, int status) {
  const Route* route = find_route(head.path);
  if (Metrics* counts = current_metrics())
    counts->count_response(route ? route->path : "other", status);
  return refusal_of(head, error, status);
}

ReplyPtr Api::dispatch(const http::Request& request, http::Wake wake) const {
  const std::string_view path = request.path;
  if (path.starts_with(kModelPrefix) && path != kModelPrefix && request.method == "GET") {
    return ready(one_model(ready_service(false), path.substr(kModelPrefix.size())));
  }
  const Route* route = find_route(path);
  if (route == nullptr && path.starts_with(kResponsePrefix)) {
    return ready(
        stored_response(ready_service(false), request, path.substr(kResponsePrefix.size())));
  }
  if (route == nullptr) throw no_route(path);
  if (!route->takes(request.method)) {
    return ready(refusal_of(request,
                            invalid(fmt::format("{} does not take {}", path, request.method),
                                    fmt::format("use {}", route->methods)),
                            405));
  }
  const Service& service = ready_service(route->takes_new_work());
  if (route->changes_model && service.options.weight_refusal)
    return ready(refusal_of(request, *service.options.weight_refusal, 403));
  if (route->dialect != nullptr && route->count == nullptr)
    return generate(service, *route, request, live_ids_, std::move(wake));
  MemoryClaim memory = claim_for_parsing(service, *route, *request.body);
  if (route->on_query != nullptr) return ready(route->on_query(service, request.target));
  const Json body = body_of(request, *request.body);
  if (route->count != nullptr) return ready(route->count(service, Field(body), memory));
  if (route->on_text != nullptr) return route->on_text(service, Field(body), std::move(memory));
  if (route->start != nullptr) return route->start(service, Field(body), std::move(wake));
  return ready(route->answer(service, Field(body)));
}

}  // namespace shoal::api
