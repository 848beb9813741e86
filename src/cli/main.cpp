#include <algorithm>
#include <cstdlib>

#include "apps/bench/bench_command.h"
#include "apps/chat/chat_command.h"
#include "apps/experts/experts_command.h"
#include "apps/router/router_command.h"
#include "apps/verify/verify_command.h"
#include "base/standard_streams.h"
#include "cli/help.h"
#include "cluster/launch/check_command.h"
#include "cluster/launch/rank_command.h"
#include "flags/help.h"
#include "server/app/commands.h"
#include "text/grammar/compiler.h"

namespace shoal {
namespace {

std::optional<std::string> read_variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): no thread sets any.
  return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}

constexpr std::string_view kOtherFlags = "`shoal flags` says what SGLang's other flags do here.";
constexpr Command kCommands[] = {
    {"serve", "--model-path PATH [flags]", "start a server", "--model-path PATH", kOtherFlags,
     serve_command},
    {"plan", "--model-path PATH [flags]", "say whether those flags fit", "--model-path PATH",
     kOtherFlags, plan_command, serve_command},
    {"check", "[flags]", "try this machine, or a cluster", "[--device NAME]",
     "Exit codes: 0 nothing failed, 1 something did, 2 bad usage.", check_command},
    {"router", "--worker-urls URL...", "spread requests over servers",
     "(--worker-urls URL... | --prefill URL [PORT] --decode URL)",
     "Each flag for workers may be repeated.", router_command},
    {"chat", "[--url URL] [flags]", "talk to a running server", "[--url URL]",
     "Each line of input is a message, and only answers go to stdout.", chat_command},
    {"verify", "--url URL [flags]", "check a server's answers",
     "--url URL (--against URL | --record FILE | --save FILE)",
     "Exit codes: 0 agrees, 1 differs or fails, 2 bad usage or file.", verify_command},
    {"bench", "--url URL [flags]", "measure a server's speed", "--url URL",
     "Exit codes: 0 all succeeded, 1 some failed, 2 bad usage or file.", bench_command},
    {"experts", "FILE [flags]", "draw the recorded load on experts", "FILE [--output FILE.svg]",
     "Balancedness is the ranks' mean load over their largest.", experts_command}};

std::optional<std::string_view> owner_of_flag(std::string_view name) {
  for (const Command& command : kCommands) {
    FlagTable flags;
    command.declare(flags);
    for (const Flag& flag : flags.entries()) {
      if (std::ranges::count(flag.names, name) > 0) return command.name;
    }
  }
  return std::nullopt;
}

void list_flags(std::span<const std::string> words) {
  bool as_json = false;
  FlagTable own;
  own.sets("json", as_json, "");
  if (!asks_for_help(words)) own.parse(words);
  FlagTable served;
  serve_command(served);
  fmt::print("{}", as_json ? flags_json(served) : flags_page(kCommands));
}

void run_command(const Command& command, std::span<const std::string> words) {
  FlagTable flags(read_variable);
  const CommandBody body = command.declare(flags);
  if (asks_for_help(words)) {
    fmt::print("{}", command_help(command, flags));
  } else {
    flags.parse(words, owner_of_flag);
    body();
  }
}

void run(std::span<const std::string> words) {
  if (words.empty()) throw invalid("no command was given", "see `shoal --help`");
  const std::string& first = words.front();
  const Command* named = std::ranges::find(kCommands, first, &Command::name);
  if (named != std::end(kCommands)) {
    run_command(*named, words.subspan(1));
  } else if (first == "rank") {
    run_rank(words.subspan(1), read_variable);
  } else if (first == kCompilerCommand) {
    run_compiler_process();
  } else if (first == "flags") {
    list_flags(words.subspan(1));
  } else if (first == "--version") {
    fmt::print("shoal {}\n", SHOAL_VERSION);
  } else if (asks_for_help(words.first(1)) || first == "help") {
    fmt::print("{}", general_help(kCommands));
  } else {
    throw invalid(fmt::format("unknown command \"{}\"", first),
                  "start with `shoal serve` or `shoal plan`, or see `shoal --help`");
  }
}

}  // namespace
}  // namespace shoal

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): only if printing fails.
  shoal::reserve_standard_streams();
  try {
    shoal::run(std::vector<std::string>(argv + 1, argv + argc));
    shoal::flush_output();
    return 0;
  } catch (const shoal::Error& error) {
    return shoal::report(error);
  } catch (const std::exception& error) {
    return shoal::report(shoal::failure(error.what()));
  }
}
