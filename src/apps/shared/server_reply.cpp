#include "apps/shared/server_reply.h"

namespace shoal::client {
namespace {

using nlohmann::json;

constexpr size_t kMostQuotedBytes = 300;

const char* remedy_for(int status, const char* if_refused) {
  if (status == 401 || status == 403)
    return "give the server's key with --api-key or OPENAI_API_KEY";
  if (status == 503) return "wait until its /health gives 200, and try again";
  if (status == 400) return if_refused;
  return status >= 500 ? "read the server's log" : kCheckKind;
}

}  // namespace

std::string quoted_reason(std::string_view body) {
  const json parsed = json::parse(body, nullptr, false);
  std::string reason(body);
  for (const char* path : {"/error", "/message", "/error/message"}) {
    const json::json_pointer at(path);
    if (parsed.contains(at) && parsed[at].is_string()) reason = parsed[at].get<std::string>();
  }
  return fmt::format("{:?}", reason.substr(0, kMostQuotedBytes));
}

std::string text_or_empty(const json& object, const char* key) {
  return object.contains(key) && object[key].is_string() ? object[key].get<std::string>() : "";
}

void require_success(const std::string& source, const http::Response& reply,
                     const char* if_refused) {
  if (reply.status == 200) return;
  throw failure(fmt::format("{} answered {}: {}", source, reply.status, quoted_reason(reply.body)),
                remedy_for(reply.status, if_refused));
}

std::string served_model(const http::Client& client) {
  const std::string source = client.url().text() + "/v1/models";
  const http::Response reply = client.get("/v1/models");
  require_success(source, reply, kCheckKind);
  return read_body(source, reply.body, [](const json& list) {
    return list.at("data").at(0).at("id").get<std::string>();
  });
}

}  // namespace shoal::client
