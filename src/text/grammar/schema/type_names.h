#pragma once

#include <optional>
#include <string_view>

#include "text/output/json_types.h"

namespace shoal::grammar {

// JSON Schema's name for a type, given that or what Python or SQL call it, such as "list[str]".
std::optional<std::string_view> standard_type_name(std::string_view name);
// What such a name allows.
std::optional<Types> types_named(std::string_view name);

}  // namespace shoal::grammar
