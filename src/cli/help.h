#pragma once

#include <string>

#include "cli/flags.h"

namespace shoal {

std::string general_help();
std::string command_help(Command command);
// The whole table as Markdown: docs/flags.md.
std::string flags_page();

}  // namespace shoal
