#include "conformance/fixture.h"

#include "backend/cpu/cpu_device.h"
#include "backend/cuda/cuda_module.h"
#include "backend/reference/reference_device.h"
#include "base/error.h"

namespace shoal::conformance {
namespace {

constexpr std::string_view kCpuPrefix = "cpu_";

std::unique_ptr<Device> open_device(const std::string& backend, int threads) {
  if (backend == "reference") return make_reference_device();
  if (backend != "cuda") return make_cpu_device({threads, backend.substr(kCpuPrefix.size())});
  return open_cuda_device(cuda_module_path(), 0);
}

void expect_close(const Results& actual, const Results& expected) {
  ASSERT_FALSE(expected.empty());
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_EQ(describe_difference(actual[i], expected[i]), "") << "in " << expected[i].name;
  }
}

}  // namespace

std::vector<std::string> cpu_backends_and(std::vector<std::string> others) {
  for (const std::string& set : cpu_instruction_sets())
    others.push_back(std::string(kCpuPrefix) + set);
  return others;
}

std::string backend_name(const testing::TestParamInfo<std::string>& info) { return info.param; }

Workload workload_of(int64_t tokens) {
  return {.max_tokens = tokens,
          .max_sequences = tokens,
          .max_length = 64,
          .max_logit_rows = 1,
          .page_size = 16,
          .hidden = 128,
          .vocab = 128};
}

void BackendTest::SetUp() {
  try {
    open_device(GetParam(), 1);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnavailable) throw;
    GTEST_SKIP() << error.what();
  }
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
