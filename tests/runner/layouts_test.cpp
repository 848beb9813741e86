// Every parallel layout against one rank, with the ranks as threads.

#include <gmock/gmock.h>

#include <latch>
#include <thread>

#include "backend/reference/reference_device.h"
#include "comm/in_process_fabric.h"
#include "ops/forwarding_device.h"
#include "runner/bench.h"

namespace shoal {
namespace {

constexpr const char* kSmall = R"({"vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 3,
  "num_attention_heads": 8, "intermediate_size": 16, "q_lora_rank": 8, "kv_lora_rank": 8,
  "qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 4, "moe_intermediate_size": 8,
  "num_experts_per_tok": 3})";
constexpr const char* kCudaSized = R"({"num_attention_heads": 4, "intermediate_size": 512,
  "moe_intermediate_size": 512, "hidden_size": 256, "n_routed_experts": 8,
  "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})";

// Fills fresh memory with NaN, so that a sum or a route that touches padding shows.
class PoisonedDevice final : public ForwardingDevice<PoisonedDevice> {
 public:
  explicit PoisonedDevice(std::unique_ptr<Device> inner) : ForwardingDevice(std::move(inner)) {}

  Buffer allocate(int64_t bytes) override {
    Buffer memory = ForwardingDevice::allocate(bytes);
    const std::vector<std::byte> poison(bytes, std::byte{0xFF});
    upload(memory.get(), poison.data(), bytes);
    const std::unique_ptr<Fence> filled = make_fence();
    filled->record();
    filled->wait();
    return memory;
  }
  void watch(const auto& op) { forward(op); }
};

// Dummy weights, whose router may send every token to the first experts.
class Weights final : public TensorSource {
 public:
  explicit Weights(bool skewed) : skewed_(skewed) {}

  MatrixSource matrix(const TensorName& name, WeightFormat format) override {
    return dummy_->matrix(name, format);
  }
  std::vector<float> vector(const TensorName& name) override {
    std::vector<float> values = dummy_->vector(name);
    if (skewed_ && name.name.ends_with("correction_bias")) std::fill_n(values.begin(), 3, 9.0F);
    return values;
  }

 private:
  bool skewed_;
  std::unique_ptr<TensorSource> dummy_ = std::make_unique<EchoingWeights>();
};

struct Setting {
  std::string device = "reference";
  const char* model = kSmall;
  bool skewed = false;
  bool deterministic = false;
  bool mtp = false;
};

// Requests for each of eight groups. With fewer groups, neighbours' requests go to one.
using Load = std::array<std::vector<Request>, 8>;

Load uneven_load(const std::array<int64_t, 8>& counts, int64_t long_prompt) {
  Load load;
  for (size_t group = 0; group < load.size(); ++group) {
    for (int64_t i = 0; i < counts[group]; ++i) {
      load[group].push_back(scored_request(1 + (i + 2) % 5, 2 + i % 2, 100 * group + i));
    }
  }
  // Its chunks run while other groups decode, and its decode while they are idle.
  load[1].push_back(scored_request(long_prompt, 3, 0));
  return load;
}

// Runs each call on every rank at once.
void on_every_rank(int64_t ranks, const std::function<void(int64_t)>& call) {
  std::vector<std::jthread> threads(ranks);
  for (int64_t rank = 0; rank < ranks; ++rank) threads[rank] = std::jthread(call, rank);
}

// A replica's ranks behind one Executor for each group.
class Replica {
 public:
  Replica(const Setting& setting, const LayoutOptions& layout)
      : meeting_(layout.tp), ranks_(layout.tp) {
    const int64_t groups = layout.dp;
    const PlanOptions options{.layout = layout,
                              .max_total_tokens = 1024,
                              .max_running_requests = 80 * groups,
                              .chunked_prefill_size = 140 * groups,
                              .page_size = 4,
                              .graph_batches = {1, 8},
                              .dispatch_tokens = 12,
                              .mtp = setting.mtp,
                              .draft_tokens = setting.mtp ? 4 : 1,
                              .deterministic = setting.deterministic};
    for (Rank& rank : ranks_) {
      rank.device = std::make_unique<PoisonedDevice>(open_device(setting.device));
    }
    plan_ = make_plan(parse_model_config(kLatentModel, setting.model), options, {false, 64 * kGiB},
                      ranks_[0].device->sizing());
    on_every_rank(layout.tp, [&](int64_t number) {
      Rank& rank = ranks_[number];
      Plan plan = plan_;
      plan.layout.rank = number;
      if (layout.tp > 1) rank.fabric = meeting_.fabric(number, *rank.device);
      Weights weights(setting.skewed);
      rank.runner.emplace(plan, *rank.device, rank.fabric.get(), weights);
    });
  }

