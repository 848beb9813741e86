#pragma once

// --json-model-override-args, which overrules a config.json.

#include "base/json_file.h"

namespace shoal {

// Of a multimodal model, it first moves the keys of "text_config" to the top, in both.
// Returns the keys of `overrides` that `config` lacked.
std::vector<std::string> apply_overrides(nlohmann::json& config, std::string_view overrides,
                                         const std::string& source);

// Call it once all of `keys` has been read. A new key that nothing has looked for is misspelt, or
// another family's.
void refuse_unread_overrides(const std::vector<std::string>& new_keys, const ConfigKeys& keys,
                             const std::string& model_type);

}  // namespace shoal
