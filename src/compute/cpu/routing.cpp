#include <algorithm>
#include <cmath>
#include <limits>

#include "compute/cpu/cpu_ops.h"

namespace shoal::cpu {
namespace {

// The rank of an expert or a group that cannot be picked, or has been.
constexpr float kOut = -std::numeric_limits<float>::infinity();

float sqrt_softplus(float logit) {
  return std::sqrt(std::max(logit, 0.0F) + std::log1p(std::exp(-std::abs(logit))));
}

void score_experts(const Kernels& kernels, Scoring scoring, const float* logits,
                   std::span<float> scores) {
  const int64_t experts = std::ssize(scores);
  if (scoring != Scoring::kSoftmax) {
    std::transform(logits, logits + experts, scores.begin(),
                   scoring == Scoring::kSigmoid ? sigmoid : sqrt_softplus);
    return;
  }
  const double sum =
      kernels.exponentiate(logits, kernels.max(logits, experts), 1, experts, scores.data());
  kernels.scale(scores.data(), static_cast<float>(1 / sum), experts, scores.data());
}

float score_group(std::span<const float> ranks, GroupScore rule) {
  float best = kOut;
  float second = kOut;
  for (const float rank : ranks) {
    second = std::max(second, std::min(best, rank));
    best = std::max(best, rank);
  }
  return rule == GroupScore::kTopTwoSum && ranks.size() > 1 ? best + second : best;
}

// Puts out the experts of all but the best groups.
void drop_groups(const Kernels& kernels, const RoutingRule& rule, std::span<float> ranks,
                 float* group_ranks) {
  const size_t size = ranks.size() / rule.groups;
  for (int32_t group = 0; group < rule.groups; ++group) {
    group_ranks[group] = score_group(ranks.subspan(group * size, size), rule.group_score);
  }
  for (int32_t kept = 0; kept < rule.kept_groups; ++kept) {
    group_ranks[kernels.argmax(group_ranks, rule.groups)] = kOut;
  }
  for (int32_t group = 0; group < rule.groups; ++group) {
    if (group_ranks[group] != kOut) std::ranges::fill(ranks.subspan(group * size, size), kOut);
  }
}

// Writes the best experts. `scratch` has room for the ranks of the experts and of their groups.
void choose_experts(const Kernels& kernels, const Route& op, std::span<const float> scores,
                    std::span<float> scratch, std::span<int32_t> chosen) {
  const int64_t experts = std::ssize(scores);
  const std::span<float> ranks = scratch.first(experts);
  std::ranges::copy(scores, ranks.begin());
  if (op.bias.data != nullptr) {
    kernels.blend(scores.data(), 1, op.bias.data, 1, experts, ranks.data());
  }
  if (op.rule.kept_groups < op.rule.groups) drop_groups(kernels, op.rule, ranks, &scratch[experts]);
  for (int32_t& expert : chosen) {
    expert = static_cast<int32_t>(kernels.argmax(ranks.data(), experts));
    ranks[expert] = kOut;
  }
}

void route_token(const Kernels& kernels, const Route& op, int64_t t, std::span<float> scratch) {
  const int64_t experts = op.logits.shape[1];
  const int64_t top_k = op.slots.shape[1];
  int32_t* slots = op.slots[t].data;
  float* weights = op.weights[t].data;
  if (op.tokens[t].is_padding()) {
    std::fill_n(slots, top_k, kNoSlot);
    std::fill_n(weights, top_k, 0.0F);
    return;
  }
  if (!kernels.all_finite(op.logits[t].data, experts)) {
    std::copy_n(op.table_of(t), top_k, slots);
    std::fill_n(weights, top_k, std::numeric_limits<float>::quiet_NaN());
    return;
  }

  const std::span<float> scores = scratch.first(experts);
  score_experts(kernels, op.rule.scoring, op.logits[t].data, scores);
  // `slots` holds experts until the last loop.
  if (op.experts_of_token.data != nullptr) {
    std::copy_n(op.experts_of_token[op.tokens[t].token.resolve(nullptr)].data, top_k, slots);
  } else {
    choose_experts(kernels, op, scores, scratch.subspan(experts), {slots, slots + top_k});
  }
  if (op.experts.data != nullptr) std::copy_n(slots, top_k, op.experts[t].data);

  float sum = 0;
  for (int64_t k = 0; k < top_k; ++k) sum += scores[slots[k]];
  const float divisor = op.rule.normalize ? sum + 1e-20F : 1;
  for (int64_t k = 0; k < top_k; ++k) {
    const int64_t first = std::find(slots, slots + k, slots[k]) - slots;
    weights[k] = 0;
    weights[first] += scores[slots[k]] / divisor * op.rule.scale;
    if (first < k) slots[k] = kNoSlot;
  }
  for (int64_t k = 0; k < top_k; ++k) {
    if (slots[k] != kNoSlot) slots[k] = op.table_of(t)[slots[k]];
  }
}

}  // namespace

void CpuOps::run(const Route& op) {
  const auto [tokens, experts] = op.logits.shape;
  context_.pool.for_each_row(tokens, experts * op.slots.shape[1], [&](int64_t t, int worker) {
    route_token(context_.kernels, op, t, context_.scratch.workers[worker].row);
  });
}

}  // namespace shoal::cpu
