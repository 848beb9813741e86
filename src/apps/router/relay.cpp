#include "apps/router/relay.h"

#include <algorithm>

#include "apps/router/prefix_memory.h"
#include "apps/router/prompt_scores.h"
#include "apps/router/request_body.h"
#include "apps/router/upstream_call.h"
#include "net/http/json_reply.h"
#include "request/endpoints.h"

namespace shoal::router {
namespace {

using Clock = std::chrono::steady_clock;

class Relay final : public http::Reply {
 public:
  Relay(RouterContext& context, const http::Request& request, Journey journey, http::Wake wake)
      : context_(context),
        route_(journey.route),
        roles_(std::move(journey.roles)),
        answerer_(journey.answerer),
        form_(http::error_form_of(request.path)),
        wake_(std::move(wake)),
        call_(call_like(request, context.options)),
        outline_(std::move(journey.outline)),
        conversation_(std::move(journey.context)),
        memory_(context.memory) {
    if (outline_)
      prompt_ =
          conversation_.empty() ? prompt_blocks(request.path, *outline_) : blocks_of(conversation_);
    if (++context_.relays > context_.options.most_requests) {
      const Error full = failure(
          fmt::format("the router has {} requests open, its limit", context_.options.most_requests),
          "try again later, or raise --max-concurrent-requests");
      verdict_ = error_piece(form_, full, 429);
      return;
    }
    try {
      attempt();
    } catch (const Error& error) {
      verdict_ = error_piece(form_, error);
    }
  }

  ~Relay() override {
    --context_.relays;
    if (!has_ended_) context_.metrics.count_hang_up();
  }

  std::optional<http::Piece> next() override {
    std::optional<http::Piece> piece;
    while (!verdict_) {
      try {
        piece = advance();
      } catch (const Error& error) {  // There is no room for the prompt's scores.
        hang_up();
        verdict_ = error_piece(form_, error);
        break;
      }
      const UpstreamCall* failed = failed_call();
      if (piece || failed == nullptr) break;
      recover(*failed);
    }
    if (verdict_) piece = std::move(verdict_);
    if (!piece) return std::nullopt;
    if (!std::exchange(has_begun_, true)) {
      context_.metrics.count_response(route_, piece->status, Clock::now() - arrived_);
      is_stream_ = is_stream(*piece);
      outline_.reset();
      std::string().swap(conversation_);
      memory_.try_resize(0);
      call_.body.reset();
    }
    if (is_stream_) note_any_error(piece->bytes);
    if (is_stream_ && form_ == http::ErrorForm::kResponses)
      events_ += std::ssize(http::event_data(piece->bytes));
    if (piece->last) {
      has_ended_ = true;
      if (generates_) judge_workers(*piece);
      if (prefill_) prefill_->let_finish();
      hang_up();
    }
    return piece;
  }

 private:
  struct Failure {
    WorkerId reporter = 0;
    std::vector<WorkerId> workers;
    std::string reason;
  };

  // Returns false if the best workers are ones that this request has already tried together.
  bool attempt() {
    const bool disaggregated = roles_.size() > 1;
    if (disaggregated && !outline_) {
      throw invalid("the request body is not a JSON object", "check its quotes and brackets");
    }
    std::vector<WorkerPool::Lease> leases;
    std::vector<WorkerId> workers;
    workers.reserve(roles_.size());
    for (const Role role : roles_) context_.pool.require(role);
    for (const Role role : roles_) {
      leases.push_back(answerer_ && role == roles_.back()
                           ? context_.pool.lease(*answerer_, wake_)
                           : context_.pool.lease(role, prompt_, grudges_, wake_));
      workers.push_back(leases.back().id());
    }
    if (std::ranges::count(tried_, workers) > 0) return false;
    tried_.push_back(workers);

    http::Call call = call_;
    const auto start = [&](std::optional<UpstreamCall>& upstream, WorkerPool::Lease& lease) {
      lease.note_request();
      call.server = lease.spec().url;
      upstream.emplace(std::move(lease), context_.network.start(call, wake_), context_.memory,
                       form_, scores_.has_value());
    };
    if (disaggregated) {
      const int64_t copies = conversation_.empty() ? 1 : 2;
      memory_.resize(copies * (std::ssize(*call_.body) + std::ssize(conversation_)),
                     "a copy of the request body");
      const auto body =
          std::make_shared<std::string>(with_bootstrap(*outline_, leases.front().spec()));
      call.body = conversation_.empty()
                      ? body
                      : std::make_shared<std::string>(with_context(*body, conversation_));
      if (wants_logprobs(*outline_)) scores_.emplace(context_.memory);
      start(prefill_, leases.front());
      call.body = body;
    }
    start(answer_, leases.back());
    return true;
  }

  std::optional<http::Piece> advance() {
    read_prefill();
    if (prefill_ && (scores_ || prefill_->upstream_error()) && !has_begun_) {
      // A failure of the decode worker must show at once, though its tokens wait for the scores.
      if (!held_) held_ = answer_->next();
      return std::nullopt;
    }
    std::optional<http::Piece> piece = held_ ? std::exchange(held_, std::nullopt) : answer_->next();
    if (piece && scores_) add_scores(*piece);
    return piece;
  }

