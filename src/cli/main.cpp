#include "cli/commands.h"
#include "cli/help.h"
#include "cli/log.h"
#include "cli/node.h"
#include "cli/tool_commands.h"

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
  for (const auto& [tool, run_tool] : {std::pair(Command::kVerify, &run_verify),
                                       {Command::kBench, run_bench},
                                       {Command::kExperts, run_experts},
                                       {Command::kRouter, run_router}}) {
    if (command != tool) continue;
    run_tool(arguments);
    return;
  }
  if (command == Command::kChat) {
    run_chat(arguments, environment);
    return;
  }
  const Options options = read_options(arguments);

  spdlog::logger log = stderr_log(options.log_level, command == Command::kServe);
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
  const auto* named = std::ranges::find(kCommandNames, first);
  if (named != kCommandNames.end()) {
    run_command(static_cast<Command>(named - kCommandNames.begin()), words.subspan(1));
  } else if (first == "rank") {
    std::span<const std::string> flags = words.subspan(1);
    const RankSeat seat = take_rank_seat(flags);
    run_command(Command::kServe, flags, seat);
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
