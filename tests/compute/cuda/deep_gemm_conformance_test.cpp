#include "compute/conformance/fixture.h"
#include "compute/cuda/deep_gemm_calls.h"

namespace shoal::conformance::deep {
namespace {

class DeepGemmCalls : public testing::TestWithParam<Call> {};

TEST_P(DeepGemmCalls, AgreeWithTheReference) {
  if (const auto reason = why_unavailable("cuda_deep_gemm")) GTEST_SKIP() << *reason;
  const Call& call = GetParam();
  Trial trial([] { return open_device("cuda_deep_gemm"); });
  if (call.captured) {
    trial.expect_replay_like_reference(call.workload, call.captured, call.scenario);
  } else {
    trial.expect_like_reference(call.workload, call.scenario);
  }
  EXPECT_EQ(trial.opened, 1);
  for (const Mismatch& mismatch : trial.mismatches) ADD_FAILURE() << mismatch.text;
}

INSTANTIATE_TEST_SUITE_P(, DeepGemmCalls, testing::ValuesIn(calls()),
                         [](const auto& each) { return each.param.name + "_cuda_deep_gemm"; });

}  // namespace
}  // namespace shoal::conformance::deep
