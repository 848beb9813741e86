#pragma once

// The conformance cases: every op on a back end, against `reference`. The tests and `shoal check`
// both run them.

#include <fmt/format.h>

#include <optional>

#include "compute/conformance/rig.h"

namespace shoal::conformance {

using OpenDevice = std::function<std::unique_ptr<Device>()>;

// Fills a rig, runs ops on it and reads their results. It makes the same inputs on every call.
using Scenario = std::function<Results(Rig&)>;

// One case's run on one back end. Each comparison gets a fresh device.
class Trial {
 public:
  explicit Trial(OpenDevice open) : open_(std::move(open)) {}

  // Names the shape of the comparisons that follow.
  void describe(std::string shape) { shape_ = std::move(shape); }
  bool on_gpu() const { return !open_()->is_host(); }

  void expect_like_reference(const Workload& workload, const Scenario& scenario);
  // Captures the ops of `first`, and replays them on the inputs of `second`. Weights stay as they
  // were, so both must make the same ones.
  void expect_replay_like_reference(const Workload& workload, const Scenario& first,
                                    const Scenario& second);
  // Empty if the back end lacks the workload's shapes.
  std::optional<Rig> open(const Workload& workload);

  Mismatches mismatches;
  int64_t opened = 0;
  std::vector<std::string> refusals;

 private:
  OpenDevice open_;
  std::string shape_;
};

struct Case {
  const char* name;
  void (*run)(Trial&);
};

std::vector<Case> all_cases();

std::vector<Case> attention_cases();
std::vector<Case> dense_cases();
std::vector<Case> index_cases();
std::vector<Case> low_rank_cases();
std::vector<Case> moe_cases();
std::vector<Case> ngram_cases();
std::vector<Case> recurrent_cases();
std::vector<Case> sampling_cases();
std::vector<Case> stream_cases();
std::vector<Case> window_cases();

}  // namespace shoal::conformance

#define SHOAL_CASE(function) \
  ::shoal::conformance::Case { #function, function }
