// Which calls DeepGEMM gets. Kernels compute nothing here, but its stand-ins check each launch.

#include <gmock/gmock.h>

#include "base/error.h"
#include "compute/cuda/cuda_device.h"
#include "compute/cuda/cuda_ops.h"
#include "compute/cuda/deep_gemm/kernels.h"
#include "compute/cuda/deep_gemm_calls.h"
#include "compute/cuda/driver/cudart_runtime.h"
#include "compute/cuda/emulator/machine.h"

namespace shoal::cuda::deep {
namespace {

using conformance::deep::Call;
using conformance::deep::calls;
using conformance::deep::linear_call;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr DeepGemmUse kEverything{true, true, true};
constexpr WeightFormat kBlocks = WeightFormat::kBlockFp8;

// Those of the library's kernels that were launched since the last time.
std::set<const void*> take_launched() {
  const Entries all = entries();
  std::set<const void*> listed(all.gemms.begin(), all.gemms.end());
  listed.insert(all.schedules.begin(), all.schedules.end());
  listed.insert(all.scores.begin(), all.scores.end());
  std::erase_if(listed, [](const void* entry) { return !machine().kernels.contains(entry); });
  machine().kernels.clear();
  return listed;
}

std::set<const void*> launched_by(const Call& call, const CudaOptions& options) {
  std::unique_ptr<Device> device = make_device(open_runtime(0), options);
  const conformance::Precision precision = conformance::precision_of(*device);
  conformance::Rig rig(std::move(device), call.workload, precision);
  EXPECT_EQ(rig.device().allocated_bytes(),
            CudaSizing(options.deep_gemm).scratch_bytes(call.workload));
  call.scenario(rig);
  return take_launched();
}

Call call_named(std::string_view name) {
  const std::vector<Call> all = calls();
  return *std::ranges::find(all, name, &Call::name);
}

class DeepGemm : public testing::Test {
 protected:
  void SetUp() override { machine().computes = false; }
  void TearDown() override { reset_machine(); }
};

TEST_F(DeepGemm, ItsConformanceCallsReachEveryKernel) {
  std::set<const void*> reached;
  for (const Call& call : calls()) {
    const std::set<const void*> launched = launched_by(call, {.deep_gemm = kEverything});
    EXPECT_FALSE(launched.empty()) << call.name;
    reached.insert(launched.begin(), launched.end());
  }
  EXPECT_EQ(reached.size(), kGemmBuilds.size() / kSmCounts.size() + 1 + kHeadCounts.size());
}

TEST_F(DeepGemm, EachKindOfCallNeedsItsOwnFlagAndAnSmCountThatIsBuilt) {
  for (const auto& [name, use] : {std::pair{"FeedForward", DeepGemmUse{.dense = true}},
                                  {"ExpertsOfDispatchedRows", {.experts = true}},
                                  {"IndexScores", {.index = true}}}) {
    Call call = call_named(name);
    for (const int sms : {120, 78, 114}) {
      machine().multiprocessors = sms;
      EXPECT_EQ(launched_by(call, {.deep_gemm = use}).empty(), sms == 120) << name;
    }
    const DeepGemmUse others{!use.dense, !use.experts, !use.index};
    EXPECT_THAT(launched_by(call, {.deep_gemm = others}), IsEmpty()) << name;
    EXPECT_THAT(launched_by(call, {.deep_gemm = use, .deep_gemm_failed = true}), IsEmpty()) << name;
    EXPECT_EQ(scratch_bytes(call.workload, others), 0) << name;
    call.workload.deterministic = true;
    EXPECT_THAT(launched_by(call, {.deep_gemm = use}), IsEmpty()) << name;
    EXPECT_EQ(scratch_bytes(call.workload, use), 0) << name;
  }
}

TEST_F(DeepGemm, OursKeepOtherShapes) {
  const MoeWorkload thin{{6, 256, 128, kBlocks}, 9, 4, 144};
  const MoeWorkload odd_tiles{{6, 384, 128, kBlocks}, 9, 4, 150};
  std::vector<Call> others{
      linear_call("few rows", 64, {{128}, 128, kBlocks}, false),
      linear_call("BF16", 70, {{128}, 128}, false),
      linear_call("by channel", 70, {{128}, 128, WeightFormat::kRowFp8}, false),
      linear_call("4 bits", 70, {{128}, 128, WeightFormat::kInt4}, false),
      linear_call("ragged scales", 70, {{72, 128}, 128, kBlocks}, false),
      linear_call("odd outputs", 70, {{67}, 128, kBlocks}, false),
      conformance::deep::index_call("few heads", 8, 64, 5),
      conformance::deep::index_call("small pages", 64, 32, 5),
      conformance::deep::index_call("few pooled keys a page", 64, 128, 5, 4)};
  for (const MoeWorkload& moe : {thin, odd_tiles}) {
    others.push_back({"experts", conformance::deep::workload_with(moe),
                      conformance::deep::experts_scenario(moe, {{2, 100}})});
  }
  for (const Call& call : others) {
    EXPECT_THAT(launched_by(call, {.deep_gemm = kEverything}), IsEmpty()) << call.name;
  }
  EXPECT_FALSE(suits(MatrixLayout{128, int64_t{1} << 17, kBlocks}, 100));
  EXPECT_FALSE(suits(MatrixLayout{int64_t{1} << 31, 128, kBlocks}, 100));
}

TEST_F(DeepGemm, OursKeepABiasAndCallsBesideAnExchange) {
  const MatrixShape shape{{128}, 128, kBlocks};
  const Workload workload = conformance::workload_with(70, shape);
  conformance::Rig rig(make_device(open_runtime(0)), workload, {});
  conformance::Random random(1);
  Linear op{rig.activations<2>({70, 128}),
            rig.random_weights(shape, random),
            {},
            rig.activations<2>({70, 128})};
  const std::unique_ptr<Runtime> runtime = open_runtime(0);
  Queue queue(*runtime);
  const DeepGemmOps library(queue, workload, kEverything);
  EXPECT_TRUE(library.takes(op));
  queue.leave_free(32);
  EXPECT_FALSE(library.takes(op));
  queue.leave_free(0);
  op.bias = rig.list(random.normals(128));
  EXPECT_FALSE(library.takes(op));
}

TEST_F(DeepGemm, AFaultNamesTheFlagThatAvoidsIt) {
  machine().computes = true;  // Kernels leave the trail.
  machine().faults = {"faulting-deep-gemm"};
  for (const auto& [name, flag] : {std::pair{"LinearOfRoundedRows", "fp8-gemm-backend"},
                                   {"FeedForward", "fp8-gemm-backend"},
                                   {"ExpertsWithNoRows", "moe-runner-backend"},
                                   {"IndexScores", "dsa-paged-mqa-logits-backend"}}) {
    EXPECT_THAT([&] { launched_by(call_named(name), {.deep_gemm = kEverything}); },
                testing::ThrowsMessage<Error>(
                    HasSubstr(fmt::format("in DeepGEMM, which --{} shoal avoids", flag))));
  }
}

}  // namespace
}  // namespace shoal::cuda::deep
