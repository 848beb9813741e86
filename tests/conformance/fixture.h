#pragma once

#include <gtest/gtest.h>

#include <optional>

#include "conformance/rig.h"
#include "support/devices.h"

namespace shoal::conformance {

// A small workload with no weights, for a test to add to.
Workload workload_of(int64_t tokens);

// Fills a rig, runs ops on it and reads their results. It makes the same inputs on every call.
using Scenario = std::function<Results(Rig&)>;

std::string backend_name(const testing::TestParamInfo<std::string>& info);

class BackendTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  void TearDown() override;

  // Empty if the back end refuses the workload, which only CUDA may.
  std::optional<Rig> open(const Workload& workload, int threads = 3);

 private:
  int opened_ = 0;
  int refused_ = 0;
};

// The fast back ends, against `reference`.
class Conformance : public BackendTest {
 protected:
  void expect_like_reference(const Workload& workload, const Scenario& scenario);
  // Captures the ops of `first`, and replays them on the inputs of `second`. Weights stay as they
  // were, so both must make the same ones.
  void expect_replay_like_reference(const Workload& workload, const Scenario& first,
                                    const Scenario& second);
};

// Every back end, `reference` too, against answers that are known without it.
class Contract : public BackendTest {};

}  // namespace shoal::conformance
