#pragma once

#include <filesystem>
#include <optional>
#include <regex>
#include <string>
#include <vector>

namespace shoal {

inline constexpr const char* kPeftConfigName = "adapter_config.json";

// What a LoRA adapter's adapter_config.json says of its modules. Its tensors say which there are.
class PeftConfig {
 public:
  // Throws an Error that names each option that is not built.
  explicit PeftConfig(const std::filesystem::path& file);

  // Whether PEFT would pass over a module's factors. It may miss that for a pattern.
  bool leaves_out(const std::string& name, int64_t layer) const;
  // Then PEFT knows the factors by the parameter's name, and not by its module's.
  bool targets_parameter(const std::string& name) const;
  // These two take a module's or a parameter's whole name in the base model.
  int64_t rank_of(const std::string& name) const;
  double scale_of(const std::string& name) const;
  // Before 0.19, PEFT mistook the two sides of a tensor of stacked experts.
  bool knows_stacked_experts() const { return knows_stacked_experts_; }

 private:
  struct Override {
    std::string ending;
    std::optional<std::regex> pattern;  // Unless the ending is a plain name.
    double value = 0;
  };
  static double look_up(const std::vector<Override>& overrides, const std::string& name,
                        double usual);

  int64_t rank_ = 0;
  double alpha_ = 0;
  bool is_stabilized_ = false;
  bool knows_stacked_experts_ = false;
  std::vector<std::string> modules_;  // Empty if they are a pattern.
  std::vector<int64_t> layers_;
  std::vector<std::string> parameters_;
  std::vector<Override> ranks_;
  std::vector<Override> alphas_;
};

}  // namespace shoal
