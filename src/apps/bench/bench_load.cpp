#include "apps/bench/bench_load.h"

#include <map>
#include <queue>
#include <random>
#include <span>

#include "apps/shared/server_reply.h"
#include "net/http/events.h"

namespace shoal::client {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kLongestWaitSeconds = 0.1;
constexpr size_t kMostErrorBytes = 64 << 10;

double seconds_since(Clock::time_point then) { return http::Seconds(Clock::now() - then).count(); }

// One request in flight.
class Stream {
 public:
  Stream(http::AsyncClient& network, http::Call call, http::Wake wake, Api api, Timing& timing,
         bool keeps_reply)
      : exchange_(network.start(std::move(call), std::move(wake))),
        api_(api),
        timing_(timing),
        keeps_reply_(keeps_reply) {}

  const BenchReply& reply() const { return reply_; }

  // Takes what has come. Returns whether the request is over.
  bool advance() {
    try {
      const std::optional<http::Piece> piece = exchange_.next();
      if (!piece) return false;
      timing_.end = seconds_since(sent_);
      return piece->status == 200 ? take_events(*piece) : take_refusal(*piece);
    } catch (const Error& error) {
      timing_.failure = error.what();
      return true;
    }
  }

 private:
  bool take_refusal(const http::Piece& piece) {
    refusal_ += piece.bytes;
    if (!piece.last && refusal_.size() < kMostErrorBytes) return false;
    throw failure(fmt::format("the server answered {}: {}", piece.status, quoted_reason(refusal_)));
  }

  bool take_events(const http::Piece& piece) {
    const std::string whole = events_.add(piece.last ? piece.bytes + "\n\n" : piece.bytes);
    for (const std::string_view data : http::event_data(whole)) {
      if (data != http::kLastEvent) take(read_event(api_, data, keeps_reply_ ? &reply_ : nullptr));
    }
    if (events_.rest().size() > http::kMaxReplyBytes) throw failure("an event is too long");
    if (piece.last && !finished_) throw failure("the reply was not a stream, or ended early");
    if (piece.last && timed_tokens_ == 0) timing_.first_token = timing_.end;
    return piece.last;
  }

  void take(const BenchEvent& event) {
    finished_ |= event.finishes;
    timing_.prompt_tokens = event.prompt_tokens.value_or(timing_.prompt_tokens);
    if (event.cached_tokens) timing_.cached_tokens = event.cached_tokens;
    timing_.new_tokens = event.new_tokens.value_or(timing_.new_tokens + (event.has_text ? 1 : 0));
    const int64_t tokens = timing_.new_tokens - timed_tokens_;
    if (!event.has_choice || tokens <= 0) return;
    if (timed_tokens_ == 0) {
      timing_.first_token = timing_.end;
    } else {
      const double each = (timing_.end - last_token_) / static_cast<double>(tokens);
      timing_.gaps.push_back({static_cast<float>(each), static_cast<int32_t>(tokens)});
    }
    timed_tokens_ = timing_.new_tokens;
    last_token_ = timing_.end;
  }

  Clock::time_point sent_ = Clock::now();
  http::Exchange exchange_;
  Api api_;
  Timing& timing_;
  bool keeps_reply_;
  BenchReply reply_;
  http::EventBuffer events_;
  std::string refusal_;
  int64_t timed_tokens_ = 0;
  double last_token_ = 0;
  bool finished_ = false;
};

// When a request is due, in seconds from the start, and its index. The earliest is on top.
using Due = std::pair<double, int64_t>;
using DueRequests = std::priority_queue<Due, std::vector<Due>, std::greater<>>;

// Of the requests that follow no other.
DueRequests arrivals(const Pace& pace, std::span<const BenchRequest> requests) {
  DueRequests due;
  std::mt19937_64 random(pace.seed);
  double seconds = 0;
  for (int64_t i = 0; i < std::ssize(requests); ++i) {
    if (requests[i].pause) continue;
    due.emplace(seconds, i);
    if (pace.rate) seconds += std::exponential_distribution<double>(*pace.rate)(random);
  }
  return due;
}

http::Call call_for(const BenchServer& server, const BenchRequest& request) {
  http::Call call{.timeout = server.timeout, .timeout_restarts = true};
  call.server = server.url;
  call.method = "POST";
  call.target = route_of(server.asking.api);
  call.content_type = "application/json";
  call.authorization = server.authorization;
  call.body = std::make_shared<std::string>(body_of(request, server.asking));
  return call;
}

}  // namespace

Load run_load(const BenchServer& server, std::vector<BenchRequest> requests, const Pace& pace,
              const std::function<void(int64_t ended, int64_t failed)>& progress) {
  const auto is_later_turn = [&](int64_t index) {
    return index < std::ssize(requests) && requests[index].pause;
  };
  const Api api = server.asking.api;
  DueRequests due = arrivals(pace, requests);
  Load load{std::vector<Timing>(requests.size())};
  for (int64_t i = 0; i < std::ssize(requests); ++i)
    load.timings[i].is_later_turn = is_later_turn(i);
  http::AsyncClient network(1);
  http::Waiter waiter;
  std::map<int64_t, Stream> open;
  int64_t ended = 0;
  int64_t failed = 0;
  const Clock::time_point start = Clock::now();

  const auto end = [&](int64_t index, const BenchReply& reply) {
    const BenchRequest request = std::move(requests[index]);  // So that its history is freed.
    int64_t next = index + 1;
    if (!load.timings[index].failure.empty()) {
      while (is_later_turn(next)) load.timings[next++].failure = "an earlier turn failed";
      failed += next - index;
    } else if (is_later_turn(next)) {
      due.emplace(seconds_since(start) + *requests[next].pause, next);
      requests[next] = continued(api, request, reply, requests[next]);
    }
    ended += next - index;
  };

  while (!due.empty() || !open.empty()) {
    double wait = kLongestWaitSeconds;
    for (; !due.empty() && std::ssize(open) != pace.concurrency; due.pop()) {
      const auto [seconds, index] = due.top();
      if (const double early = seconds - seconds_since(start); early > 0) {
        wait = std::min(wait, early);
        break;
      }
      open.try_emplace(index, network, call_for(server, requests[index]), waiter.wake_for(index),
                       api, load.timings[index], is_later_turn(index + 1));
    }
    for (const int64_t index : waiter.wait(http::Seconds(wait))) {
      const auto stream = open.find(index);
      if (stream == open.end() || !stream->second.advance()) continue;
      end(index, stream->second.reply());
      open.erase(stream);
    }
    load.seconds = seconds_since(start);
    progress(ended, failed);
  }
  return load;
}

}  // namespace shoal::client
