#pragma once

#include <string>
#include <vector>

namespace shoal {

inline constexpr const char* kAllModules = "all";

// Checkpoints, transformers and SGLang spell one module in several ways. This gives one of them,
// mostly transformers', for a name within a layer or for the end of one.
std::string common_spelling(std::string_view module);

// Whether --lora-target-modules takes in a module that has its common spelling. A target is the end
// of a name. As in SGLang, any of the projections that it fuses stands for them all.
bool is_target(std::string_view module, const std::vector<std::string>& targets);

}  // namespace shoal
