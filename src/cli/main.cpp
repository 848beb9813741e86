#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include "cli/commands.h"
#include "cli/help.h"
#include "cli/node.h"

namespace shoal {
namespace {

std::optional<std::string> read_variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets any.
  return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}

bool asks_for_help(const std::string& word) { return word == "--help" || word == "-h"; }

// With a seat, this process is one of the ranks that `shoal serve` has started.
void run_command(Command command, std::span<const std::string> words,
                 std::optional<RankSeat> seat = {}) {
  if (std::ranges::any_of(words, asks_for_help)) {
    fmt::print("{}", command_help(command));
    return;
  }
  const Environment environment = read_variable;
  const Arguments arguments(command, words, environment);
  if (command == Command::kVerify) {
    run_verify(arguments);
    return;
  }
  if (command == Command::kChat) {
    run_chat(arguments, environment);
    return;
  }
  const Options options = read_options(arguments);

  spdlog::logger log("shoal", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  log.set_pattern(command == Command::kServe ? "%Y-%m-%d %H:%M:%S %^%l%$: %v" : "%^%l%$: %v");
  log.set_level(spdlog::level::from_str(options.log_level));
  const Invocation call{arguments, options, environment, log};
  if (seat) {
    seat->rules = link_rules(call);
    run_member_rank(call, *seat);
    return;
  }
  for (const std::string& note : arguments.notes()) log.info("{}", note);
  for (const std::string& note : options.notes) log.info("{}", note);
  (command == Command::kPlan   ? run_plan
   : options.cluster.node == 0 ? run_serve
                               : run_follower)(call);
}

void run(std::span<const std::string> words) {
  if (words.empty()) throw invalid("no command was given", "see `shoal --help`");
  const std::string& first = words.front();
  if (first == "serve" || first == "plan") {
    run_command(first == "serve" ? Command::kServe : Command::kPlan, words.subspan(1));
  } else if (first == "rank") {
    std::span<const std::string> flags = words.subspan(1);
    const RankSeat seat = take_rank_seat(flags);
    run_command(Command::kServe, flags, seat);
  } else if (first == "verify" || first == "chat") {
    run_command(first == "chat" ? Command::kChat : Command::kVerify, words.subspan(1));
  } else if (first == "flags") {
    fmt::print("{}", flags_page());
  } else if (first == "--version") {
    fmt::print("shoal {}\n", SHOAL_VERSION);
  } else if (asks_for_help(first) || first == "help") {
    fmt::print("{}", general_help());
  } else {
    throw invalid(fmt::format("unknown command \"{}\"", first),
                  "start with `shoal serve` or `shoal plan`, or see `shoal --help`");
  }
}

}  // namespace
}  // namespace shoal

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): only if printing fails.
  try {
    shoal::run(std::vector<std::string>(argv + 1, argv + argc));
    return 0;
  } catch (const shoal::Error& error) {
    return shoal::report(error);
  } catch (const std::exception& error) {
    return shoal::report(shoal::failure(error.what()));
  }
}
