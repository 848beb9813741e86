#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "model/spec/rope_config.h"

namespace shoal {

class ConfigKeys;

// transformers 4 and 5 spell RoPE's settings in several places. This moves them all into
// "rope_parameters", and then merges in those that it takes out of `overrides`, key by key.
void merge_rope_settings(nlohmann::json& config, nlohmann::json& overrides,
                         const std::string& source);

// These read what merge_rope_settings left.
// YaRN enlarges queries and keys by default, unless `enlarges` is false.
RopeConfig read_rope(const ConfigKeys& config, int64_t max_positions, double usual_theta,
                     bool enlarges = true);
void refuse_partial_rope(const ConfigKeys& config);
// How many of a head's values turn, by partial_rotary_factor or by the count at `key`.
int64_t read_rotated_width(const ConfigKeys& config, int64_t head_dim, const char* key,
                           int64_t usual);

}  // namespace shoal
