// Every parallel layout against one rank, with the ranks as threads.

#include <gmock/gmock.h>

#include <set>

#include "runtime/runner/replica.h"

namespace shoal {
namespace {

Load uneven_load(const std::array<int64_t, 8>& counts, int64_t long_prompt) {
  Load load(counts.size());
  for (size_t group = 0; group < load.size(); ++group) {
    for (int64_t i = 0; i < counts[group]; ++i) {
      load[group].push_back(scored_request(1 + (i + 2) % 5, 2 + i % 2, 100 * group + i));
    }
  }
  // Its chunks run while other groups decode, and its decode while they are idle.
  load[1].push_back(scored_request(long_prompt, 3, 0));
  return load;
}

// A few of the layouts, in which any two values still meet if they can.
std::vector<LayoutOptions> covering_pairs(const std::vector<LayoutOptions>& layouts) {
  using Pair = std::tuple<size_t, int64_t, size_t, int64_t>;
  std::set<Pair> met;
  const auto new_pairs = [&](const LayoutOptions& layout) {
    const std::array<int64_t, 7> values{layout.dp,
                                        layout.nodes,
                                        layout.ep,
                                        static_cast<int64_t>(layout.exchange),
                                        layout.replicate_dense,
                                        layout.dp_lm_head,
                                        layout.redundant_experts};
    std::set<Pair> pairs;
    for (size_t i = 0; i < values.size(); ++i) {
      for (size_t j = 0; j < i; ++j) {
        if (const Pair pair{i, values[i], j, values[j]}; !met.contains(pair)) pairs.insert(pair);
      }
    }
    return pairs;
  };
  for (std::vector<LayoutOptions> chosen;;) {
    const LayoutOptions best =
        std::ranges::max(layouts, {}, [&](const auto& layout) { return new_pairs(layout).size(); });
    if (new_pairs(best).empty()) return chosen;
    met.merge(new_pairs(best));
    chosen.push_back(best);
  }
}

std::vector<LayoutOptions> every_layout(int64_t tp,
                                        bool (*wanted)(const LayoutOptions&) = nullptr) {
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
  vary(&LayoutOptions::nodes, {1L, 2L});
  vary(&LayoutOptions::exchange, {kGather, kNormal, kLowLatency, kAuto});
  vary(&LayoutOptions::replicate_dense, {false, true});
  vary(&LayoutOptions::dp_lm_head, {false, true});
  vary(&LayoutOptions::redundant_experts, {0L, 8L});
  std::erase_if(layouts, [&](const LayoutOptions& layout) {
    return layout.dp > tp || layout.ep > tp || (layout.exchange != kGather && layout.ep < tp) ||
           (layout.nodes > 1 && (layout.exchange == kGather || layout.exchange == kLowLatency)) ||
           (layout.dp_lm_head && layout.dp == 1) || (wanted != nullptr && !wanted(layout));
  });
  return tests_all() ? layouts : covering_pairs(layouts);
}

std::string name_of(const LayoutOptions& layout) {
  return fmt::format(
      "tp {} on {} nodes, dp {}, ep {}, exchange {}, whole dense {}, dp head {}, {} redundant, pp "
      "{}, cp {}, KV {} ways",
      layout.tp, layout.nodes, layout.dp, layout.ep, static_cast<int>(layout.exchange),
      layout.replicate_dense, layout.dp_lm_head, layout.redundant_experts, layout.pp, layout.cp,
      layout.kv_ways);
}

// Stages, shared rows and split KV, alone and with the rest.
std::vector<LayoutOptions> long_context_layouts() {
  using enum ExpertExchange;
  return {{.pp = 2},
          {.tp = 2, .ep = 2, .pp = 2},
          {.tp = 4, .dp = 2, .ep = 4, .dp_attention = true, .exchange = kAuto, .pp = 2},
          {.tp = 2, .cp = 2},
          {.tp = 4, .cp = 2},
          {.tp = 4, .ep = 4, .replicate_dense = true, .exchange = kAuto, .cp = 4},
          {.tp = 4, .kv_ways = 4},
          {.tp = 4, .kv_ways = 2},
          {.tp = 4, .cp = 2, .kv_ways = 2},
          {.tp = 4, .dp = 2, .dp_attention = true, .kv_ways = 2},
          {.tp = 4,
           .dp = 2,
           .ep = 4,
           .dp_attention = true,
           .exchange = kAuto,
           .pp = 2,
           .cp = 2,
           .kv_ways = 2}};
}

// Those with one rank's bits.
std::vector<LayoutOptions> exact_long_context_layouts() {
  return {{.pp = 2},
          {.tp = 2, .ep = 2, .replicate_dense = true, .cp = 2},
          {.tp = 2, .ep = 2, .replicate_dense = true, .pp = 2, .cp = 2, .kv_ways = 2}};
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

// Ranks, and whether the router is skewed and the setting restless.
using Variant = std::tuple<int64_t, bool, bool>;
class EveryLayout : public testing::TestWithParam<Variant> {};

TEST_P(EveryLayout, AgreesWithOneRank) {
  const auto [ranks, skewed, restless] = GetParam();
  const Setting setting{.skewed = skewed, .restless = restless};
  const Load load = uneven_load(kUneven, 170);
  Replica one_rank(setting, {});
  const Logprobs2d expected = one_rank.run(load);
  for (const LayoutOptions& layout : every_layout(ranks)) {
    SCOPED_TRACE(name_of(layout));
    Replica replica(setting, layout);
    EXPECT_LT(errors_between(replica.run(load), expected).back(), 2e-5);
    EXPECT_EQ(replica.load_of_last_layer, one_rank.load_of_last_layer);
    EXPECT_EQ(replica.halved_steps > 0, restless && layout.exchange != ExpertExchange::kGather);
  }
}

INSTANTIATE_TEST_SUITE_P(Ranks, EveryLayout,
                         testing::Values(Variant{2, false, false}, Variant{4, true, false},
                                         Variant{4, false, true}, Variant{8, false, false}),
                         [](const testing::TestParamInfo<Variant>& info) {
                           return fmt::format(
                               "{}_{}{}", std::get<0>(info.param),
                               std::get<1>(info.param) ? "AllToThreeExperts" : "VariedExperts",
                               std::get<2>(info.param) ? "_HalvedAndMoving" : "");
                         });

TEST(Layouts, EveryOneRunsLayersOfMixedKinds) {
  Setting setting{.layers = parse_model_config(kLatentModel, kSmall).layers, .restless = true};
  const MlaSpec sparse{4, 6, 12, 4, 2, 2, /*top_k=*/5, IndexerSpec{2, 4}};
  MlaSpec borrowing = sparse;
  borrowing.indexer.reset();
  const FfnSpec experts = setting.layers[1].ffn;
  setting.layers[1] = {GqaSpec{.heads = 4, .kv_heads = 2, .head_dim = 6}, MoeSpec{.width = 12}};
  setting.layers.insert(setting.layers.end(), {{sparse, experts}, {borrowing, experts}});
  const Load load = uneven_load({0, 1, 7, 0, 3, 0, 0, 9}, 40);
  const Logprobs2d expected = Replica(setting, {}).run(load);
  for (const auto& layouts : {every_layout(4), long_context_layouts()}) {
    for (const LayoutOptions& layout : layouts) {
      EXPECT_LT(errors_between(Replica(setting, layout).run(load), expected).back(), 2e-5)
          << name_of(layout);
    }
  }
}

// Each layer has another home. The first step's prompts are too many to borrow for, and are more
// rows than a home takes at once.
TEST(Layouts, HomesReadTheKeysThatAnotherHomeChoseForStepsOfAnySize) {
  Setting setting{.layers = parse_model_config(kLatentModel, kSmall).layers,
                  .prefill_tokens = 1200};
  const MlaSpec sparse{4, 6, 12, 4, 2, 2, /*top_k=*/5, IndexerSpec{2, 4}};
  MlaSpec borrowing = sparse;
  borrowing.indexer.reset();
  setting.layers[1].attention = sparse;
  setting.layers[2].attention = borrowing;
  Load load(2);
  for (uint64_t seed = 0; seed < 7; ++seed) load[0].push_back(scored_request(190, 3, seed));
  load[1].push_back(scored_request(30, 3, 9));
  const Logprobs2d expected = Replica(setting, {}).run(load);
  for (const LayoutOptions& layout : {LayoutOptions{.tp = 4, .kv_ways = 4},
                                      {.tp = 4, .dp = 2, .dp_attention = true, .kv_ways = 2},
                                      {.tp = 4, .cp = 4, .kv_ways = 4}}) {
    EXPECT_LT(errors_between(Replica(setting, layout).run(load), expected).back(), 2e-5)
        << name_of(layout);
  }
}

class Deterministic : public testing::TestWithParam<std::string> {};

TEST_P(Deterministic, LayoutsThatSplitNoSumGiveOneRanksBits) {
  const Load load = uneven_load(kUneven, 170);
  for (const char* model : {kSmall, kSmallWindowed}) {
    const Setting setting{.device = GetParam(), .model = model, .deterministic = true};
    const Logprobs2d expected = Replica(setting, {}).run(load);
    for (const LayoutOptions& layout : every_layout(8, splits_no_sum)) {
      Setting varied = setting;
      varied.restless = layout.redundant_experts > 0;
      EXPECT_TRUE(Replica(varied, layout).run(load) == expected) << name_of(layout);
    }
    for (const LayoutOptions& layout : exact_long_context_layouts())
      EXPECT_TRUE(Replica(setting, layout).run(load) == expected) << name_of(layout);
  }
}

TEST_P(Deterministic, EveryLayoutGivesARequestTheSameBitsInAnyBatchAndGroup) {
  const Load crowd = uneven_load({0, 0, 7, 0, 3, 0, 0, 9}, 20);
  Load alone(8);
  alone.back() = crowd[1];
  const auto has_no_copies = [](const LayoutOptions& layout) {
    return layout.redundant_experts == 0;
  };
  for (const LayoutOptions& layout : every_layout(4, has_no_copies)) {
    Replica replica({.device = GetParam(), .deterministic = true}, layout);
    EXPECT_TRUE(replica.run(crowd)[0] == replica.run(alone)[0]) << name_of(layout);
  }
}

TEST_P(Deterministic, SplittingKvChangesNoBit) {
  const Setting setting{.device = GetParam(), .deterministic = true};
  const Load load = uneven_load({0, 0, 7, 0, 3, 0, 0, 9}, 170);
  EXPECT_TRUE(Replica(setting, {.tp = 4, .kv_ways = 4}).run(load) ==
              Replica(setting, {.tp = 4}).run(load));
}

INSTANTIATE_TEST_SUITE_P(, Deterministic, testing::ValuesIn(whole_model_backends()),
                         [](const auto& info) { return info.param; });

class OfModel : public testing::TestWithParam<const char*> {};

TEST_P(OfModel, EveryLayoutDraftsWhatOneRankDraftsAndGivesTheSameOutput) {
  Load load = uneven_load({0, 1, 2, 0, 0, 0, 0, 9}, 150);
  uint64_t seed = 0;
  for (std::vector<Request>& requests : load) {
    for (Request& request : requests) request.sampling = {.max_new_tokens = 12, .seed = ++seed};
  }
  const Logprobs2d expected = Replica({.model = GetParam()}, {}).run(load);
  Replica one_rank({.model = GetParam(), .mtp = true}, {});
  one_rank.run(load);
  ASSERT_GT(one_rank.drafts.at(RequestId{0}).size(), 3);
  std::vector<LayoutOptions> layouts = every_layout(4);
  std::ranges::copy(long_context_layouts(), std::back_inserter(layouts));
  for (const LayoutOptions& layout : layouts) {
    const bool restless = layout.redundant_experts > 0 || layout.pp > 1;
    Replica replica({.model = GetParam(), .mtp = true, .restless = restless}, layout);
    EXPECT_LT(errors_between(replica.run(load), expected).back(), 2e-5) << name_of(layout);
    EXPECT_EQ(replica.drafts, one_rank.drafts) << name_of(layout);
  }
}

TEST_P(OfModel, EveryLayoutMaySkipTheLastFfnForRowsWithNoLogits) {
  // Nothing may come before the long prompt: a step whose first row has logits skips nothing.
  Load load = uneven_load({0, 0, 2, 0, 0, 0, 0, 0}, 170);
  load[1].front().logprobs->prompt_start = 163;
  load[2].front().logprobs->prompt_start.reset();
  // Counting the load skips nothing.
  const Logprobs2d expected = Replica({.model = GetParam()}, {}).run(load);
  std::vector<LayoutOptions> layouts = every_layout(4);
  std::ranges::copy(long_context_layouts(), std::back_inserter(layouts));
  for (const LayoutOptions& layout : layouts) {
    Replica replica({.model = GetParam(), .counts_load = false}, layout);
    EXPECT_LT(errors_between(replica.run(load), expected).back(), 2e-5) << name_of(layout);
  }
}

// Eight values do not split 16 ways, so each rank holds the shared expert whole.
TEST_P(OfModel, AWholeSharedExpertIsAddedOnce) {
  const Load load = uneven_load(kUneven, 20);
  const Setting setting{.model = GetParam()};
  const LayoutOptions layout{.tp = 16, .dp = 2, .ep = 4, .dp_attention = true};
  EXPECT_LT(
      errors_between(Replica(setting, layout).run(load), Replica(setting, {}).run(load)).back(),
      2e-5);
}

INSTANTIATE_TEST_SUITE_P(, OfModel, testing::Values(kSmall, kSmallWindowed),
                         [](const auto& info) { return info.index == 0 ? "latent" : "windowed"; });

// Kimi-K2's decode cluster, with narrow layers. 481 tokens are one more than a round holds.
TEST(Layouts, NinetySixRanksWith480SlotsAgreeWithOne) {
  Setting setting{.model = R"({"vocab_size": 300, "hidden_size": 8, "intermediate_size": 8,
    "num_attention_heads": 1, "q_lora_rank": 4, "kv_lora_rank": 4, "qk_nope_head_dim": 2,
    "qk_rope_head_dim": 2, "v_head_dim": 2, "moe_intermediate_size": 4, "n_routed_experts": 384,
    "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1})",
                  .poisoned = false,
                  .dispatch_tokens = 480,
                  .prefill_tokens = 484};
  Load load(96);
  constexpr std::array<int64_t, 4> kTokens{0, 1, 480, 481};
  for (size_t rank = 0; rank < load.size(); ++rank) {
    for (int64_t left = kTokens[rank % 4]; left > 0; left -= 30) {
      load[rank].push_back(scored_request(std::min<int64_t>(left, 30), 2, 1000 * rank + left));
    }
  }
  const Logprobs2d expected = Replica(setting, {}).run(load);
  const LayoutOptions layout{.tp = 96,
                             .dp = 96,
                             .ep = 96,
                             .dp_attention = true,
                             .dp_lm_head = true,
                             .replicate_dense = true,
                             .exchange = ExpertExchange::kLowLatency,
                             .redundant_experts = 96};
  for (const bool restless : {false, true}) {
    setting.restless = restless;
    EXPECT_LT(errors_between(Replica(setting, layout).run(load), expected).back(), 2e-5);
  }
}

class GpuLayouts : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const auto reason = why_unavailable(GetParam())) GTEST_SKIP() << *reason;
  }

