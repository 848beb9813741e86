// The CPU time that a token costs a server's first process, and a router, at a cluster's size. The
// ranks, the clients and the router are other processes, and everything is on loopback.

#include <unistd.h>

#include "base/machine.h"
#include "base/thread_time.h"
#include "bench/host/server.h"
#include "bench/host/sockets.h"
#include "bench/host/thread_times.h"
#include "flags/flag_table.h"
#include "flags/help.h"

namespace shoal::bench {
namespace {

using api::StreamStyle;

constexpr int64_t kContextLength = 8192;
constexpr int64_t kOutputTokens = 8000;  // No request ends while it is measured.
constexpr int64_t kPrefillTokens = 8192;
constexpr double kCeilingCores = 64;
constexpr std::string_view kNetworkKind = "network";  // There is one of these for each core.

struct HostOptions {
  std::string folder;
  int64_t groups = 96;
  int64_t streams = 6144;
  int64_t step_ms = 200;
  int64_t steps = 6;
  int64_t earlier_steps = 2;
  int64_t top_logprobs = 0;
  std::vector<std::string> cases;
  bool routed = true;
  bool clients_poll = false;
};

struct Case {
  const char* name;
  const char* path;
  const char* prompt;  // As members of the body.
  StreamStyle style = StreamStyle::kCumulative;
};

constexpr const char* kText = R"("text":"Tell me a story.")";
constexpr const char* kMessages = R"("messages":[{"role":"user","content":"Tell me a story."}])";
constexpr Case kCases[] = {
    {"cumulative", "/generate", kText},
    {"incremental-ids", "/generate", kText, StreamStyle::kIncrementalIds},
    {"incremental", "/generate", kText, StreamStyle::kIncremental},
    {"completions", "/v1/completions", R"("prompt":"Tell me a story.")"},
    {"messages", "/v1/messages", kMessages},
    {"responses", "/v1/responses", R"("input":"Tell me a story.")"},
    {"chat", "/v1/chat/completions", kMessages},
};

// What a run of steps took.
struct Window {
  double tokens = 0;
  KindTimes server;
  KindTimes router;
  double bytes = 0;  // These three are as the clients counted them.
  double events = 0;
  double writes = 0;

  double microseconds(double seconds) const { return 1e6 * seconds / tokens; }
  double server_cost() const { return microseconds(total_seconds(server)); }
};

StandIn stand_in_for(const HostOptions& options) {
  const Tokenizer tokenizer = Tokenizer::load(options.folder);
  const int64_t rows = (options.streams + options.groups - 1) / options.groups;
  return make_stand_in(tokenizer, options.groups, std::chrono::milliseconds(options.step_ms),
                       {tokenizer.size(), kContextLength, rows, kPrefillTokens + rows, 0});
}

class HostBench {
 public:
  explicit HostBench(const HostOptions& options)
      : options_(options),
        model_(stand_in_for(options)),
        ranks_([this](const Line& parent) { run_ranks(model_, parent); }),
        clients_([&](const Line& parent) { run_clients(parent, options.clients_poll); }),
        router_(run_router),
        server_(model_, options.folder, ranks_),
        router_port_(router_.ask(server_.port()).get<uint16_t>()) {}

  void run() {
    fmt::print(
        "{} groups, {} streams, {} ms a step, {} cores. CPU time is in microseconds a token.\n\n"
        "| Case | Whole | Streamed | More | A bare send | Bytes a token | Events a token | Events "
        "a write | Router | Server behind it |\n|---|---|---|---|---|---|---|---|---|---|\n",
        options_.groups, options_.streams, options_.step_ms, available_cores());
    std::optional<Window> last;
    for (const Case& each : kCases) {
      if (options_.cases.empty() || std::ranges::count(options_.cases, each.name) > 0)
        last = report_case(each);
    }
    if (!last) throw invalid("--cases names no case", "see --help");
    report_threads(*last);
  }

 private:
  Window report_case(const Case& each) {
    server_.use_style(each.style);
    const Window whole = measure(server_.port(), request_for(each, false));
    Window streamed = measure(server_.port(), request_for(each, true));
    fmt::print("| {} | {:.1f} | {:.1f} | {:.1f} | {:.1f} | {:.0f} | {:.2f} | {:.2f} |", each.name,
               whole.server_cost(), streamed.server_cost(),
               streamed.server_cost() - whole.server_cost(),
               bare_send_cost(static_cast<size_t>(streamed.bytes / streamed.events)),
               streamed.bytes / streamed.tokens, streamed.events / streamed.tokens,
               streamed.events / streamed.writes);
    if (options_.routed) {
      const Window routed = measure(router_port_, request_for(each, true));
      fmt::print(" {:.1f} | {:.1f} |", routed.microseconds(total_seconds(routed.router)),
                 routed.server_cost());
    }
    fmt::print("\n");
    std::fflush(stdout);
    return streamed;
  }

