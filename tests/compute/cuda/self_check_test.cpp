// The check at start-up, on the emulated GPU.

#include <gmock/gmock.h>

#include "bench/gpu/short_models.h"
#include "compute/conformance/scenarios.h"
#include "compute/cuda/cuda_device.h"
#include "compute/cuda/cuda_sizing.h"
#include "compute/cuda/deep_gemm/kernels.h"
#include "compute/cuda/driver/cudart_runtime.h"
#include "compute/cuda/emulator/machine.h"
#include "compute/cuda/hybrid_models.h"
#include "runtime/check/kernels.h"
#include "runtime/runner/bench.h"

namespace shoal::cuda {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::Field;
using testing::HasSubstr;
using testing::IsSubsetOf;

MemoryPlan gpu_plan(const ModelConfig& model, const PlanOptions& options) {
  return make_plan(model, options, {.gpu = true, .memory_bytes = 80 * kGiB}, CudaSizing());
}

conformance::Mismatches check_small_model(const char* overrides) {
  const MemoryPlan plan = gpu_plan(parse_model_config(kLatentModel, overrides),
                                   {.max_running_requests = 2, .chunked_prefill_size = 8});
  return check::check_kernels(plan, make_device(open_runtime(0)));
}

void run_steps_of_every_size(const MemoryPlan& plan, Device& device) {
  Runner runner(plan, device, nullptr, *dummy_source());
  for (int64_t tokens = 1; tokens <= plan.limits.context_length; tokens += 1 + tokens / 16) {
    StepPlan step;
    StepRow& row = step.rows.emplace_back(std::make_shared<Request>(scored_request(tokens, 1, 0)));
    row.tokens.assign(tokens, TokenRef::known(0));
    row.pages.assign(ceil_div(tokens, plan.limits.page_size), PageId{1});
    if (plan.window_pages > 0) row.window_pages = row.pages;
    row.state = {.slot = slot_of_request(0),
                 .to = static_cast<int32_t>(settled_position(tokens - 1))};
    row.samples = true;
    runner.launch(std::move(step));
  }
}

class GpuSelfCheck : public testing::Test {
 protected:
  void TearDown() override { reset_machine(); }
};

TEST_F(GpuSelfCheck, SoundKernelsPassWithinTheirTolerances) {
  for (const char* model : {kFp8, kGrouped, kWideNorm, kSparse}) {
    for (const auto& mismatch : check_small_model(model)) ADD_FAILURE() << mismatch.text;
  }
}

TEST_F(GpuSelfCheck, GgufFormatsPassAndTheirEmbeddingIsTried) {
  MemoryPlan plan = gpu_plan(parse_model_config(kLatentModel, "{}"),
                             {.max_running_requests = 2, .chunked_prefill_size = 8});
  plan.head.format = WeightFormat::kQ6K;
  for (MatrixShape& shape : plan.workload.matrices) shape.format = WeightFormat::kQ4K;
  plan.workload.dense_ffns.at(0).down_format = WeightFormat::kQ50;
  plan.workload.moe.at(0).experts.format = WeightFormat::kIq4Nl;
  plan.workload.mla.at(0).up.transposed_keys = WeightFormat::kQ80;
  for (const auto& mismatch : check::check_kernels(plan, make_device(open_runtime(0))))
    ADD_FAILURE() << mismatch.text;
  const std::set<const void*> checked = std::exchange(machine().kernels, {});

  conformance::Rig rig(make_device(open_runtime(0)), plan.workload, {});
  embed(rig, conformance::Batch({{1, 1}}, 16), 8, plan.model.hidden, 0, WeightFormat::kQ2K);
  EXPECT_THAT(machine().kernels, AllOf(testing::SizeIs(1), IsSubsetOf(checked)));
}

// The library has the prefills of dense MLA and of grouped heads of 128, unless bits must not vary.
TEST_F(GpuSelfCheck, ItTriesEachOpThatFlashAttentionTakes) {
  machine().faults = {"wrong-fa3"};
  const auto wrong_ops = [](const std::string& overrides, const PlanOptions& options) {
    std::set<std::string> ops;
    const MemoryPlan plan = gpu_plan(parse_model_config(kLatentModel, overrides), options);
    for (const auto& mismatch :
         check::check_kernels(plan, make_device(open_runtime(0), {.fa3 = true}))) {
      ops.insert(mismatch.text.substr(0, mismatch.text.find(' ')));
    }
    return ops;
  };
  const PlanOptions usual{.max_running_requests = 2, .chunked_prefill_size = 128};
  EXPECT_THAT(wrong_ops("{}", usual), testing::ElementsAre("MlaPrefill"));
  std::string wide = kGrouped;
  wide.replace(wide.find("64"), 2, "128");
  EXPECT_THAT(wrong_ops(wide, usual), testing::ElementsAre("GqaAttention"));
  EXPECT_THAT(wrong_ops(kGrouped, usual), testing::IsEmpty());
  wide.replace(wide.find("128"), 3, "256");
  EXPECT_THAT(wrong_ops(wide, usual), testing::IsEmpty());
  EXPECT_THAT(wrong_ops(kSparse, usual), testing::IsEmpty());
  PlanOptions same_bits = usual;
  same_bits.deterministic = true;
  EXPECT_THAT(wrong_ops("{}", same_bits), testing::IsEmpty());
}

TEST_F(GpuSelfCheck, ItTriesEachKernelOfDeepGemmThatAStepLaunches) {
  machine().computes = false;
  ModelConfig model = parse_model_config(kLatentModel, R"({
      "model_type": "deepseek_v32", "index_n_heads": 32, "index_head_dim": 128, "index_topk": 32,
      "hidden_size": 256, "moe_intermediate_size": 128, "intermediate_size": 2048,
      "max_position_embeddings": 4096, "num_hidden_layers": 3,
      "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})");
  const CudaOptions options{.deep_gemm = {true, true, true}};
  const MemoryPlan plan =
      make_plan(model, {.max_total_tokens = 1 << 14}, {.gpu = true, .memory_bytes = 80 * kGiB},
                CudaSizing(options.deep_gemm));
  check::check_kernels(plan, make_device(open_runtime(0), options));
  const std::set<const void*> checked = std::exchange(machine().kernels, {});
  run_steps_of_every_size(plan, *make_device(open_runtime(0), options));
  const deep::Entries library = deep::entries();
  EXPECT_THAT(machine().kernels,
              testing::IsSupersetOf({library.gemms[0], library.gemms[3], library.scores[1]}));
  EXPECT_THAT(machine().kernels, IsSubsetOf(checked));
}

TEST_F(GpuSelfCheck, ATensorMapWithAWrongStrideIsAGrossError) {
  machine().faults = {"wrong-stride"};
  EXPECT_THAT(check_small_model(kGrouped),
              Contains(AllOf(Field(&conformance::Mismatch::gross, true),
                             Field(&conformance::Mismatch::text, HasSubstr("Linear (128 in")))));
}

// Kernels are only listed here, so models have their real widths and steps their real sizes.
TEST_F(GpuSelfCheck, EveryKernelThatAStepOfAnySizeLaunchesIsChecked) {
  machine().computes = false;
  ModelConfig r1 = bench::short_r1();
  r1.vocab = 16'384;
  r1.moe->experts = 16;
  const ModelConfig v4_shard = bench::short_v4(R"({"vocab_size": 1024, "n_routed_experts": 8,
      "num_attention_heads": 8, "o_groups": 1, "moe_intermediate_size": 256})");
  const PlanOptions limits{.context_length = 4096, .max_total_tokens = 1 << 16};
  for (const MemoryPlan& plan :
       {gpu_plan(r1, limits), gpu_plan(v4_shard, limits),
        gpu_plan(parse_model_config(kLatentModel, kGrouped), {}),
        gpu_plan(parse_model_config(kLatentModel, kWideNorm), {}),
        gpu_plan(parse_model_config(kLatentModel, kSparse), {.fp8_kv = true}),
        gpu_plan(parse_model_config(kLatentModel, kQwenHybrid), {}),
        gpu_plan(parse_model_config(kLatentModel, kGlmHybrid), {.fp8_kv = true}),
        gpu_plan(parse_model_config(kLatentModel, kKimiHybrid), {}),
        gpu_plan(parse_model_config(kLatentModel, kBorrowing), {})}) {
    machine().kernels.clear();
    check::check_kernels(plan, make_device(open_runtime(0)));
    const std::set<const void*> checked = std::exchange(machine().kernels, {});

    run_steps_of_every_size(plan, *make_device(open_runtime(0)));
    EXPECT_GT(machine().kernels.size(), 10U);
    EXPECT_THAT(machine().kernels, IsSubsetOf(checked)) << plan.model.model_type;
  }
}

