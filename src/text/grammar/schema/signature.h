#pragma once

#include <nlohmann/json_fwd.hpp>

#include "text/output/tool_signature.h"

namespace shoal::grammar {

// The parameters of a tool, and the types that each may have. A tool that is not strict may have
// any schema, so this refuses nothing: what it cannot read allows every type.
ToolSignature signature_of(const std::string& name, const nlohmann::ordered_json& schema);

}  // namespace shoal::grammar