  Logprobs2d run(const Load& load) {
    const int64_t groups = plan_.layout.attention_groups;
    std::vector<Scheduler> schedulers;
    while (std::ssize(schedulers) < groups) schedulers.push_back(scheduler_for(plan_));
    Effects effects;
    int64_t requests = 0;
    for (size_t i = 0; i < load.size(); ++i) {
      for (const Request& request : load[i]) {
        schedulers[i * groups / load.size()].apply(
            Submit{RequestId{requests++}, std::make_shared<Request>(request)}, effects);
      }
    }
    while (step(schedulers, effects)) {
    }
    return logprobs_in(effects, 0, requests);
  }

  std::map<RequestId, std::vector<TokenId>> drafts;  // All that were checked.

 private:
  struct Rank {
    std::unique_ptr<Device> device;
    std::unique_ptr<Fabric> fabric;
    std::optional<Runner> runner;
  };

  bool step(std::vector<Scheduler>& schedulers, Effects& effects) {
    std::vector<StepPlan> steps;
    std::vector<StepSize> sizes;
    for (Scheduler& scheduler : schedulers) {
      sizes.push_back(steps.emplace_back(scheduler.plan().value_or(StepPlan{})).size());
    }
    if (std::ranges::max(sizes, {}, &StepSize::tokens).tokens == 0) return false;
    for (StepPlan& step : steps) step.groups = sizes;
    const int64_t ways = plan_.layout.attention_tp;
    std::vector<StepResult> results(ranks_.size());
    on_every_rank(std::ssize(ranks_), [&](int64_t number) {
      results[number] = ranks_[number].runner->launch(steps[number / ways])();
    });
    // The server listens to a group's first rank. Its last must have come to the same answer.
    for (size_t group = 0; group < steps.size(); ++group) {
      if (steps[group].rows.empty()) continue;
      for (const StepRow& row : steps[group].rows) {
        std::ranges::copy(row.drafts, std::back_inserter(drafts[row.owner]));
      }
      schedulers[group].apply(results[group * ways + steps_++ % 2 * (ways - 1)], effects);
    }
    return true;
  }

  InProcessRanks meeting_;
  std::vector<Rank> ranks_;
  Plan plan_;
  int64_t steps_ = 0;
};

std::vector<LayoutOptions> every_layout(int64_t tp) {
  std::vector<LayoutOptions> layouts{{.tp = tp, .dp_attention = true}};
  const auto vary = [&]<class T>(T LayoutOptions::* field, std::initializer_list<T> values) {
    for (LayoutOptions layout : std::exchange(layouts, {})) {
      for (const T value : values) {
        layout.*field = value;
        layouts.push_back(layout);
      }
    }
  };
  using enum ExpertExchange;
  vary(&LayoutOptions::dp, {1L, 2L, 4L, 8L});
  vary(&LayoutOptions::ep, {1L, 2L, 4L, 8L});
  vary(&LayoutOptions::exchange, {kGather, kNormal, kLowLatency, kAuto});
  vary(&LayoutOptions::replicate_dense, {false, true});
  vary(&LayoutOptions::dp_lm_head, {false, true});
  vary(&LayoutOptions::redundant_experts, {0L, 8L});
  std::erase_if(layouts, [&](const LayoutOptions& layout) {
    return layout.dp > tp || layout.ep > tp || (layout.exchange != kGather && layout.ep < tp) ||
           (layout.dp_lm_head && layout.dp == 1);
  });
  return layouts;
}

std::string name_of(const LayoutOptions& layout) {
  return fmt::format("tp {}, dp {}, ep {}, exchange {}, whole dense {}, dp head {}, {} redundant",
                     layout.tp, layout.dp, layout.ep, static_cast<int>(layout.exchange),
                     layout.replicate_dense, layout.dp_lm_head, layout.redundant_experts);
}

// Rising. A missing or NaN value counts as infinite.
std::vector<float> errors_between(const Logprobs2d& actual, const Logprobs2d& expected) {
  std::vector<float> errors;
  for (size_t i = 0; i < expected.size(); ++i) {
    for (size_t j = 0; j < expected[i].size(); ++j) {
      const float error = j < actual[i].size() ? std::abs(actual[i][j] - expected[i][j]) : NAN;
      errors.push_back(std::isnan(error) ? INFINITY : error);
    }
  }
  std::ranges::sort(errors);
  return errors;
}

bool splits_no_sum(const LayoutOptions& layout) {
  return layout.dp == layout.tp && layout.ep == layout.tp && layout.replicate_dense;
}

constexpr std::array<int64_t, 8> kUneven{0, 1, 7, 0, 3, 0, 0, 64};

using RanksAndSkew = std::tuple<int64_t, bool>;
class EveryLayout : public testing::TestWithParam<RanksAndSkew> {};

TEST_P(EveryLayout, AgreesWithOneRank) {
  const auto [ranks, skewed] = GetParam();
  const Setting setting{.skewed = skewed};
  const Load load = uneven_load(kUneven, 170);
  const Logprobs2d expected = Replica(setting, {}).run(load);
  for (const LayoutOptions& layout : every_layout(ranks)) {
    EXPECT_LT(errors_between(Replica(setting, layout).run(load), expected).back(), 2e-5)
        << name_of(layout);
  }
}

