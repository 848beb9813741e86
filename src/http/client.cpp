#include "http/client.h"

#include <algorithm>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/string.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <charconv>
#include <future>
#include <thread>

#include "base/error.h"

namespace shoal::http {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace wire = beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;

constexpr uint64_t kMaxReplyBytes = uint64_t{256} << 20;
constexpr std::chrono::milliseconds kGiveUpPeriod{50};
constexpr const char* kCheckAddress = "check the host and the port, and that the server is running";

bool is_visible_ascii(char c) { return c > ' ' && c <= '~'; }

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

// A look-up cannot be cancelled, so one that overruns is left behind on its own thread.
tcp::resolver::results_type resolve(const Url& url, Clock::time_point deadline) {
  std::packaged_task<tcp::resolver::results_type()> look_up([url] {
    asio::io_context context;
    error_code ignored;
    return tcp::resolver(context).resolve(url.host, std::to_string(url.port),
                                          tcp::resolver::numeric_service, ignored);
  });
  auto found = look_up.get_future();
  std::thread(std::move(look_up)).detach();
  if (found.wait_until(deadline) == std::future_status::ready) {
    if (auto addresses = found.get(); !addresses.empty()) return addresses;
  }
  throw failure(fmt::format("cannot find the host {}", url.host),
                "check its spelling, or give its address");
}

// A socket whose operations block until one shared deadline, and then give `timed_out`. They give
// `operation_aborted` once `give_up`, if it is set, holds.
class Connection {
 public:
  Connection(Clock::time_point deadline, std::function<bool()> give_up)
      : deadline_(deadline), give_up_(std::move(give_up)) {}

  void extend(Clock::time_point deadline) { deadline_ = deadline; }

  error_code open(const tcp::resolver::results_type& addresses) {
    error_code error;
    for (const auto& address : addresses) {
      socket_ = tcp::socket(context_);
      error = await([&](auto done) { socket_.async_connect(address.endpoint(), done); });
      if (!error || !socket_.is_open()) break;
    }
    return error;
  }

  error_code write(const wire::request<wire::string_body>& request) {
    return await([&](auto done) { wire::async_write(socket_, request, done); });
  }

  error_code read_some(wire::response_parser<wire::string_body>& reply) {
    return await([&](auto done) { wire::async_read_some(socket_, buffer_, reply, done); });
  }

 private:
  template <class Start>
  error_code await(const Start& start) {
    error_code result;
    start([&result](error_code error, auto... /*bytes*/) { result = error; });
    context_.restart();
    bool gave_up = false;
    while (Clock::now() < deadline_) {
      gave_up = give_up_ && give_up_();
      if (gave_up) break;
      context_.run_until(std::min(deadline_, Clock::now() + kGiveUpPeriod));
      if (context_.stopped()) return result;
    }
    socket_.close();
    context_.run();  // The cancelled operation still refers to `result`.
    return gave_up ? asio::error::operation_aborted : asio::error::timed_out;
  }

  Clock::time_point deadline_;
  std::function<bool()> give_up_;
  asio::io_context context_;
  tcp::socket socket_{context_};
  beast::flat_buffer buffer_;
};

}  // namespace

std::string Url::authority() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

Url parse_url(std::string_view text) {
  if (text.find('@') != std::string_view::npos) {  // Not quoted: it may hold a password.
    throw invalid("the URL holds a user name", "drop it, and give any key with --api-key");
  }
  const auto wrong = [text](std::string_view problem) {
    return invalid(fmt::format("the URL {:?} {}", text, problem),
                   "write it as http://HOST:PORT, with an IPv6 address in brackets");
  };
  std::string_view rest = trimmed(text);
  if (!std::ranges::all_of(rest, is_visible_ascii))
    throw wrong("holds a space or an odd character");
  if (rest.find_first_of("?#") != std::string_view::npos) throw wrong("has a query or a fragment");
  if (const size_t end = rest.find("://"); end != std::string_view::npos) {
    if (!beast::iequals(rest.substr(0, end), "http")) {
      throw invalid(fmt::format("the URL {:?} is not plain HTTP", text),
                    "give the server's own http:// address, or tunnel to it");
    }
    rest.remove_prefix(end + 3);
  }
  while (rest.ends_with('/')) rest.remove_suffix(1);

  Url url;
  std::string_view host = rest.substr(0, rest.find('/'));
  url.path = rest.substr(host.size());
  if (const size_t colon = host.rfind(':');
      colon != std::string_view::npos && !host.ends_with(']')) {
    const std::string digits(host.substr(colon + 1));
    const char* end = digits.data() + digits.size();
    const auto [stop, error] = std::from_chars(digits.data(), end, url.port);
    if (error != std::errc{} || stop != end || url.port == 0) {
      throw wrong("needs a port from 1 to 65535");
    }
    host = host.substr(0, colon);
  }
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  url.host = bracketed ? host.substr(1, host.size() - 2) : host;
  if (url.host.empty() || url.host.find_first_of(bracketed ? "[]" : "[]:") != std::string::npos) {
    throw wrong("has no clear host");
  }
  return url;
}

Client::Client(Url url, std::string bearer_token, std::chrono::duration<double> timeout)
    : url_(std::move(url)), bearer_token_(std::move(bearer_token)), timeout_(timeout) {
  bearer_token_ = std::string(trimmed(bearer_token_));
  if (bearer_token_.find_first_of("\r\n") != std::string::npos) {
    throw invalid("the API key holds a line break", "give one key, on one line");
  }
}

std::optional<Response> Client::call(std::string_view method, std::string_view route,
                                     std::string json, const Stream& stream) const {
  wire::request<wire::string_body> request(wire::string_to_verb(method),
                                           url_.path + std::string(route), 11, std::move(json));
  request.set(wire::field::host, url_.authority());
  if (!request.body().empty()) request.set(wire::field::content_type, "application/json");
  if (!bearer_token_.empty()) request.set(wire::field::authorization, "Bearer " + bearer_token_);
  request.keep_alive(false);
  request.prepare_payload();
  wire::response_parser<wire::string_body> reply;
  reply.body_limit(kMaxReplyBytes);

  const auto patience = std::chrono::duration_cast<Clock::duration>(timeout_);
  const auto deadline = Clock::now() + patience;
  Connection connection(deadline, stream.give_up);
  error_code error = connection.open(resolve(url_, deadline));
  if (error && error != asio::error::operation_aborted) {
    throw failure(fmt::format("cannot connect to {}: {}", url_.text(), error.message()),
                  kCheckAddress);
  }
  if (!error) error = connection.write(request);
  while (!error && !reply.is_done()) {
    error = connection.read_some(reply);
    if (error || !stream.take || reply.get().result() != wire::status::ok) continue;
    stream.take(std::exchange(reply.get().body(), {}));
    connection.extend(Clock::now() + patience);
  }
  if (error == asio::error::operation_aborted) return std::nullopt;
  if (error == asio::error::timed_out) {
    throw failure(
        fmt::format("{}{} did not answer within {} s", url_.text(), route, timeout_.count()),
        "read the server's log; if it is only slow, raise --timeout");
  }
  if (error) {
    throw failure(
        fmt::format("{}{} gave no whole HTTP reply: {}", url_.text(), route, error.message()),
        "read the server's log, and check that this is its HTTP port");
  }
  return Response{static_cast<int>(reply.get().result_int()), std::move(reply.get().body())};
}

}  // namespace shoal::http
