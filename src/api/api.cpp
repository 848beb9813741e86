#include "api/api.h"

#include <algorithm>
#include <cctype>

#include "api/errors.h"
#include "api/routes.h"

namespace shoal::api {
namespace {

using Answer = http::Piece (*)(const Service&, const Field&);
using Start = ReplyPtr (*)(const Service&, const Field&, http::Wake);

struct Route {
  std::string_view path;
  std::string_view methods;
  Answer answer = nullptr;
  Start start = nullptr;

  bool takes_new_work() const { return start != nullptr || path.starts_with("/health"); }
};

// From the engine's real progress, and never by running a request.
http::Piece health(const Service& service, const Field& /*body*/) {
  if (const std::optional<Error> fault = service.engine.status().fault) {
    throw Error(ErrorKind::kUnavailable, fault->what(), fault->remedy());
  }
  return {};
}

constexpr std::string_view kModelPrefix = "/v1/models/";
constexpr std::array kRoutes{
    Route{"/generate", "POST, PUT", nullptr, generate},
    Route{"/v1/completions", "POST", nullptr, completions},
    Route{"/v1/chat/completions", "POST", nullptr, chat_completions},
    Route{"/v1/models", "GET, HEAD", list_models},
    Route{"/health", "GET, HEAD", health},
    Route{"/health_generate", "GET, HEAD", health},
    Route{"/model_info", "GET, HEAD", model_info},
    Route{"/get_model_info", "GET, HEAD", model_info},
    Route{"/server_info", "GET, HEAD", server_info},
    Route{"/get_server_info", "GET, HEAD", server_info},
    Route{"/get_load", "GET, HEAD", get_load},
    Route{"/flush_cache", "GET, POST", flush_cache},
    Route{"/abort_request", "POST", abort_request},
    Route{"/tokenize", "POST", tokenize},
    Route{"/v1/tokenize", "POST", tokenize},
    Route{"/detokenize", "POST", detokenize},
    Route{"/v1/detokenize", "POST", detokenize},
};

ReplyPtr ready(http::Piece piece) { return std::make_unique<http::ReadyReply>(std::move(piece)); }

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

// The time taken depends on the length of what the client sent, not on how much of it is right.
bool is_authorized(const std::string& header, std::string_view key) {
  constexpr std::string_view kScheme = "bearer ";
  if (lower_case(header.substr(0, kScheme.size())) != kScheme) return false;
  const std::string_view given = std::string_view(header).substr(kScheme.size());
  size_t difference = given.size() ^ key.size();
  for (size_t i = 0; i < given.size(); ++i) {
    difference |= static_cast<unsigned char>(given[i] ^ key[i % key.size()]);
  }
  return difference == 0;
}

Json body_of(const http::Request& request) {
  if (request.body.empty()) return Json::object();
  if (request.path.starts_with("/v1/") && !request.content_type.empty() &&
      lower_case(request.content_type).find("json") == std::string::npos) {
    throw invalid(fmt::format("Content-Type is {:.80}", request.content_type),
                  "send Content-Type: application/json");
  }
  return parse_body(request.body);
}

http::Piece one_model(const Service& service, std::string_view name) {
  if (name == service.options.model_name) return json_piece(model_card(service));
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

ReplyPtr Api::handle(const http::Request& request, http::Wake wake) {
  try {
    return dispatch(request, std::move(wake));
  } catch (const Error& error) {
    return ready(error_piece(error));
  } catch (const std::exception& error) {
    return ready(error_piece(failure(fmt::format("internal error: {}", error.what()))));
  }
}

http::Piece Api::refuse(int status, const std::string& reason) {
  return error_piece(invalid(reason), status);
}

ReplyPtr Api::dispatch(const http::Request& request, http::Wake wake) const {
  if (request.method == "OPTIONS") return ready({});
  std::string_view path = request.path;
  if (!key_.empty() && !path.starts_with("/health") &&
      !is_authorized(request.authorization, key_)) {
    return ready(error_piece(
        invalid("the API key is missing or wrong", "send it as Authorization: Bearer KEY"), 401));
  }
  if (path.starts_with(kModelPrefix) && path != kModelPrefix && request.method == "GET") {
    return ready(one_model(ready_service(false), path.substr(kModelPrefix.size())));
  }

  if (path.ends_with('/')) path.remove_suffix(1);
  const auto* route = std::ranges::find(kRoutes, path, &Route::path);
  if (route == kRoutes.end()) {
    const bool lacks_version =
        std::ranges::count(kRoutes, fmt::format("/v1{}", path), &Route::path) > 0;
    throw Error(ErrorKind::kNotFound, fmt::format("there is no route {:.200}", request.path),
                lacks_version ? "end the client's base URL with /v1" : "");
  }
  if (route->methods.find(request.method) == std::string_view::npos) {
    return ready(error_piece(invalid(fmt::format("{} does not take {}", path, request.method),
                                     fmt::format("use {}", route->methods)),
                             405));
  }
  const Service& service = ready_service(route->takes_new_work());
  const Json body = body_of(request);
  if (route->start != nullptr) return route->start(service, Field(body), std::move(wake));
  return ready(route->answer(service, Field(body)));
}

}  // namespace shoal::api