INSTANTIATE_TEST_SUITE_P(Ranks, EveryLayout,
                         testing::Values(RanksAndSkew{2, false}, RanksAndSkew{4, true},
                                         RanksAndSkew{8, false}),
                         [](const testing::TestParamInfo<RanksAndSkew>& info) {
                           return std::to_string(std::get<0>(info.param)) +
                                  (std::get<1>(info.param) ? "_AllToThreeExperts"
                                                           : "_VariedExperts");
                         });

TEST(Deterministic, LayoutsThatSplitNoSumGiveOneRanksBits) {
  const Load load = uneven_load(kUneven, 170);
  for (const char* device : {"reference", "cpu"}) {
    const Setting setting{.device = device, .deterministic = true};
    const Logprobs2d expected = Replica(setting, {}).run(load);
    for (const LayoutOptions& layout : every_layout(8)) {
      if (!splits_no_sum(layout)) continue;
      EXPECT_TRUE(Replica(setting, layout).run(load) == expected) << device << name_of(layout);
    }
  }
}

TEST(Deterministic, EveryLayoutGivesARequestTheSameBitsInAnyBatchAndGroup) {
  const Load crowd = uneven_load({0, 0, 7, 0, 3, 0, 0, 9}, 20);
  Load alone;
  alone.back() = crowd[1];
  for (const LayoutOptions& layout : every_layout(4)) {
    if (layout.redundant_experts > 0) continue;
    Replica replica({.device = "cpu", .deterministic = true}, layout);
    EXPECT_TRUE(replica.run(crowd)[0] == replica.run(alone)[0]) << name_of(layout);
  }
}

TEST(Layouts, EveryOneDraftsWhatOneRankDraftsAndGivesTheSameOutput) {
  Load load = uneven_load({0, 1, 2, 0, 0, 0, 0, 9}, 150);
  uint64_t seed = 0;
  for (std::vector<Request>& requests : load) {
    for (Request& request : requests) request.sampling = {.max_new_tokens = 12, .seed = ++seed};
  }
  const Logprobs2d expected = Replica({}, {}).run(load);
  Replica one_rank({.mtp = true}, {});
  one_rank.run(load);
  ASSERT_GT(one_rank.drafts.at(RequestId{0}).size(), 3);
  for (const LayoutOptions& layout : every_layout(4)) {
    Replica replica({.mtp = true}, layout);
    EXPECT_LT(errors_between(replica.run(load), expected).back(), 2e-5) << name_of(layout);
    EXPECT_EQ(replica.drafts, one_rank.drafts) << name_of(layout);
  }
}

// Eight values do not split 16 ways, so each rank holds the shared expert whole.
TEST(Layouts, AWholeSharedExpertIsAddedOnce) {
  const Load load = uneven_load(kUneven, 20);
  const LayoutOptions layout{.tp = 16, .dp = 2, .ep = 4, .dp_attention = true};
  EXPECT_LT(errors_between(Replica({}, layout).run(load), Replica({}, {}).run(load)).back(), 2e-5);
}

class GpuLayouts : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const auto reason = why_unavailable(GetParam())) GTEST_SKIP() << *reason;
  }

  // The bound is the one for FP8 activations in the comparisons with transformers.
  static void expect_like_one_rank(const std::vector<LayoutOptions>& layouts, const Load& load,
                                   bool skewed) {
    const Setting setting{.device = "cuda", .model = kCudaSized, .skewed = skewed};
    const Logprobs2d expected = Replica(setting, {}).run(load);
    for (const LayoutOptions& layout : layouts) {
      const std::vector<float> errors =
          errors_between(Replica(setting, layout).run(load), expected);
      // Dummy layers move the logits little, so a lost part would pass a looser bound.
      EXPECT_LT(errors[errors.size() / 2], 0.01) << name_of(layout);
      EXPECT_LT(errors.back(), 0.15) << name_of(layout);
    }
  }
};

TEST_P(GpuLayouts, TheWholeMatrixAgreesWithOneRank) {
  for (const bool skewed : {false, true}) {
    expect_like_one_rank(every_layout(4), uneven_load(kUneven, 170), skewed);
  }
}

TEST_P(GpuLayouts, SplitSumsAgreeWithOneRank) {
  expect_like_one_rank({{.tp = 2}, {.tp = 2, .dp = 2, .ep = 2, .dp_attention = true}},
                       uneven_load({0, 0, 0, 0, 0, 0, 0, 1}, 14), false);
}

TEST_P(GpuLayouts, Fp8DispatchAddsNoRounding) {
  const Setting setting{.device = "cuda", .model = kCudaSized};
  const Load load = uneven_load({}, 14);
  const LayoutOptions layout{.tp = 2,
                             .dp = 2,
                             .ep = 2,
                             .dp_attention = true,
                             .replicate_dense = true,
                             .exchange = ExpertExchange::kLowLatency};
  EXPECT_EQ(Replica(setting, layout).run(load), Replica(setting, {}).run(load));
}

INSTANTIATE_TEST_SUITE_P(, GpuLayouts, testing::Values("cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace shoal
