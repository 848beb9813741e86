#include "compute/conformance/fixture.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cctype>

namespace shoal::conformance {
namespace {

// The cases have these sizes so that they suit no tile, and CUDA has no INT8 kernels.
constexpr const char* kExpectedOnCuda =
    ".* is (5|6|21|22|37|131|133|259|291), but on CUDA it must be .*|"
    "the CUDA back end has no INT8 weights";

void judge(const Trial& trial, const std::string& backend) {
  for (const Mismatch& mismatch : trial.mismatches) ADD_FAILURE() << mismatch.text;
  for (const std::string& refusal : trial.refusals) {
    EXPECT_THAT(backend, testing::StartsWith("cuda")) << refusal;
    EXPECT_THAT(refusal, testing::MatchesRegex(kExpectedOnCuda));
  }
  if (!trial.refusals.empty() && trial.opened == 0 && !testing::Test::HasFailure()) {
    GTEST_SKIP() << trial.refusals.front();
  }
}

// avx512_vnni is avx512 with other integer GEMMs, and emulated_bf16 is baseline with other GEMMs.
bool repeats_another(const Case& each, const std::string& backend) {
  const auto is_in = [&](auto... lists) {
    return (... || (std::ranges::count(lists(), each.run, &Case::run) > 0));
  };
  if (backend == "cpu_avx512_vnni") return !is_in(dense_cases, moe_cases);
  return backend == "cpu_emulated_bf16" && is_in(stream_cases, recurrent_cases, sampling_cases);
}

// One of the product's own cases, on one of the fast back ends.
class Conformance : public testing::Test {
 public:
  Conformance(const Case& tried, std::string backend)
      : case_(tried), backend_(std::move(backend)) {}

  void TestBody() override {
    if (const auto reason = why_unavailable(backend_)) GTEST_SKIP() << *reason;
    if (!tests_all() && repeats_another(case_, backend_)) GTEST_SKIP() << "for make test-all";
    Trial trial([this] { return open_device(backend_, 3); });
    case_.run(trial);
    judge(trial, backend_);
  }

 private:
  Case case_;
  std::string backend_;
};

std::string camel_case(std::string_view name) {
  std::string words;
  for (size_t i = 0; i < name.size(); ++i) {
    const bool starts_word = i == 0 || name[i - 1] == '_';
    if (name[i] != '_') words += starts_word ? static_cast<char>(std::toupper(name[i])) : name[i];
  }
  return words;
}

void register_case(const Case& each, const std::string& backend) {
  const std::string name = camel_case(each.name) + "/" + backend;
  testing::RegisterTest("Conformance", name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
                        [=] { return new Conformance(each, backend); });
}

bool register_cases() {
  for (const Case& each : all_cases()) {
    for (const std::string& backend : cpu_backends_and({"cuda"})) register_case(each, backend);
  }
  for (const Case& each : attention_cases()) register_case(each, "cuda_fa3");
  return true;
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): as GoogleTest's own macros do.
const bool kRegistered = register_cases();

}  // namespace

std::string backend_name(const testing::TestParamInfo<std::string>& info) { return info.param; }

void BackendTest::SetUp() {
  if (const auto reason = why_unavailable(GetParam())) GTEST_SKIP() << *reason;
}

void BackendTest::TearDown() { judge(trial_, GetParam()); }

std::optional<Rig> BackendTest::open(const Workload& workload, int threads) {
  threads_ = threads;
  return trial_.open(workload);
}

INSTANTIATE_TEST_SUITE_P(, Contract, testing::ValuesIn(cpu_backends_and({"reference", "cuda"})),
                         backend_name);

}  // namespace shoal::conformance
