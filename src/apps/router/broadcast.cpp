#include "apps/router/broadcast.h"

#include "apps/router/upstream_call.h"
#include "net/http/json_reply.h"

namespace shoal::router {
namespace {

constexpr size_t kMostQuotedBytes = 1000;

class Broadcast final : public http::Reply {
 public:
  Broadcast(RouterContext& context, const http::Request& request, const http::Wake& wake) {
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
      status_ = std::max(status_, piece->status);
      calls_[i].reset();
    }
    if (std::ranges::any_of(calls_, &std::optional<UpstreamCall>::has_value)) return std::nullopt;
    return http::json_piece({{"workers", answers_}}, status_);
  }

 private:
  std::vector<std::optional<UpstreamCall>> calls_;
  http::Json answers_ = http::Json::array();
  int status_ = 200;
};

}  // namespace

ReplyPtr broadcast(RouterContext& context, const http::Request& request, const http::Wake& wake) {
  return std::make_unique<Broadcast>(context, request, wake);
}

}  // namespace shoal::router
