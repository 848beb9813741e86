#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "compute/reference/reference_ops.h"

namespace shoal::reference {
namespace {

void apply_penalties(const Sample& op, const SamplingRow& row, std::span<float> logits) {
  if (!row.has_penalties()) return;
  std::map<TokenId, float> times_generated;
  for (int64_t position = 0; position < row.length; ++position) {
    const int64_t slot = slot_of(op.pages.data + row.first_page, op.token_pool.shape[1], position);
    times_generated[op.token_pool.data[slot]] += position >= row.prompt_length ? 1 : 0;
  }
  for (const auto& [token, times] : times_generated) {
    float& logit = logits[token];
    logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
    if (times > 0) logit -= times * row.frequency_penalty + row.presence_penalty;
  }
}

TokenId draw(const SamplingRow& row, std::span<const float> logits) {
  const std::vector<int32_t> order = rank_descending(logits);
  if (row.temperature == 0 || !std::isfinite(logits[order[0]])) return order[0];

  std::vector<float> scaled(logits.begin(), logits.end());
  for (float& value : scaled) value = (value - logits[order[0]]) / row.temperature;
  std::vector<float> p = scaled;
  softmax(p);

  TokenId winner = order[0];
  float best = -std::numeric_limits<float>::infinity();
  double mass_before = 0;
  for (int64_t rank = 0; rank < std::ssize(order); ++rank) {
    const TokenId token = order[rank];
    if (row.top_k > 0 && rank == row.top_k) break;
    if (row.top_p < 1 && mass_before > row.top_p) break;
    if (p[token] < row.min_p * p[order[0]]) break;
    mass_before += p[token];
    const float uniform = sampling_uniform(row.seed, row.length, token);
    const float score = scaled[token] - std::log(-std::log(uniform));
    if (score > best || (score == best && token < winner)) {
      best = score;
      winner = token;
    }
  }
  return winner;
}

TokenId sample_row(const Sample& op, int64_t r) {
  if (!all_finite(op.logits[r])) return kNonFiniteLogits;
  const SamplingRow& row = op.rows[r];
  std::vector<float> logits(op.logits[r].data, op.logits[r].data + op.logits.shape[1]);
  apply_penalties(op, row, logits);
  for (int64_t i = row.first_bias; i < row.first_bias + row.biases; ++i) {
    const auto [token, bias] = op.biases[i];
    logits[token] = std::isinf(bias) ? bias : logits[token] + bias;
  }
  for (TokenId token = 0; row.mask != kNoMask && token < std::ssize(logits); ++token) {
    if (mask_allows(op.masks[row.mask].data, token)) continue;
    logits[token] = -std::numeric_limits<float>::infinity();
  }
  return draw(row, logits);
}

float log_sum_exp(View<const float, 1> logits) {
  if (!all_finite(logits)) return std::numeric_limits<float>::quiet_NaN();
  const float largest = *std::max_element(logits.data, logits.data + logits.shape[0]);
  double sum = 0;
  for (int64_t i = 0; i < logits.shape[0]; ++i) sum += std::exp(logits[i] - largest);
  return largest + static_cast<float>(std::log(sum));
}

}  // namespace

void ReferenceOps::run(const Sample& op) {
  for (int64_t r = 0; r < op.rows.shape[0]; ++r) {
    const int32_t request_index = op.rows[r].request_index;
    op.out[r] = request_index == kNoRequestIndex ? 0 : sample_row(op, r);
    if (request_index != kNoRequestIndex)
      op.last_sampled_tokens[request_index] = std::max(op.out[r], 0);
  }
}

void ReferenceOps::run(const AcceptDrafts& op) {
  for (int64_t r = 0; r < op.rows.shape[0]; ++r) op.run_row(r);
}

void ReferenceOps::run(const WidenLogits& op) {
  for (int64_t row = 0; row < op.out.shape[0]; ++row) {
    for (int64_t token = 0; token < op.out.shape[1]; ++token) op.run_token(row, token);
  }
}

void ReferenceOps::run(const Logprobs& op) {
  std::vector<float> normalizers(op.logits.shape[0]);
  for (int64_t r = 0; r < op.logits.shape[0]; ++r) {
    normalizers[r] = log_sum_exp(op.logits[r]);
    if (op.top_tokens.shape[1] == 0 || std::isnan(normalizers[r])) continue;
    const std::vector<int32_t> order =
        rank_descending({op.logits[r].data, static_cast<size_t>(op.logits.shape[1])});
    for (int64_t i = 0; i < op.top_tokens.shape[1]; ++i) {
      op.top_tokens[r][i] = order[i];
      op.top_logprobs[r][i] = op.logits[r][order[i]] - normalizers[r];
    }
  }
  for (int64_t q = 0; q < op.queries.shape[0]; ++q) {
    const auto& [row, token] = op.queries[q];
    op.answers[q] = op.logits[row][token.resolve(op.last_sampled_tokens.data)] - normalizers[row];
  }
}

}  // namespace shoal::reference
