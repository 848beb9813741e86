#pragma once

// JSON schemas as clients write them.

#include "api/fields.h"

namespace shoal::api {

// Checks the schema's shape, and corrects its types' usual nicknames, such as "str".
Json with_standard_types(const Field& schema);

// The same, restated so that xgrammar reads it as JSON Schema means it. A keyword that xgrammar
// cannot enforce is passed over, or with `strict` is an error.
Json enforceable_schema(const Field& schema, bool strict);

}  // namespace shoal::api