  static void report_threads(const Window& window) {
    fmt::print("\n| The last case's threads | Count | All | The busiest |\n|---|---|---|---|\n");
    double serial = 0;
    for (const auto& [name, kind] : window.server) {
      const double busiest = window.microseconds(kind.busiest_seconds);
      fmt::print("| {} | {} | {:.2f} | {:.2f} |\n", name, kind.threads,
                 window.microseconds(kind.seconds), busiest);
      if (name != kNetworkKind) serial = std::max(serial, busiest);
    }
    fmt::print(
        "\nAt most {:.2f} million tokens a second on {:g} cores, and {:.2f} million by the busiest "
        "serial thread.\n",
        kCeilingCores / window.server_cost(), kCeilingCores, 1 / serial);
  }

  std::string request_for(const Case& each, bool stream) const {
    const std::string_view path = each.path;
    Json body = Json::parse(fmt::format("{{{}}}", each.prompt));
    body["stream"] = stream;
    if (path == "/generate") {
      body["sampling_params"]["max_new_tokens"] = kOutputTokens;
      body["return_logprob"] = options_.top_logprobs > 0;
      body["top_logprobs_num"] = options_.top_logprobs;
    } else {
      body[path == "/v1/responses" ? "max_output_tokens" : "max_tokens"] = kOutputTokens;
    }
    const std::string text = http::to_text(body);
    return fmt::format("POST {} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{}", path, text.size(), text);
  }

  void connect(uint16_t port, int64_t count, const std::string& request) const {
    clients_.ask({{"port", port}, {"count", count}, {"request", request}});
  }

  // Until shortly before a step ends, when the work of the one before has been done.
  void await_steps(int64_t steps) const {
    std::this_thread::sleep_until(model_.step_end_after(Clock::now()) + steps * model_.step -
                                  model_.step / 8);
  }

  Window measure(uint16_t port, const std::string& request) {
    connect(port, options_.streams, request);
    server_.await_requests(options_.streams);
    await_steps(options_.earlier_steps);
    const int64_t tokens = server_.generated_tokens();
    const Json read = clients_.ask(Json::object());
    const ThreadTimes router = thread_times(router_.pid());
    const ThreadTimes server = thread_times(getpid());
    await_steps(options_.steps);
    Window window;
    window.tokens = static_cast<double>(server_.generated_tokens() - tokens);
    const Json read_now = clients_.ask(Json::object());
    window.router = used_between(router, thread_times(router_.pid()));
    window.server = used_between(server, thread_times(getpid()));
    const auto more = [&](const char* key) {
      return read_now[key].get<double>() - read[key].get<double>();
    };
    window.bytes = more("bytes");
    window.events = more("events");
    window.writes = more("writes");
    connect(0, 0, "");
    server_.await_requests(0);
    return window;
  }

  // The least that a server could spend: one write of an event's size to each client, each step.
  double bare_send_cost(size_t bytes) const {
    BareServer bare;
    std::jthread acceptor([&] { bare.accept(options_.streams); });
    connect(bare.port(), options_.streams, "");
    acceptor.join();
    const std::string event(bytes, 'x');
    for (int64_t step = 0; step < options_.earlier_steps; ++step) bare.send_to_each(event);
    const double start = thread_seconds();
    for (int64_t step = 0; step < options_.steps; ++step) {
      std::this_thread::sleep_until(model_.step_end_after(Clock::now()));
      bare.send_to_each(event);
    }
    const double seconds = thread_seconds() - start;
    connect(0, 0, "");
    return 1e6 * seconds / static_cast<double>(options_.steps * options_.streams);
  }

  const HostOptions& options_;
  StandIn model_;
  Child ranks_;
  Child clients_;
  Child router_;
  HostServer server_;
  uint16_t router_port_;
};

void run(const std::vector<std::string>& words) {
  HostOptions options;
  FlagTable flags;
  flags.section("Load");
  flags.text("tokenizer-path=FOLDER", options.folder, "a model's tokenizer and chat template");
  flags.integer("groups=N", options.groups, 1, 1024, "DP groups, which step together");
  flags.integer("streams=N", options.streams, 1, 1 << 16, "requests at once");
  flags.integer("step-ms=N", options.step_ms, 1, 10'000, "the time of a step");
  flags.integer("steps=N", options.steps, 1, 1000, "steps to measure");
  flags.integer("earlier-steps=N", options.earlier_steps, 1, 6000, "steps before those");
  flags.integer("top-logprobs=N", options.top_logprobs, 0, 128, "for /generate");
  flags.text("cases*NAME", options.cases,
             "cumulative, incremental-ids, incremental, completions, messages, responses or chat");
  flags.sets("polling-clients", options.clients_poll,
             "a write wakes no client, as across a network");
  flags.clears("skip-router", options.routed, "measure the server alone");
  if (asks_for_help(words)) {
    fmt::print("Measures the CPU time that a token costs outside the model.\n{}",
               flags_help(flags));
    return;
  }
  flags.parse(words);
  if (options.folder.empty())
    throw invalid("--tokenizer-path is required", "give a model's folder");
  raise_descriptor_limit();
  // It is never destroyed, since the engine would wait for steps that no rank will answer.
  (new HostBench(options))->run();  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks)
}

}  // namespace
}  // namespace shoal::bench

int main(int argc, char** argv) {
  shoal::bench::run_and_exit([&] { shoal::bench::run({argv + 1, argv + argc}); });
}
