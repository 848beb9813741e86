#include "cli/help.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "flags/help.h"

namespace shoal {

std::string general_help(std::span<const Command> commands) {
  std::vector<std::string> lines;
  const auto add = [&](const std::string& words, std::string_view purpose) {
    lines.push_back(fmt::format("shoal {:<33} {}", words, purpose));
  };
  for (const Command& command : commands) {
    add(fmt::format("{} {}", command.name, command.synopsis), command.purpose);
  }
  add("flags [--json]", "list every flag as Markdown, or serve's as JSON");
  lines.emplace_back("shoal --version");
  return fmt::format(
      "Shoal serves DeepSeek- and Kimi-class models, with SGLang's flags and HTTP API.\n\n"
      "usage: {}\n\nAdd --help to a command for its flags.\n",
      fmt::join(lines, "\n       "));
}

std::string command_help(const Command& command, const FlagTable& flags) {
  return fmt::format("usage: shoal {} {} [flags]\n{}\n{}\n", command.name, command.usage,
                     flags_help(flags), command.last_words);
}

std::string flags_page(std::span<const Command> commands) {
  std::string page = R"(# Flags

<!-- Made by `shoal flags > docs/flags.md`. To change a row, change the flag's entry. -->

This page has a row for each flag and environment variable of each command. Shoal knows every flag
of SGLang's server from v0.4.4 to v1.0.1. Each one is honoured, or has no effect and gets a log
line, or is refused with a reason. A flag that has no effect cannot change the output.

A flag overrides a variable in the same row, and `SGL_` may stand for `SGLANG_`.
[Coming from SGLang](sglang.md) has the parsing rules.
)";
  for (const Command& command : commands) {
    FlagTable flags;
    FlagTable shown_already;
    command.declare(flags);
    page += fmt::format("\n## shoal {}\n", command.name);
    if (command.extends != nullptr) {
      command.extends(shown_already);
      page += fmt::format("\nIt also takes every flag of `shoal {}`.\n",
                          std::ranges::find(commands, command.extends, &Command::declare)->name);
    }
    page += flags_markdown(flags, shown_already);
  }
  return page;
}

}  // namespace shoal
