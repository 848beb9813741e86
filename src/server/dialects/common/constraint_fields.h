#pragma once

#include "server/dialects/common/fields.h"
#include "server/generation/generation_request.h"

namespace shoal::api {

// Whichever of json_schema, regex, ebnf, structural_tag and response_format is set.
std::optional<Constraint> read_constraint(const Field& params);
// A response_format that an API keeps elsewhere. It may be absent.
void add_response_format(const Field& format, std::optional<Constraint>& constraint);

}  // namespace shoal::api
