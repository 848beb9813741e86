#include "cli/help.h"

#include <fmt/ranges.h>

namespace shoal {
namespace {

bool does_something(const FlagRule& rule) {
  return rule.treatment == Treatment::kHonoured || rule.treatment == Treatment::kPlanOnly;
}

std::string value_hint(const Flag& flag) {
  if (flag.arity == Arity::kSwitch) return "";
  return fmt::format(" {}{}", flag.detail, flag.arity == Arity::kOne ? "" : "...");
}

std::string markdown_name(const Flag& flag, bool with_hint) {
  std::string text = fmt::format("`--{}{}`", flag.names[0], with_hint ? value_hint(flag) : "");
  if (flag.names.size() > 1) {
    text += fmt::format(" (`--{}`)", fmt::join(std::span(flag.names).subspan(1), "`, `--"));
  }
  if (!with_hint && !flag.detail.empty()) {
    text += fmt::format(" unless `{}`", fmt::join(split(flag.detail, ','), "` or `"));
  }
  return text;
}

// What a command's help says before and after its flags.
std::pair<const char*, const char*> frame_of(Command command) {
  if (command == Command::kVerify) {
    return {"verify --url URL (--against URL | --record FILE | --save FILE)",
            "Exit codes: 0 agrees, 1 differs or fails, 2 bad usage or file."};
  }
  if (command == Command::kBench) {
    return {"bench --url URL", "Exit codes: 0 all succeeded, 1 some failed, 2 bad usage or file."};
  }
  if (command == Command::kExperts) {
    return {"experts FILE [--output FILE.svg]",
            "Balancedness is the ranks' mean load over their largest."};
  }
  if (command == Command::kRouter) {
    return {"router (--worker-urls URL... | --prefill URL [PORT] --decode URL)",
            "Each flag for workers may be repeated."};
  }
  if (command == Command::kChat) {
    return {"chat [--url URL]", "Each line of input is a message, and only answers go to stdout."};
  }
  return {command == Command::kServe ? "serve --model-path PATH" : "plan --model-path PATH",
          "`shoal flags` says what SGLang's other flags do here."};
}

}  // namespace

std::string general_help() {
  return "Shoal serves DeepSeek- and Kimi-class models, with SGLang's flags and HTTP API.\n\n"
         "usage: shoal serve --model-path PATH [flags]   start a server\n"
         "       shoal plan --model-path PATH [flags]    say whether those flags fit\n"
         "       shoal router --worker-urls URL...       spread requests over servers\n"
         "       shoal chat [--url URL] [flags]          talk to a running server\n"
         "       shoal verify --url URL [flags]          check a server's answers\n"
         "       shoal bench --url URL [flags]           measure a server's speed\n"
         "       shoal experts FILE [flags]              draw the recorded load on experts\n"
         "       shoal flags                             list every flag, as Markdown\n"
         "       shoal --version\n\n"
         "Add --help to a command for its flags.\n";
}

std::string command_help(Command command) {
  const auto [usage, last_words] = frame_of(command);
  std::string text = fmt::format("usage: shoal {} [flags]\n", usage);
  for (const FlagSection& section : flag_table(command)) {
    const FlagRule& first = section.rules.front();
    if (!does_something(first)) continue;
    if (first.treatment == Treatment::kPlanOnly && command != Command::kPlan) continue;
    text += fmt::format("\n{}\n", section.title);
    for (const FlagRule& rule : section.rules) {
      const Flag flag = flags_of(rule).front();
      text +=
          fmt::format("  --{:<31} {}\n", std::string(flag.names[0]) + value_hint(flag), rule.text);
    }
  }
  return fmt::format("{}\nDefaults are in brackets. {}\n", text, last_words);
}

std::string flags_page() {
  std::string page =
      "# Flags\n\n"
      "<!-- Made by `shoal flags > docs/flags.md` from src/cli/flag_table.cpp. -->\n\n"
      "Shoal knows every flag of SGLang from v0.4.4 to v0.5.18. Each is honoured, accepted with a\n"
      "log line because it cannot change the output, or refused with a reason. Defaults are in\n"
      "brackets. [Coming from SGLang](sglang.md) has the parsing rules.\n";
  for (const FlagSection& section : flag_table()) {
    const bool works = does_something(section.rules.front());
    page += fmt::format("\n## {}\n\n| Flag | {} |\n|---|---|\n", section.title,
                        works ? "Meaning" : "Reason");
    for (const FlagRule& rule : section.rules) {
      std::vector<std::string> names;
      for (const Flag& flag : flags_of(rule)) names.push_back(markdown_name(flag, works));
      page += fmt::format("| {} | {} |\n", fmt::join(names, ", "), rule.text);
    }
  }
  page +=
      "\n## Environment\n\n`SGL_` may stand for `SGLANG_`.\n\n| Variable | Meaning |\n|---|---|\n";
  for (const FlagRule& rule : variable_table()) {
    page += fmt::format("| `{}` | {}{} |\n", fmt::join(split(rule.flags, ' '), "`, `"),
                        does_something(rule) ? "" : "no effect: ", rule.text);
  }
  return page;
}

}  // namespace shoal
