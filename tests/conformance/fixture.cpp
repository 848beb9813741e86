#include "conformance/fixture.h"

namespace shoal::conformance {
namespace {

void expect_close(const Results& actual, const Results& expected) {
  ASSERT_FALSE(expected.empty());
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_EQ(describe_difference(actual[i], expected[i]), "") << "in " << expected[i].name;
  }
}

}  // namespace

std::string backend_name(const testing::TestParamInfo<std::string>& info) { return info.param; }

Workload workload_of(int64_t tokens) {
  return {.max_tokens = tokens, .max_length = 64, .max_logit_rows = 1, .hidden = 128, .vocab = 128};
}

void BackendTest::SetUp() {
  if (const auto reason = why_unavailable(GetParam())) GTEST_SKIP() << *reason;
}

void BackendTest::TearDown() {
  if (refused_ > 0 && opened_ == 0) GTEST_SKIP() << "the back end refuses all of these shapes";
}

std::optional<Rig> BackendTest::open(const Workload& workload, int threads) {
  std::unique_ptr<Device> device = open_device(GetParam(), threads);
  const Sizing& sizing = device->sizing();
  try {
    sizing.check_supported(workload);
  } catch (const Error& error) {
    EXPECT_EQ(GetParam(), "cuda") << error.what();
    fmt::print("skipping a shape: {}\n", error.what());
    ++refused_;
    return std::nullopt;
  }
  ++opened_;
  const Precision precision{
      .activation = sizing.activation_type(),
      .cache = sizing.cache_type(),
      .operand = GetParam().ends_with("bf16") ? DType::kBF16 : sizing.activation_type(),
      .quantizes_activations = sizing.quantizes_activations()};
  return std::make_optional<Rig>(std::move(device), workload, precision);
}

void Conformance::expect_like_reference(const Workload& workload, const Scenario& scenario) {
  std::optional<Rig> rig = open(workload);
  if (!rig) return;
  Rig reference(make_reference_device(), workload, rig->precision());
  expect_close(scenario(*rig), scenario(reference));
}

void Conformance::expect_replay_like_reference(const Workload& workload, const Scenario& first,
                                               const Scenario& second) {
  std::optional<Rig> rig = open(workload);
  if (!rig) return;
  rig->start_capture();
  first(*rig);
  rig->start_replay();
  Rig reference(make_reference_device(), workload, rig->precision());
  expect_close(second(*rig), second(reference));
}

INSTANTIATE_TEST_SUITE_P(, Conformance, testing::ValuesIn(cpu_backends_and({"cuda"})),
                         backend_name);
INSTANTIATE_TEST_SUITE_P(, Contract, testing::ValuesIn(cpu_backends_and({"reference", "cuda"})),
                         backend_name);

}  // namespace shoal::conformance
