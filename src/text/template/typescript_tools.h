#pragma once

#include <optional>

#include "text/template/jinja/value.h"

namespace shoal {

// The tools as TypeScript declarations, which Kimi-K2.5's tokenizer class gives its template. Their
// keys must be sorted. Gives nothing if there are no functions, or if a schema has no such form,
// and the template then shows JSON. Throws an Error if the text would be too large.
std::optional<MarkedText> typescript_tools(const jinja::Value& tools);

}  // namespace shoal
