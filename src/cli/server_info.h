#pragma once

#include <nlohmann/json.hpp>

#include "cli/options.h"
#include "plan/plan.h"

namespace shoal {

nlohmann::ordered_json model_info(const Options& options, const ModelConfig& model);

// The flags as resolved, under SGLang's names. The API key is never among them.
nlohmann::ordered_json server_info(const Options& options, const Plan& plan,
                                   const std::string& device, uint16_t port);

}  // namespace shoal
