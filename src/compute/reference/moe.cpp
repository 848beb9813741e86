#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "compute/host/host_exchange_ops.h"
#include "compute/reference/reference_ops.h"

namespace shoal::reference {
namespace {

void exclude_weak_groups(const RoutingRule& rule, std::span<float> choice) {
  if (rule.kept_groups == rule.groups) return;
  const size_t size = choice.size() / rule.groups;
  std::vector<float> group_scores(rule.groups);
  for (size_t g = 0; g < group_scores.size(); ++g) {
    const auto group = choice.subspan(g * size, size);
    const std::vector<int32_t> order = rank_descending(group);
    group_scores[g] = group[order[0]];
    if (rule.group_score == GroupScore::kTopTwoSum) group_scores[g] += group[order[1]];
  }
  const std::vector<int32_t> order = rank_descending(group_scores);
  for (size_t i = rule.kept_groups; i < order.size(); ++i) {
    std::ranges::fill(choice.subspan(order[i] * size, size),
                      -std::numeric_limits<float>::infinity());
  }
}

std::vector<float> expert_scores(const Route& op, int64_t t) {
  std::vector<float> scores(op.logits[t].data, op.logits[t].data + op.logits.shape[1]);
  switch (op.rule.scoring) {
    case Scoring::kSoftmax:
      softmax(scores);
      break;
    case Scoring::kSigmoid:
      std::ranges::transform(scores, scores.begin(), sigmoid);
      break;
    case Scoring::kSqrtSoftplus:
      for (float& score : scores) score = std::sqrt(log_add_exp(score, 0));
      break;
  }
  return scores;
}

// The token's experts come first.
std::vector<int32_t> choose(const Route& op, int64_t t, std::vector<float> choice) {
  if (op.experts_of_token.data != nullptr) {
    const auto row = op.experts_of_token[op.tokens[t].token.resolve(nullptr)];
    return {row.data, row.data + row.shape[0]};
  }
  if (op.bias.data != nullptr) {
    for (int64_t e = 0; e < std::ssize(choice); ++e) choice[e] += op.bias[e];
  }
  exclude_weak_groups(op.rule, choice);
  return rank_descending(choice);
}

void route_token(const Route& op, int64_t t) {
  const std::vector<float> scores = expert_scores(op, t);
  const std::vector<int32_t> order = choose(op, t, scores);

  const int64_t top_k = op.slots.shape[1];
  if (op.experts.data != nullptr) std::copy_n(order.begin(), top_k, op.experts[t].data);
  float sum = 0;
  for (int64_t k = 0; k < top_k; ++k) sum += scores[order[k]];
  const float divisor = op.rule.normalize ? sum + 1e-20F : 1;
  for (int64_t k = 0; k < top_k; ++k) {
    const int64_t first = std::ranges::find(order, order[k]) - order.begin();
    op.slots[t][k] = first == k ? op.table_of(t)[order[k]] : kNoSlot;
    op.weights[t][k] = 0;
    op.weights[t][first] += scores[order[k]] / divisor * op.rule.scale;
  }
}

}  // namespace

std::vector<int32_t> rank_descending(std::span<const float> values) {
  std::vector<int32_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int32_t a, int32_t b) { return values[a] > values[b]; });
  return order;
}

bool all_finite(View<const float, 1> values) {
  return std::all_of(values.data, values.data + values.shape[0],
                     [](float value) { return std::isfinite(value); });
}

void ReferenceOps::run(const Route& op) {
  const int64_t top_k = op.slots.shape[1];
  for (int64_t t = 0; t < op.tokens.shape[0]; ++t) {
    if (op.tokens[t].is_padding()) {
      std::fill_n(op.slots[t].data, top_k, kNoSlot);
      std::fill_n(op.weights[t].data, top_k, 0.0F);
    } else if (!all_finite(op.logits[t])) {
      std::copy_n(op.table_of(t), top_k, op.slots[t].data);
      std::fill_n(op.weights[t].data, top_k, std::numeric_limits<float>::quiet_NaN());
    } else {
      route_token(op, t);
    }
  }
}

void ReferenceOps::run(const RunExperts& op) {
  const auto& ffns = *static_cast<const PlainFfns*>(op.weights);
  const int64_t top_k = op.slots.shape[1];
  const int64_t hidden = op.in.shape[1];
  for (int64_t expert = 0; expert < ffns.shape().count; ++expert) {
    std::vector<int64_t> picks;  // t * top_k + k
    std::vector<float> rows;
    for (int64_t pick = 0; pick < op.slots.elements(); ++pick) {
      if (op.slots.data[pick] != op.first_slot + expert) continue;
      picks.push_back(pick);
      const float* row = op.in.as<float>()[op.row_of(pick / top_k)].data;
      rows.insert(rows.end(), row, row + hidden);
    }
    if (picks.empty()) continue;
    const View<float, 2> batch(rows.data(), {std::ssize(picks), hidden});
    apply_ffn(batch, ffns, expert, batch, op.taps, picks, top_k);
    for (int64_t i = 0; i < std::ssize(picks); ++i) {
      std::copy_n(batch[i].data, hidden, op.out.as<float>().data + picks[i] * hidden);
    }
  }
}

void ReferenceOps::run(const Combine& op) { HostExchangeOps().run(op); }

}  // namespace shoal::reference
