// One user's speed is bound by the number of kernels in a step as much as by their bytes.

#include <gtest/gtest.h>

#include "bench/gpu/short_models.h"
#include "compute/cuda/cuda_device.h"
#include "compute/cuda/cuda_sizing.h"
#include "compute/cuda/driver/cudart_runtime.h"
#include "compute/cuda/emulator/machine.h"
#include "compute/cuda/hybrid_models.h"
#include "runtime/runner/bench.h"

namespace shoal::cuda {
namespace {

int64_t decode_launches(const ModelConfig& model, int32_t batch) {
  PlanOptions options{.context_length = 4096, .max_total_tokens = 1 << 16};
  options.graphs = false;
  const MemoryPlan plan =
      make_plan(model, options, {.gpu = true, .memory_bytes = 80 * kGiB}, CudaSizing());
  const std::unique_ptr<Device> device = make_device(open_runtime(0));
  Runner runner(plan, *device, nullptr, *dummy_source());
  StepPlan step;
  for (int32_t index = 0; index < batch; ++index) {
    StepRow& row = step.rows.emplace_back(std::make_shared<Request>(), index);
    row.first_position = 4000;
    row.tokens = {TokenRef::known(0)};
    row.pages.assign(ceil_div(row.length(), plan.limits.page_size), PageId{1});
    if (plan.window_pages > 0) row.window_pages = row.pages;
    row.state = {slot_of_request(index), kReservedPage, 3984, 3984};
    row.samples = true;
  }
  machine().launches = 0;
  runner.launch(std::move(step));
  return machine().launches;
}

// Of R1, cut to these layers and with few experts.
int64_t decode_launches(int dense_layers, int expert_layers, int32_t batch) {
  return decode_launches(
      bench::short_r1(fmt::format(
          R"({{"num_hidden_layers": {}, "first_k_dense_replace": {}, "vocab_size": 1024,
           "intermediate_size": 2048, "moe_intermediate_size": 256, "n_routed_experts": 16,
           "num_attention_heads": 16}})",
          dense_layers + expert_layers, dense_layers)),
      batch);
}

TEST(GpuLaunches, ADecodeStepOfR1HasThisManyForEachLayer) {
  machine().computes = false;
  const int64_t two_layers = decode_launches(1, 1, 1);
  EXPECT_EQ(decode_launches(2, 1, 1) - two_layers, 13);
  EXPECT_EQ(decode_launches(1, 2, 1) - two_layers, 17);
  EXPECT_EQ(decode_launches(1, 2, 8) - decode_launches(1, 1, 8), 18);
  reset_machine();
}

// As on one of eight ranks, with one of the output's groups. Each further group adds two.
TEST(GpuLaunches, ADecodeStepOfV4HasThisManyForEachKindOfLayer) {
  machine().computes = false;
  const auto launches = [](int layers, int ratio, int groups) {
    return decode_launches(
        bench::short_v4(fmt::format(
            R"({{"num_hidden_layers": {}, "compress_ratios": [0, {}], "o_groups": {},
             "vocab_size": 1024, "moe_intermediate_size": 256, "n_routed_experts": 8,
             "num_attention_heads": 8}})",
            layers, ratio, groups)),
        1);
  };
  const int64_t one_layer = launches(1, 0, 1);
  EXPECT_EQ(launches(2, 0, 1) - one_layer, 21);
  EXPECT_EQ(launches(2, 128, 1) - one_layer, 23);
  EXPECT_EQ(launches(2, 4, 1) - one_layer, 29);
  EXPECT_EQ(launches(1, 0, 2) - one_layer, 2);
  reset_machine();
}

// Each kind is counted as a third layer, with experts.
TEST(GpuLaunches, ADecodeStepOfAHybridHasThisManyForEachKindOfLayer) {
  machine().computes = false;
  const auto launches = [](std::string overrides) {
    overrides.insert(1, R"("max_position_embeddings": 4096, )");
    const int64_t two_layers = decode_launches(parse_model_config(kLatentModel, overrides), 1);
    overrides.insert(1, R"("num_hidden_layers": 3, )");
    const size_t second = overrides.find(", ", overrides.find("linear_attention"));
    const size_t end = overrides.find(']', second);
    std::vector<int64_t> counts;
    for (const std::string& kind :
         {std::string(R"(, "linear_attention")"), overrides.substr(second, end - second)}) {
      const std::string longer = std::string(overrides).insert(end, kind);
      counts.push_back(decode_launches(parse_model_config(kLatentModel, longer), 1) - two_layers);
    }
    return counts;
  };
  EXPECT_EQ(launches(kQwenHybrid), (std::vector<int64_t>{16, 18}));
  EXPECT_EQ(launches(kGlmHybrid), (std::vector<int64_t>{19, 27}));
  EXPECT_EQ(launches(kKimiHybrid), (std::vector<int64_t>{19, 23}));
  reset_machine();
}

}  // namespace
}  // namespace shoal::cuda
