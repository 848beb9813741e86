#pragma once

#include "text/grammar/regular/automaton.h"

namespace shoal {

// What may stand between the tokens of constrained JSON, given the two flags for that. Nothing if
// it is compact. Throws an Error that names the flag at fault.
std::optional<grammar::Automaton> json_blanks(bool compact,
                                              const std::optional<std::string>& pattern);

// Up to `longest` of JSON's white space characters.
std::string blanks_pattern(int64_t longest);
grammar::Automaton blanks_up_to(int64_t longest);

}  // namespace shoal
