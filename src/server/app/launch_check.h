#pragma once

#include "cluster/rank/invocation.h"
#include "server/app/server_options.h"

namespace shoal {

// Finds what is wrong with a launch command, in the order in which it is told: the model, the
// flags, the files and the layout. Each check goes on without what an earlier one refused.
class LaunchCheck {
 public:
  // Reads config.json, and takes over the flags' own refusals.
  explicit LaunchCheck(const Invocation& call);

  // What a server reads as it starts, as far as that is on this machine. It downloads nothing.
  void check_files(const ServerOptions& server);
  // Returns the options that are left to plan with, unless there is no model or layout to plan for.
  // A layout that `is_searched` for has nothing to check yet.
  std::optional<PlanOptions> check_layout(bool is_searched = false);

  const std::optional<ModelConfig>& model() const { return model_; }
  Refusals& refusals() { return refusals_; }

 private:
  void check_text_files(const ServerOptions& server);

  const Invocation& call_;
  std::optional<ModelConfig> model_;
  Refusals refusals_;
};

// Reads config.json, and throws an Error unless these flags can serve it.
ModelConfig model_to_serve(const Invocation& call);

}  // namespace shoal
