#pragma once

// Entries as text for people. The tables must not have been parsed, so that fields hold defaults.

#include "flags/flag_table.h"

namespace shoal {

bool asks_for_help(std::span<const std::string> words);

// The flags that do something, by section, in lines of at most 100 columns.
std::string flags_help(const FlagTable& flags);

// Every flag and variable as a row of Markdown, less those that `shown_already` has too.
std::string flags_markdown(const FlagTable& flags, const FlagTable& shown_already);

// Each flag's spellings, how many values it takes, its treatment and its choices.
std::string flags_json(const FlagTable& flags);

}  // namespace shoal
