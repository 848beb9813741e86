// Sampling with no sort. The tokens that top-k and top-p keep are the first of the falling order,
// and the winner is the one among them with the best noisy score. So take the best of all, and
// count and weigh the tokens before it. If it is kept, it is the winner. If not, neither is any
// token after it: drop them all and try again. A failed try halves the candidates' mass on average.

#include <cmath>

#include "compute/cuda/kernel/reduce.cuh"
#include "compute/cuda/sampling/sampling.h"

namespace shoal::cuda {
namespace {

// A block a row.
struct SampleKernel {
  static constexpr int kThreads = 1024;
  using Shared = BlockReducer<kThreads>;

  // The noise lies between -2.9 and 16.7, so a token this far below the first cannot beat it.
  static constexpr float kHopeless = -20;

  Sample op;
  float* adjusted;  // [rows, vocab]

  SHOAL_DEVICE int vocab() const { return static_cast<int>(op.logits.shape[1]); }

  SHOAL_DEVICE void run(Shared& block) const {
    const int64_t r = block_index().x;
    const SamplingRow row = op.rows[r];
    const TokenId token = row.request_index == kNoRequestIndex ? 0 : choose(block, row, r);
    if (thread_index() != 0) return;
    op.out[r] = token;
    if (row.request_index != kNoRequestIndex)
      op.last_sampled_tokens[row.request_index] = token == kNonFiniteLogits ? 0 : token;
  }

  SHOAL_DEVICE TokenId choose(Shared& block, const SamplingRow& row, int64_t r) const {
    const float* logits = op.logits[r].data;
    Rank highest = block.reduce(highest_finite_rank<kThreads>(logits, vocab()), Max());
    if (highest == kAboveAllRanks) return kNonFiniteLogits;
    const bool penalized = row.has_penalties();
    if (penalized || row.biases > 0 || row.mask != kNoMask) {
      float* copy = adjusted + r * vocab();
      adjust(row, penalized ? row.length : 0, logits, copy);
      logits = copy;
      highest = block.reduce(highest_rank_below<kThreads>(kAboveAllRanks, logits, vocab()), Max());
    }
    const TokenId first = index_of(highest);
    if (row.temperature == 0 || !is_finite(logits[first])) return first;
    return draw(block, row, logits, first);
  }

  // Applies the penalties for the first `history` tokens, the mask and the biases. Until it holds
  // its token's logit, each word of `out` holds a tally of that token.
  SHOAL_DEVICE void adjust(const SamplingRow& row, int32_t history, const float* logits,
                           float* out) const {
    constexpr int32_t kInPrompt = 1 << 30;
    for (int token = thread_index(); token < vocab(); token += kThreads) out[token] = 0;
    sync_block();
    for (int32_t position = thread_index(); position < history; position += kThreads) {
      const int64_t slot = slot_of(&op.pages[row.first_page], op.token_pool.shape[1], position);
      auto* tally = reinterpret_cast<int32_t*>(out + op.token_pool.data[slot]);
      if (position < row.prompt_length) {
        atomic_or(tally, kInPrompt);
      } else {
        atomic_add(tally, 1);
      }
    }
    sync_block();
    for (int token = thread_index(); token < vocab(); token += kThreads) {
      const uint32_t tally = bits_of(out[token]);
      const auto generated = static_cast<float>(tally % kInPrompt);
      float logit = logits[token];
      if (tally != 0) {
        logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
      }
      if (generated > 0) logit -= generated * row.frequency_penalty + row.presence_penalty;
      const bool allowed = row.mask == kNoMask || mask_allows(op.masks[row.mask].data, token);
      out[token] = allowed ? logit : -kInfinity;
    }
    sync_block();
    for (int32_t i = thread_index(); i < row.biases; i += kThreads) {
      const auto [token, bias] = op.biases[row.first_bias + i];
      out[token] = is_finite(bias) ? out[token] + bias : bias;
    }
    sync_block();
  }

  SHOAL_DEVICE TokenId draw(Shared& block, const SamplingRow& row, const float* logits,
                            TokenId first) const {
    const float largest = logits[first];
    const auto scaled = [&](float logit) { return (logit - largest) / row.temperature; };
    for (Rank dropped = 0;;) {
      Rank best = 0;
      for_each_value<kThreads>(logits, vocab(), [&](float logit, int token) {
        const float score = scaled(logit);
        const bool candidate =
            score > kHopeless && rank_of(logit, token) > dropped && expf(score) >= row.min_p;
        if (!candidate && token != first) return;
        const float noise = -logf(-logf(sampling_uniform(row.seed, row.length, token)));
        best = Max()(best, rank_of(score + noise, token));
      });
      const TokenId winner = index_of(block.reduce(best, Max()));
      if (winner == first || (row.top_k <= 0 && row.top_p >= 1)) return winner;

      dropped = rank_of(logits[winner], winner);
      int32_t tokens_before = 0;
      float mass_before = 0;
      float mass = 0;
      for_each_value<kThreads>(logits, vocab(), [&](float logit, int token) {
        const float weight = expf(scaled(logit));
        mass += weight;
        if (rank_of(logit, token) <= dropped) return;
        ++tokens_before;
        mass_before += weight;
      });
      tokens_before = block.reduce(tokens_before, Sum());
      mass_before = block.reduce(mass_before, Sum());
      mass = block.reduce(mass, Sum());
      const bool within_k = row.top_k <= 0 || tokens_before < row.top_k;
      const bool within_p = row.top_p >= 1 || mass_before <= row.top_p * mass;
      if (within_k && within_p) return winner;
    }
  }
};

}  // namespace

void launch_sample(Queue& queue, const Sample& op) {
  const SamplingScratch layout(op.rows.shape[0], op.logits.shape[1]);
  launch(queue, {op.rows.shape[0]},
         SampleKernel{op, region<float>(queue.scratch(layout), layout.adjusted)});
}

}  // namespace shoal::cuda
