#pragma once

#include <string>
#include <string_view>

#include "text/jinja/value.h"

// Python's two kinds of format string.
namespace shoal::jinja {

std::string percent_format(std::string_view format, const Value& values);       // format % values
std::string brace_format(std::string_view format, const Arguments& arguments);  // str.format

}  // namespace shoal::jinja
