#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "base/error.h"
#include "compute/cpu/cpu_ops.h"

namespace shoal::cpu {
namespace {

void apply_penalties(const Sample& op, const SamplingRow& row, const SamplerScratch& scratch) {
  const auto for_each_token = [&](int64_t position, int64_t end, const auto& visit) {
    const int64_t page_size = op.token_pool.shape[1];
    while (position < end) {
      const int64_t count = std::min(end - position, page_size - position % page_size);
      const int64_t slot = slot_of(op.pages.data + row.first_page, page_size, position);
      for (const TokenId token : std::span(op.token_pool.data + slot, count)) visit(token);
      position += count;
    }
  };
  // A token in the history counts 1, plus the times that it was generated. Only the repetition
  // penalty concerns the prompt.
  int32_t* counts = scratch.counts.data();
  const int64_t prompt = std::min(row.prompt_length, row.length);
  const int64_t first = row.repetition_penalty == 1 ? prompt : 0;
  for_each_token(first, prompt, [&](TokenId token) { counts[token] = 1; });
  for_each_token(prompt, row.length,
                 [&](TokenId token) { counts[token] = std::max(counts[token], 1) + 1; });
  const auto penalise = [&](TokenId token) {
    const int32_t generated = std::exchange(counts[token], 0) - 1;
    if (generated < 0) return;  // Not in the history, or penalised already.
    float& logit = scratch.logits[token];
    logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
    if (generated > 0) {
      logit -= static_cast<float>(generated) * row.frequency_penalty + row.presence_penalty;
    }
  };
  if (const int64_t vocab = op.logits.shape[1]; vocab < row.length - first) {
    for (TokenId token = 0; token < vocab; ++token) penalise(token);
  } else {
    for_each_token(first, row.length, penalise);
  }
}

// A grammar mostly allows few tokens or nearly all, so most words are decided at once.
void apply_mask(const MaskWord* mask, TokenId vocab, float* logits) {
  constexpr float kForbidden = -std::numeric_limits<float>::infinity();
  for (TokenId first = 0; first < vocab; first += kMaskWordBits) {
    const TokenId end = std::min(first + kMaskWordBits, vocab);
    const MaskWord allowed = mask[first / kMaskWordBits];
    if (allowed == 0) {
      std::fill(logits + first, logits + end, kForbidden);
      continue;
    }
    for (MaskWord forbidden = ~allowed; forbidden != 0; forbidden &= forbidden - 1) {
      const TokenId token = first + std::countr_zero(forbidden);
      if (token < end) logits[token] = kForbidden;
    }
  }
}

// The row's logits after penalties, biases and its mask: in scratch if there are any.
const float* adjust_logits(const Sample& op, int64_t index, const SamplerScratch& scratch) {
  const SamplingRow& row = op.rows[index];
  if (!row.has_penalties() && row.biases == 0 && row.mask == kNoMask) return op.logits[index].data;
  std::copy_n(op.logits[index].data, op.logits.shape[1], scratch.logits.data());
  if (row.has_penalties()) apply_penalties(op, row, scratch);
  for (int64_t i = row.first_bias; i < row.first_bias + row.biases; ++i) {
    const auto [token, bias] = op.biases[i];
    scratch.logits[token] = std::isinf(bias) ? bias : scratch.logits[token] + bias;
  }
  if (row.mask != kNoMask) {
    apply_mask(op.masks[row.mask].data, static_cast<TokenId>(op.logits.shape[1]),
               scratch.logits.data());
  }
  return scratch.logits.data();
}

// The filters keep a prefix of the tokens in falling order, so there is no need to sort them.
// If the best score belongs to a token outside the prefix, only those before it can still win.
// Each such round halves the candidates' probability on average.
int64_t draw(const Kernels& kernels, const SamplingRow& row, const float* logits, int64_t vocab,
             const SamplerScratch& scratch) {
  const int64_t best = kernels.argmax(logits, vocab);
  if (row.temperature == 0 || row.top_k == 1 || !std::isfinite(logits[best])) return best;

  const float factor = std::min(1 / row.temperature, std::numeric_limits<float>::max());
  float* scores = scratch.scores.data();
  const uint64_t seed = row.seed;
  const int32_t position = row.length;
  for (TokenId token = 0; token < vocab; ++token) {
    scores[token] = sampling_uniform(seed, position, token);
  }
  kernels.gumbel_scores(logits, logits[best], factor, vocab, scores);
  if (row.top_k == 0 && row.top_p >= 1 && row.min_p == 0) return kernels.argmax(scores, vocab);

  float* weights = scratch.weights.data();  // The best token's is 1.
  const double total = kernels.exponentiate(logits, logits[best], factor, vocab, weights);
  while (true) {
    const int64_t token = kernels.argmax(scores, vocab);
    if (token == best) return token;
    const Precedence before = kernels.keep_preceding(logits, weights, vocab, token, scores);
    if ((row.top_k == 0 || before.count < row.top_k) &&
        (row.top_p >= 1 || before.weight <= row.top_p * total) && weights[token] >= row.min_p) {
      return token;
    }
  }
}

void sample_row(const Kernels& kernels, const Sample& op, int64_t index,
                const SamplerScratch& scratch) {
  const SamplingRow& row = op.rows[index];
  const int64_t vocab = op.logits.shape[1];
  if (row.request_index == kNoRequestIndex) {
    op.out[index] = 0;
  } else if (!kernels.all_finite(op.logits[index].data, vocab)) {
    op.out[index] = kNonFiniteLogits;
    op.last_sampled_tokens[row.request_index] = 0;
  } else {
    const int64_t token = draw(kernels, row, adjust_logits(op, index, scratch), vocab, scratch);
    op.out[index] = op.last_sampled_tokens[row.request_index] = static_cast<TokenId>(token);
  }
}

// Fills `top` with the ids of the largest logits, in falling order with ties to the lowest id.
void find_top(const float* logits, int64_t vocab, std::span<TokenId> top) {
  if (top.empty()) return;
  const auto precedes = [&](TokenId a, TokenId b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  };
  TokenId token = 0;
  for (TokenId& entry : top) entry = token++;
  std::ranges::make_heap(top, precedes);
  for (float weakest = logits[top.front()]; token < vocab; ++token) {
    if (logits[token] <= weakest) continue;
    std::ranges::pop_heap(top, precedes);
    top.back() = token;
    std::ranges::push_heap(top, precedes);
    weakest = logits[top.front()];
  }
  std::ranges::sort_heap(top, precedes);
}

void read_logprobs(const Kernels& kernels, const Logprobs& op, int64_t row) {
  const float* logits = op.logits[row].data;
  const int64_t vocab = op.logits.shape[1];
  const bool finite = kernels.all_finite(logits, vocab);
  const float max = kernels.max(logits, vocab);
  const double log_sum = finite ? std::log(kernels.exponentiate(logits, max, 1, vocab, nullptr))
                                : std::numeric_limits<double>::quiet_NaN();
  const auto logprob = [&](TokenId token) {
    return static_cast<float>(double{logits[token]} - max - log_sum);
  };

  for (int64_t i = 0; i < op.queries.shape[0]; ++i) {
    if (op.queries[i].row != row) continue;
    op.answers[i] = logprob(op.queries[i].token.resolve(op.last_sampled_tokens.data));
  }
  const std::span<TokenId> top(op.top_tokens[row].data, op.top_tokens.shape[1]);
  if (finite) {
    find_top(logits, vocab, top);
  } else {
    std::ranges::fill(top, 0);
  }
  std::ranges::transform(top, op.top_logprobs[row].data, logprob);
}

}  // namespace

void CpuOps::run(const Sample& op) {
  const std::vector<SamplerScratch>& samplers = context_.scratch.samplers;
  const auto [rows, vocab] = op.logits.shape;
  SHOAL_CHECK(!samplers.empty() && vocab <= std::ssize(samplers[0].logits),
              "a vocabulary of {} exceeds the reserved workload", vocab);
  // There may be fewer samplers than threads, so a task is a sampler, which takes rows in turn.
  std::atomic<int64_t> next = 0;
  context_.pool.for_each(std::min(rows, std::ssize(samplers)),
                         [&](int64_t sampler, int /*worker*/) {
                           for (int64_t row = next++; row < rows; row = next++) {
                             sample_row(context_.kernels, op, row, samplers[sampler]);
                           }
                         });
}

void CpuOps::run(const Logprobs& op) {
  context_.pool.for_each(op.logits.shape[0], [&](int64_t row, int /*worker*/) {
    read_logprobs(context_.kernels, op, row);
  });
}

}  // namespace shoal::cpu
