#include "apps/router/broadcast.h"

#include <fmt/ranges.h>

#include "apps/router/upstream_call.h"
#include "net/http/json_reply.h"

namespace shoal::router {
namespace {

constexpr size_t kMostQuotedBytes = 1000;

class Broadcast final : public http::Reply {
 public:
  Broadcast(RouterContext& context, const http::Request& request, const http::Wake& wake,
            bool sums_up)
      : sums_up_(sums_up) {
    http::Call call = call_like(request, context.options);
    for (WorkerPool::Lease& lease : context.pool.lease_all(wake)) {
      call.server = lease.spec().url;
      answers_.push_back({{"url", call.server.text()}});
      calls_.emplace_back(std::in_place, std::move(lease), context.network.start(call, wake),
                          context.memory, http::ErrorForm::kOpenAi, true);
    }
  }

  std::optional<http::Piece> next() override {
    for (size_t i = 0; i < calls_.size(); ++i) {
      if (!calls_[i]) continue;
      std::optional<http::Piece> piece = calls_[i]->next();
      if (calls_[i]->upstream_error()) piece = calls_[i]->upstream_error()->reply;
      if (!piece) continue;
      answers_[i]["status"] = piece->status;
      answers_[i]["reply"] = piece->bytes.substr(0, kMostQuotedBytes);
      if (sums_up_) sum_up(*piece, answers_[i].at("url"));
      status_ = std::max(status_, piece->status);
      calls_[i].reset();
    }
    if (std::ranges::any_of(calls_, &std::optional<UpstreamCall>::has_value)) return std::nullopt;
    if (sums_up_ && status_ != 200) name_those_changed();
    sum_["workers"] = answers_;
    return http::json_piece(sum_, status_);
  }

 private:
  void name_those_changed() {
    std::vector<std::string> urls;
    for (const http::Json& answer : answers_) {
      if (answer.at("status") == 200) urls.push_back(answer.at("url"));
    }
    if (urls.empty()) return;
    http::Json& message = sum_[sum_.contains("error_message") ? "error_message" : "message"];
    message = fmt::format("{}. The workers may now differ, as it succeeded on {}",
                          message.get<std::string>(), fmt::join(urls, ", "));
  }

  // The first of the worst replies speaks for all.
  void sum_up(const http::Piece& piece, const std::string& url) {
    http::Json own = http::Json::parse(piece.bytes, nullptr, /*allow_exceptions=*/false);
    if (!own.is_object()) own = http::Json::object();
    const auto field = [&](const char* key) { return own.value(key, http::Json()); };
    if (piece.status > status_) {
      const char* key = own.contains("error_message") ? "error_message" : "message";
      const http::Json message = field(key);
      sum_ = {{"success", false},
              {key, fmt::format("{}: {}", url,
                                message.is_string() ? message.get<std::string>()
                                                    : fmt::format("status {}", piece.status))}};
      if (own.contains("loaded_adapters")) sum_["loaded_adapters"] = field("loaded_adapters");
    } else if (status_ == 200) {
      if (const http::Json paused = field("num_paused_requests"); paused.is_number_unsigned())
        own["num_paused_requests"] = paused_ += paused.get<uint64_t>();
      sum_.update(own);
    }
  }

  const bool sums_up_;
  http::Json sum_ = http::Json::object();
  uint64_t paused_ = 0;
  std::vector<std::optional<UpstreamCall>> calls_;
  http::Json answers_ = http::Json::array();
  int status_ = 200;
};

}  // namespace

ReplyPtr broadcast(RouterContext& context, const http::Request& request, const http::Wake& wake) {
  return std::make_unique<Broadcast>(context, request, wake, false);
}

ReplyPtr change_models(RouterContext& context, const http::Request& request,
                       const http::Wake& wake) {
  if (context.pool.workers().empty())
    throw Error(ErrorKind::kUnavailable, "the router has no worker", "add one with POST /workers");
  return std::make_unique<Broadcast>(context, request, wake, true);
}

}  // namespace shoal::router
