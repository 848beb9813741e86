#include <algorithm>
#include <numeric>

#include "compute/conformance/scenarios.h"
#include "compute/conformance/suite.h"

namespace shoal::conformance {
namespace {

Workload workload_with(int64_t tokens, const FfnShape& experts, int64_t routed, int64_t top_k) {
  Workload workload = workload_of(tokens);
  workload.hidden = experts.hidden;
  workload.moe = {{experts, routed, top_k, tokens}};
  return workload;
}

constexpr Router kV2Lite{64, 6, {}};
constexpr Router kV2{160, 6, {Scoring::kSoftmax, 8, 3, GroupScore::kMax, false, 16}};
constexpr Router kV3{256, 8, {Scoring::kSigmoid, 8, 4, GroupScore::kTopTwoSum, true, 2.5F}};
constexpr Router kKimi{384, 8, {Scoring::kSigmoid, 1, 1, GroupScore::kTopTwoSum, true, 2.827F}};
constexpr Router kQwen{128, 8, {.normalize = true}};
constexpr RoutingRule kV4Rule{.scoring = Scoring::kSqrtSoftplus, .normalize = true, .scale = 1.5F};
constexpr Router kV4{256, 6, kV4Rule};
constexpr Router kV4ByToken{256, 6, kV4Rule, true};
constexpr Router kKimiK3{896, 16, {Scoring::kSigmoid, 1, 1, GroupScore::kTopTwoSum, true, 1}};
constexpr Router kOdd{15, 5, {Scoring::kSigmoid, 5, 2, GroupScore::kTopTwoSum, false, 1}};

void route_follows_each_models_rule(Trial& trial) {
  constexpr int64_t kTokens = 100;
  for (const Router& router : {kV2Lite, kV2, kV3, kKimi, kKimiK3, kQwen, kV4, kV4ByToken, kOdd}) {
    // With a mean of -2 every rank is negative, so a group put out with 0 would win.
    for (const float bias_mean : {0.0F, -2.0F}) {
      trial.describe(fmt::format("{} experts, bias near {}", router.experts, bias_mean));
      trial.expect_like_reference(router.workload(kTokens), [&](Rig& rig) {
        Random random(1);
        std::vector<float> logits = random.normals(kTokens * router.experts);
        logits[2 * router.experts - 1] = kNan;
        logits[2 * router.experts] = kInfinity;
        logits[3 * router.experts + 9] = -kInfinity;
        std::fill_n(&logits[7 * router.experts], router.experts, kNan);
        const bool biased = router.rule.scoring == Scoring::kSigmoid || bias_mean != 0;
        return router.route(rig, logits,
                            random.normals(biased ? router.experts : 0, 0.1F, bias_mean), {7, 99});
      });
    }
  }
}

// log(1 + exp(x)) would give 0 for the first and infinity for the last.
void route_takes_the_softplus_of_logits_far_from_zero(Trial& trial) {
  for (Router router : {kV4, kV4ByToken}) {
    router.rule.normalize = false;
    trial.expect_like_reference(router.workload(4), [&](Rig& rig) {
      Random random(3);
      std::vector<float> logits;
      for (const float mean : {-20.0F, -8.0F, 15.0F, 100.0F}) {
        std::ranges::copy(random.normals(router.experts, 1, mean), std::back_inserter(logits));
      }
      return router.route(rig, logits, {});
    });
  }
}

void route_breaks_many_ties_alike(Trial& trial) {
  for (const Router& router : {kV2Lite, kV2, kV3, kKimi, kOdd}) {
    trial.expect_like_reference(router.workload(20), [&](Rig& rig) {
      Random random(2);
      std::vector<float> logits(20 * router.experts);
      for (float& logit : logits) logit = random.below(20) == 0 ? 1 : 0;
      return router.route(rig, logits, {});
    });
  }
}

void route_replays_on_another_batch(Trial& trial) {
  for (const Router& router : {kV3, kV4ByToken}) {
    const auto route = [&](uint64_t seed, int64_t padding) {
      return [=](Rig& rig) {
        return router.route(rig, Random(seed).normals(4 * router.experts), {}, {padding});
      };
    };
    trial.expect_replay_like_reference(router.workload(4), route(3, 0), route(4, 3));
  }
}

// Token t picks slot pick(t, k). This rank's slots start at 2.
using Pick = std::function<int32_t(int64_t t, int64_t k)>;

Results run_experts(Rig& rig, const MoeWorkload& moe, const Pick& pick) {
  Random random(5);
  const FfnShape& shape = moe.experts;
  const int64_t top_k = moe.top_k;
  const int64_t tokens = moe.max_tokens;
  std::vector<int32_t> slots(tokens * top_k);
  for (int64_t i = 0; i < std::ssize(slots); ++i) slots[i] = pick(i / top_k, i % top_k);
  std::vector<float> in = random.normals(tokens * shape.hidden);
  for (int64_t t = 0; t < tokens; ++t) {
    if (slots[t * top_k] == kNoSlot) std::fill_n(&in[t * shape.hidden], shape.hidden, kNan);
  }
  if (tokens > 2) in[2 * shape.hidden] = kNan;
  const RunExperts op{
      .in = rig.activations<2>({tokens, shape.hidden}, in),
      .slots = {rig.list(slots).data, Shape<2>{tokens, top_k}},
      .weights = rig.random_weights(shape, random),
      .first_slot = 2,
      .out = rig.activations<3>({tokens, top_k, shape.hidden}, {}, Strides::kDense)};
  rig.run(op);
  return {rig.read("out", op.out, rig.precision().ffn(shape))};
}

// Distinct slots out of `routed`, some of them on other ranks. Every fifth token is padding.
Pick scattered(int64_t routed, uint64_t seed = 0) {
  return [=](int64_t t, int64_t k) {
    return (t + seed) % 5 == 4 ? kNoSlot : Random(1000 * seed + t).permutation(routed)[k];
  };
}

void experts_write_only_the_rows_that_this_rank_holds(Trial& trial) {
  for (const FfnShape& shape : {FfnShape{5, 37, 67, kBf16},
                                {5, 131, 45, kFp8},
                                {5, 144, 208, kFp8},
                                {5, 256, 128, kBf16},
                                {5, 256, 128, kFp8},
                                {5, 131, 45, WeightFormat::kInt8},
                                {5, 144, 208, WeightFormat::kInt4},
                                {5, 256, 128, WeightFormat::kInt4},
                                {5, 256, 128, WeightFormat::kMxfp4},
                                {5, 256, 128, WeightFormat::kQ4K, {}, {}, WeightFormat::kQ80},
                                {5, 256, 128, WeightFormat::kNvfp4},
                                {5, 131, 45, WeightFormat::kNvfp4},
                                {5, 256, 128, WeightFormat::kRowFp8}}) {
    for (const int64_t tokens : {1, 7, 90}) {
      trial.describe(fmt::format("{} tokens, {} x {}", tokens, shape.hidden, shape.width));
      const Workload workload = workload_with(tokens, shape, 9, 5);
      trial.expect_like_reference(
          workload, [&](Rig& rig) { return run_experts(rig, workload.moe[0], scattered(9)); });
    }
  }
}

// As routing by token leaves them, when a token's row repeats an expert.
void experts_keep_to_their_limit_and_skip_a_tokens_empty_slots(Trial& trial) {
  const auto with_holes = [](int64_t t, int64_t k) {
    return k > 0 && (t + k) % 3 == 0 ? kNoSlot : scattered(7)(t, k);
  };
  for (const FfnShape& shape : {FfnShape{4, 37, 67, kBf16, {.limit = 1}},
                                {4, 128, 128, kBf16, {.limit = 1}},
                                {4, 128, 128, kFp8, {.limit = 1}},
                                {4, 256, 128, WeightFormat::kMxfp4, {.limit = 1}}}) {
    for (const int64_t tokens : {1, 40}) {
      trial.describe(fmt::format("{} tokens, {}", tokens, format_name(shape.format)));
      const Workload workload = workload_with(tokens, shape, 7, 4);
      trial.expect_like_reference(
          workload, [&](Rig& rig) { return run_experts(rig, workload.moe[0], with_holes); });
    }
  }
}

// As Kimi-K3's do, with SiTU and 16 choices.
void experts_may_be_narrower_than_the_model(Trial& trial) {
  for (const auto& [tokens, shape] : {std::pair{3, FfnShape{896, 32, 32, kBf16, kSitu}},
                                      {1, {18, 128, 128, WeightFormat::kMxfp4, kSitu}},
                                      {9, {18, 128, 128, WeightFormat::kMxfp4, kSitu}}}) {
    trial.describe(fmt::format("{} tokens, {} experts", tokens, shape.count));
    const int64_t routed = std::max<int64_t>(shape.count, 24);
    Workload workload = workload_with(tokens, shape, routed, 16);
    workload.hidden = 2 * shape.hidden;
    trial.expect_like_reference(workload, [&](Rig& rig) {
      Results results = run_experts(rig, workload.moe[0], scattered(routed));
      results.push_back(combine(rig, {tokens, 16, shape.hidden}, Shared::kNone, 6)[0]);
      return results;
    });
  }
}

void experts_take_every_token_on_one_expert_and_none_on_the_others(Trial& trial) {
  for (const WeightFormat format : {kBf16, kFp8}) {
    const Workload workload = workload_with(1100, {4, 64, 48, format}, 8, 1);
    trial.expect_like_reference(workload, [&](Rig& rig) {
      return run_experts(rig, workload.moe[0], [](int64_t, int64_t) { return 4; });
    });
  }
}

void experts_write_nothing_when_no_token_comes(Trial& trial) {
  const Workload workload = workload_with(6, {2, 128, 128}, 8, 2);
  trial.expect_like_reference(workload, [&](Rig& rig) {
    return run_experts(rig, workload.moe[0], [](int64_t, int64_t k) { return k == 0 ? 1 : 4; });
  });
}

void experts_take_a_few_tokens_each_on_hundreds_of_experts(Trial& trial) {
  const Workload workload = workload_with(150, {384, 32, 32}, 386, 8);
  trial.expect_like_reference(
      workload, [&](Rig& rig) { return run_experts(rig, workload.moe[0], scattered(386)); });
}

void experts_replay_on_another_routing(Trial& trial) {
  for (const WeightFormat format : {kBf16, kFp8}) {
    const Workload workload = workload_with(24, {6, 128, 128, format}, 9, 2);
    trial.expect_replay_like_reference(
        workload,
        [&](Rig& rig) {
          return run_experts(rig, workload.moe[0],
                             [](int64_t, int64_t k) { return static_cast<int32_t>(k + 1); });
        },
        [&](Rig& rig) { return run_experts(rig, workload.moe[0], scattered(9, 1)); });
  }
}

void experts_read_rows_that_several_choices_share(Trial& trial) {
  constexpr int64_t kRows = 11;
  constexpr int64_t kChoices = 40;
  const FfnShape shape{5, 128, 128, kBf16};
  trial.expect_like_reference(workload_with(kChoices, shape, 9, 1), [&](Rig& rig) {
    Random random(9);
    std::vector<int32_t> slots(kChoices, kNoSlot);
    std::vector<int32_t> rows(kChoices, std::numeric_limits<int32_t>::max());
    for (int64_t i = 0; i < kChoices; i += 1 + i % 2) {
      slots[i] = random.below(9);
      rows[i] = random.below(kRows);
    }
    const RunExperts op{
        .in = rig.activations<2>({kRows, shape.hidden}, random.normals(kRows * shape.hidden)),
        .slots = {rig.list(slots).data, Shape<2>{kChoices, 1}},
        .weights = rig.random_weights(shape, random),
        .first_slot = 2,
        .out = rig.activations<3>({kChoices, 1, shape.hidden}, {}, Strides::kDense),
        .in_rows = rig.list(rows)};
    rig.run(op);
    return Results{rig.read("out", op.out, rig.precision().ffn(shape))};
  });
}

void combine_sums_chosen_rows_and_the_shared_expert(Trial& trial) {
  for (const Shape<3> shape : {Shape<3>{4, 3, 37}, {5, 8, 7168}, {9, 6, 1096}}) {
    for (const Shared shared : {Shared::kNone, Shared::kApart, Shared::kInPlace}) {
      trial.expect_like_reference(workload_with(shape[0], {8, shape[2], 128}, 8, shape[1]),
                                  [&](Rig& rig) { return combine(rig, shape, shared, 6); });
    }
  }
}

void a_norm_adds_what_combine_has_just_summed(Trial& trial) {
  for (const Shape<3> shape : {Shape<3>{1, 8, 7168}, {5, 3, 136}}) {
    trial.expect_like_reference(workload_with(shape[0], {8, shape[2], 128}, 8, shape[1]),
                                [&](Rig& rig) { return combine_and_norm(rig, shape); });
  }
}

void combine_replays_on_another_routing(Trial& trial) {
  trial.expect_replay_like_reference(
      workload_with(6, {8, 128, 128}, 8, 4),
      [](Rig& rig) { return combine(rig, {6, 4, 128}, Shared::kInPlace, 7); },
      [](Rig& rig) { return combine(rig, {6, 4, 128}, Shared::kInPlace, 8); });
}

}  // namespace

Workload Router::workload(int64_t tokens) const {
  Workload workload = workload_with(tokens, {experts, 128, 128}, experts, top_k);
  workload.moe[0].rule = rule;
  workload.moe[0].routes_by_token = by_token;
  return workload;
}

Results Router::route(Rig& rig, const std::vector<float>& logits, const std::vector<float>& bias,
                      const std::vector<int64_t>& padding) const {
  const int64_t rows = std::ssize(logits) / experts;
  constexpr int64_t kVocab = 16;
  Random random(rows);
  std::vector<StepToken> tokens(rows);
  for (StepToken& token : tokens) token = {TokenRef::known(random.below(kVocab)), 0, 16};
  for (const int64_t row : padding) tokens[row] = {};
  std::vector<int32_t> slot_of_expert(3 * experts);
  std::iota(slot_of_expert.begin(), slot_of_expert.end(), 1000);
  Route op{.tokens = rig.list(tokens),
           .logits = rig.floats<2>({rows, experts}, logits),
           .rule = rule,
           .slot_of_expert = rig.list(slot_of_expert),
           .slots = rig.integers<2>({rows, top_k}),
           .weights = rig.floats<2>({rows, top_k}, {}, Strides::kDense),
           .experts = rig.integers<2>({rows, top_k})};
  if (!bias.empty()) op.bias = rig.list(bias);
  if (by_token) {
    std::vector<int32_t> table(kVocab * top_k);
    for (int64_t i = 0; i < std::ssize(table); ++i) {
      const bool repeats = i % top_k > 0 && random.below(4) == 0;
      table[i] = repeats ? table[i - 1 - random.below(i % top_k)] : random.below(experts);
    }
    op.experts_of_token = {rig.list(table).data, {kVocab, top_k}};
  }
  rig.run(op);
  // A weight carries the error of the softmax's sum, and of exp(), whose argument is rounded
  // and may be as large as 8.
  return {rig.read("slots", op.slots), rig.read("weights", op.weights, summing(experts + 64)),
          rig.read("experts", op.experts)};
}

Results combine(Rig& rig, const Shape<3>& shape, Shared shared, uint64_t seed) {
  Random random(seed);
  const auto [tokens, top_k, hidden] = shape;
  std::vector<float> rows = random.normals(tokens * top_k * hidden);
  std::vector<int32_t> slots(tokens * top_k);
  for (int64_t i = 0; i < tokens * top_k; ++i) {
    if (i / top_k != 1 && random.below(4) != 0) continue;
    slots[i] = kNoSlot;
    std::fill_n(&rows[i * hidden], hidden, kNan);
  }
  std::vector<float> weights = random.normals(tokens * top_k);
  weights.back() = kNan;
  slots.back() = 0;
  const Activations<2> shared_rows =
      rig.activations<2>({tokens, hidden}, random.normals(tokens * hidden));
  Combine op{
      .rows = rig.activations<3>(shape, rows, Strides::kDense),
      .slots = {rig.list(slots).data, Shape<2>{tokens, top_k}},
      .weights = rig.floats<2>({tokens, top_k}, weights, Strides::kDense),
      .out = shared == Shared::kInPlace ? shared_rows : rig.activations<2>({tokens, hidden})};
  if (shared != Shared::kNone) op.shared = shared_rows;
  rig.run(op);
  return {rig.read("out", op.out, summing(top_k + 1))};
}

// Small whole numbers make the weighted sum exact in any type.
Results combine_and_norm(Rig& rig, const Shape<3>& shape, const std::function<void()>& between) {
  Random random(12);
  const auto [tokens, top_k, hidden] = shape;
  const auto whole_numbers = [&](int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(random.below(5) - 2);
    return values;
  };
  const auto delta = rig.activations<2>({tokens, hidden}, whole_numbers(tokens * hidden));
  const Combine sum{
      .rows = rig.activations<3>(shape, whole_numbers(tokens * top_k * hidden), Strides::kDense),
      .slots = {rig.list(std::vector<int32_t>(tokens * top_k)).data, Shape<2>{tokens, top_k}},
      .weights = rig.floats<2>({tokens, top_k}, whole_numbers(tokens * top_k), Strides::kDense),
      .shared = delta,
      .out = delta};
  const AddNorm norm{rig.floats<2>({tokens, hidden}, random.normals(tokens * hidden)), delta,
                     rig.list(random.normals(hidden, 0.2F, 1)), 0.25F,
                     rig.activations<2>({tokens, hidden})};
  rig.run(sum);
  between();
  rig.run(norm);
  return {rig.read("sum", delta), rig.read("residual", norm.residual),
          rig.read("out", norm.out, summing(hidden))};
}

std::vector<Case> moe_cases() {
  return {SHOAL_CASE(route_follows_each_models_rule),
          SHOAL_CASE(route_takes_the_softplus_of_logits_far_from_zero),
          SHOAL_CASE(route_breaks_many_ties_alike),
          SHOAL_CASE(route_replays_on_another_batch),
          SHOAL_CASE(experts_write_only_the_rows_that_this_rank_holds),
          SHOAL_CASE(experts_keep_to_their_limit_and_skip_a_tokens_empty_slots),
          SHOAL_CASE(experts_may_be_narrower_than_the_model),
          SHOAL_CASE(experts_take_every_token_on_one_expert_and_none_on_the_others),
          SHOAL_CASE(experts_write_nothing_when_no_token_comes),
          SHOAL_CASE(experts_take_a_few_tokens_each_on_hundreds_of_experts),
          SHOAL_CASE(experts_replay_on_another_routing),
          SHOAL_CASE(experts_read_rows_that_several_choices_share),
          SHOAL_CASE(combine_sums_chosen_rows_and_the_shared_expert),
          SHOAL_CASE(a_norm_adds_what_combine_has_just_summed),
          SHOAL_CASE(combine_replays_on_another_routing)};
}

}  // namespace shoal::conformance
