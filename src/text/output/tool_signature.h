#pragma once

#include <map>
#include <set>
#include <string>

#include "text/output/json_types.h"

namespace shoal {

// What an argument may be, as far as that decides how its text is read.
struct ArgumentType {
  grammar::Types types = grammar::kAnyType;
  std::set<std::string, std::less<>> strings;  // Constants that stay strings, such as "None".
};

// What a parser needs to know of a tool: to type its arguments, and to recognise a call that does
// not name it.
struct ToolSignature {
  std::string name;
  std::map<std::string, ArgumentType, std::less<>> parameters;
  ArgumentType others;
};

}  // namespace shoal