  // The bound is the one for FP8 activations in the comparisons with transformers.
  static void expect_like_one_rank(const std::vector<LayoutOptions>& layouts, const Load& load,
                                   bool skewed) {
    const Setting setting{
        .device = "cuda", .model = kCudaSized, .skewed = skewed, .restless = skewed};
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

TEST_P(GpuLayouts, RelaysAndTheirSumsAgreeWithOneRank) {
  expect_like_one_rank({{.tp = 4,
                         .dp = 4,
                         .ep = 4,
                         .nodes = 2,
                         .dp_attention = true,
                         .replicate_dense = true,
                         .exchange = ExpertExchange::kNormal}},
                       uneven_load({}, 6), false);
}

TEST_P(GpuLayouts, Fp8DispatchHalvingAndMovingAddNoRounding) {
  const Setting setting{
      .device = "cuda", .model = kCudaSized, .deterministic = true, .restless = true};
  const Load load = uneven_load({}, 14);
  const LayoutOptions layout{.tp = 2,
                             .dp = 2,
                             .ep = 2,
                             .dp_attention = true,
                             .replicate_dense = true,
                             .exchange = ExpertExchange::kLowLatency};
  EXPECT_EQ(Replica(setting, layout).run(load), Replica(setting, {}).run(load));
}

// The second chunk borrows the first one's pages, and the decode attends at each layer's home.
TEST_P(GpuLayouts, StagesSharedRowsAndSplitKvAddNoRounding) {
  Setting setting{
      .device = "cuda", .model = kCudaSized, .deterministic = true, .prefill_tokens = 32};
  const Load load{{scored_request(64, 2, 0)}};
  const LayoutOptions shared{.tp = 2, .ep = 2, .replicate_dense = true, .cp = 2, .kv_ways = 2};
  EXPECT_EQ(Replica(setting, shared).run(load), Replica(setting, {}).run(load));
  setting.layers.assign(2, parse_model_config(kLatentModel, kCudaSized).layers[1]);
  const Load short_load{{scored_request(6, 2, 0)}};
  EXPECT_EQ(Replica(setting, {.tp = 2, .pp = 2, .kv_ways = 2}).run(short_load),
            Replica(setting, {.tp = 2}).run(short_load));
}

INSTANTIATE_TEST_SUITE_P(, GpuLayouts, testing::Values("cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace shoal