  // Once decoding has begun, the prefill worker's part is done, whatever becomes of its reply.
  void read_prefill() {
    while (prefill_) {
      const std::optional<http::Piece> piece = prefill_->next();
      if (piece && scores_) {
        for (const std::string_view reply : replies_in(*piece)) scores_->take_from(reply);
      }
      if (piece ? piece->last : has_begun_ && prefill_->upstream_error()) prefill_.reset();
      if (!piece) return;
    }
  }

  static std::vector<std::string_view> replies_in(const http::Piece& piece) {
    return is_stream(piece) ? http::event_data(piece.bytes)
                            : std::vector<std::string_view>{piece.bytes};
  }

  void add_scores(http::Piece& piece) const {
    std::string joined;
    for (const std::string_view reply : replies_in(piece)) {
      joined +=
          is_stream(piece) ? http::event_of(scores_->joined_to(reply)) : scores_->joined_to(reply);
    }
    piece.bytes = std::move(joined);
  }

  // If both have failed, a client's error is the cause and the other its effect.
  const UpstreamCall* failed_call() const {
    if (answer_->upstream_error() && !answer_->upstream_error()->worth_retrying) return &*answer_;
    if (prefill_ && prefill_->upstream_error()) return &*prefill_;
    return answer_->upstream_error() ? &*answer_ : nullptr;
  }

  // Starts another attempt, or settles what the client gets.
  void recover(const UpstreamCall& failed) {
    UpstreamError upstream_error = *failed.upstream_error();
    // One side may report what the other caused, so both are avoided if there is a choice.
    ++grudges_[failed.worker()];
    for (const WorkerId worker : tried_.back()) ++grudges_[worker];
    if (upstream_error.is_telling) {
      failures_.push_back({failed.worker(), tried_.back(), upstream_error.reply.problem});
    }
    hang_up();
    if (has_begun_) {
      context_.metrics.count_broken_stream();
      if (!is_stream_) throw failure(upstream_error.reply.problem);
      upstream_error.reply.bytes = error_events(form_, upstream_error.reply.bytes, events_);
    } else if (upstream_error.worth_retrying && retry()) {
      return;
    }
    verdict_ = std::move(upstream_error.reply);
  }

  // A failure is the worker's if another served the same request. Otherwise it may be the
  // request's.
  void judge_workers(http::Piece& last) {
    if (answer_) last.problem = stream_error_;
    if (answer_ && error_status(stream_error_) >= 500) {
      failures_.push_back({answer_->worker(), tried_.back(), stream_error_});
    }
    const bool served = answer_ && last.problem.empty();
    if (served) {
      for (const WorkerId worker : tried_.back()) context_.pool.note_success(worker);
    }
    for (const Failure& each : failures_) {
      // One side may report what the other caused, so both count, the reporter first.
      std::vector<WorkerId> workers = each.workers;
      std::ranges::partition(workers, [&](WorkerId id) { return id == each.reporter; });
      for (const WorkerId worker : workers) {
        if (served && std::ranges::count(tried_.back(), worker) > 0) continue;
        context_.pool.note_failed_request(worker, served, each.reason);
      }
    }
  }

  void note_any_error(std::string_view events) {
    if (events.find(R"("error":)") == std::string_view::npos) return;
    for (const std::string_view data : http::event_data(events)) {
      if (error_status(data)) stream_error_ = data;
    }
  }

  bool retry() {
    try {
      if (std::ssize(tried_) > context_.options.retries || !attempt()) return false;
    } catch (const Error&) {  // No worker is left, and the last one's failure says more than that.
      return false;
    }
    context_.metrics.count_retry();
    return true;
  }

  void hang_up() {
    prefill_.reset();
    answer_.reset();
    held_.reset();
  }

  RouterContext& context_;
  std::string_view route_;
  std::vector<Role> roles_;
  std::optional<WorkerId> answerer_;
  http::ErrorForm form_;
  http::Wake wake_;
  Clock::time_point arrived_ = Clock::now();

  // Kept for another attempt, until the reply has begun.
  http::Call call_;
  std::optional<JsonOutline> outline_;  // Points into the call's body.
  std::string conversation_;
  MemoryClaim memory_;
  std::vector<PromptBlock> prompt_;
  std::vector<std::vector<WorkerId>> tried_;
  Grudges grudges_;
  std::vector<Failure> failures_;
  std::string stream_error_;  // An error event that the worker sent after its first.

  std::optional<UpstreamCall> prefill_;  // Until its reply has ended.
  std::optional<UpstreamCall> answer_;
  std::optional<PromptScores> scores_;
  std::optional<http::Piece> held_;
  std::optional<http::Piece> verdict_;  // The last piece, when it is not the answering worker's.
  bool generates_ = std::ranges::count(kEndpointPaths, route_) > 0;
  int64_t events_ = 0;  // Relayed so far, in a stream that numbers them.
  bool is_stream_ = false;
  bool has_begun_ = false;
  bool has_ended_ = false;
};

}  // namespace

ReplyPtr relay(RouterContext& context, const http::Request& request, Journey journey,
               http::Wake wake) {
  return std::make_unique<Relay>(context, request, std::move(journey), std::move(wake));
}

}  // namespace shoal::router
