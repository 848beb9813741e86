#pragma once

#include <map>
#include <span>

#include "flags/flag_table.h"

namespace shoal {

using GivenFlags = std::map<const Flag*, FlagValues>;

struct KnownFlags {
  std::span<const Flag> entries;
  FlagOwner owner;  // May be empty.
};

// Finds a flag by its name or an abbreviation. Throws an Error that suggests one, otherwise.
const Flag& find_flag(const KnownFlags& flags, std::string_view typed);

// Which of `values` was typed, in any case and with - or _.
std::optional<size_t> find_value(std::span<const std::string_view> values, std::string_view typed);

// Sorts words into flags and their values, as Python's argparse does. It skips what it cannot read,
// and says why in `refusals`.
GivenFlags read_command_line(const KnownFlags& flags, std::span<const std::string> words,
                             Refusals& refusals);

}  // namespace shoal