// The stand-in gives each kernel of a graph what drivers before 550 do.
TEST_F(GpuSelfCheck, ThePlansReserveCoversItsGraphs) {
  machine().computes = false;
  for (const char* overrides : {kFp8, kGrouped, kWideNorm, kSparse, kWindowed, kQwenHybrid,
                                kGlmHybrid, kKimiHybrid, kBorrowing}) {
    ModelConfig model = parse_model_config(kLatentModel, overrides);
    const bool mtp = overrides == kFp8 || overrides == kWindowed;
    const PlanOptions options{.max_total_tokens = 4096, .mtp = mtp, .draft_tokens = mtp ? 4 : 1};
    const auto reserve = [&](const PlanOptions& wanted) {
      return gpu_plan(model, wanted).bytes.reserve;
    };
    PlanOptions no_graphs = options;
    no_graphs.graphs = false;
    const std::unique_ptr<Device> device = make_device(open_runtime(0));
    machine().graph_bytes = 0;
    const Runner runner(gpu_plan(model, options), *device, nullptr, *dummy_source());
    EXPECT_GT(machine().graph_bytes, 0);
    EXPECT_LE(machine().graph_bytes, reserve(options) - reserve(no_graphs)) << model.model_type;
  }
}

}  // namespace
}  // namespace shoal::cuda
