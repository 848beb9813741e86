#pragma once

#include <filesystem>

#include "model/families/model_keys.h"
#include "model/spec/model_config.h"

namespace shoal {

// Reads a draft model's config.json, and makes it the model's drafter in place of any MTP layer.
// Throws an Error that names the file and the key, unless the two models suit each other.
void attach_draft_model(ModelConfig& model, DraftMethod method,
                        const std::filesystem::path& folder);

// The same with the one that the model's own config.json describes.
void attach_bundled_draft(ModelConfig& model);

// For families that bundle one.

// `key` lists layers from 0, and `offset` turns those into the layers whose inputs are read.
std::vector<int64_t> listed_layers(const ModelKeys& keys, const char* key, int64_t offset,
                                   const ModelConfig& model);
// Its block, its filler and its Markov head. The keys of the first and the last start with
// `prefix`.
void read_dspark_block(const ModelKeys& keys, const std::string& prefix, const char* mask_key,
                       const ModelConfig& model, DraftModelConfig& draft);

}  // namespace shoal
