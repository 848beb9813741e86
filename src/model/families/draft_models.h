#pragma once

#include <filesystem>

#include "model/spec/model_config.h"

namespace shoal {

// Reads a draft model's config.json, and makes it the model's drafter in place of any MTP layer.
// Throws an Error that names the file and the key, unless the two models suit each other.
void attach_draft_model(ModelConfig& model, DraftMethod method,
                        const std::filesystem::path& folder);

}  // namespace shoal
