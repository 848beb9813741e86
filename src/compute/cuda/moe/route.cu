#include <bit>
#include <cmath>

#include "compute/cuda/kernel/activations.cuh"
#include "compute/cuda/kernel/reduce.cuh"
#include "compute/cuda/moe/moe.h"

namespace shoal::cuda {
namespace {

// A block of one warp for each token. Lane k writes the token's k-th choice. All that it may need
// is asked of memory at once, since one user's step waits for this kernel alone.
struct RouteKernel {
  static constexpr int kThreads = kWarpSize;
  static_assert(kMaxTopK <= kThreads);

  struct Shared {
    float scores[kMaxExperts];  // At first the logits,
    float biased[kMaxExperts];  // and the biases.
    int32_t slots[kMaxExperts];
    float group_scores[kMaxExperts];
  };

  Route op;

  SHOAL_DEVICE int experts() const { return static_cast<int>(op.logits.shape[1]); }

  SHOAL_DEVICE void run(Shared& shared) const {
    const int64_t token = block_index().x;
    const int32_t* table = op.table_of(token);
    for (int e = lane_index(); e < experts(); e += kThreads) {
      const float* logit = &op.logits[token][e];
      copy_async<4>(&shared.scores[e], logit, true);
      copy_async<4>(&shared.biased[e], has_bias() ? &op.bias[e] : logit, has_bias());
      copy_async<4>(&shared.slots[e], table + e, true);
    }
    commit_copies();
    const bool is_padding = op.tokens[token].is_padding();
    const bool looks_up = has_table() && !is_padding && lane_index() < op.slots.shape[1];
    // Other ranks' tokens are garbage in a step that was aborted.
    const int64_t id = std::bit_cast<uint32_t>(op.tokens[token].token);
    const int32_t listed =
        looks_up && id < op.experts_of_token.shape[0] ? op.experts_of_token[id][lane_index()] : 0;
    wait_for_copies<0>();
    if (is_padding) return write(token, kNoSlot, 0);
    const Rank highest =
        warp_reduce(highest_finite_rank<kThreads>(shared.scores, experts()), Max());
    if (highest == kAboveAllRanks) return write(token, table[lane_index() % experts()], kNaN);

    sync_warp();
    score(shared, shared.scores[index_of(highest)]);
    if (!has_table() && op.rule.kept_groups < op.rule.groups) exclude_weak_groups(shared);

    const int32_t chosen = has_table() ? listed : choose(shared);
    if (op.experts.data != nullptr && lane_index() < op.slots.shape[1])
      op.experts[token][lane_index()] = chosen;
    float sum = 0;
    int32_t uses = 0;
    bool is_repeat = false;
    for (int k = 0; k < op.slots.shape[1]; ++k) {
      const int32_t expert = shuffle(chosen, k);
      sum += shared.scores[expert];
      uses += expert == chosen ? 1 : 0;
      is_repeat |= expert == chosen && k < lane_index();
    }
    if (is_repeat) return write(token, kNoSlot, 0);
    const float divisor = op.rule.normalize ? sum + 1e-20F : 1;
    write(token, shared.slots[chosen],
          shared.scores[chosen] / divisor * op.rule.scale * static_cast<float>(uses));
  }

  // Collective: lane k gets the k-th best expert.
  SHOAL_DEVICE int32_t choose(const Shared& shared) const {
    Rank previous = kAboveAllRanks;
    int32_t chosen = 0;
    for (int k = 0; k < op.slots.shape[1]; ++k) {
      previous =
          warp_reduce(highest_rank_below<kThreads>(previous, shared.biased, experts()), Max());
      if (k == lane_index()) chosen = index_of(previous);
    }
    return chosen;
  }

  SHOAL_DEVICE bool has_table() const { return op.experts_of_token.data != nullptr; }
  SHOAL_DEVICE bool has_bias() const { return op.bias.data != nullptr; }

  SHOAL_DEVICE void write(int64_t token, int32_t slot, float weight) const {
    if (lane_index() >= op.slots.shape[1]) return;
    op.slots[token][lane_index()] = slot;
    op.weights[token][lane_index()] = weight;
  }

  // Only a softmax reads the last two.
  SHOAL_DEVICE float score_of(float logit, float largest, float sum) const {
    if (op.rule.scoring == Scoring::kSqrtSoftplus) return sqrtf(softplus(logit));
    const bool softmax = op.rule.scoring == Scoring::kSoftmax;
    const float power = expf(softmax ? logit - largest : -logit);
    return (softmax ? power : 1) / (softmax ? sum : 1 + power);
  }

  SHOAL_DEVICE void score(Shared& shared, float largest) const {
    float sum = 0;
    if (op.rule.scoring == Scoring::kSoftmax) {
      for_each_value<kThreads>(shared.scores, experts(),
                               [&](float logit, int /*e*/) { sum += expf(logit - largest); });
    }
    sum = warp_reduce(sum, Sum());
    sync_warp();
    for_each_value<kThreads>(shared.scores, experts(), [&](float logit, int e) {
      const float value = score_of(logit, largest, sum);
      shared.scores[e] = value;
      shared.biased[e] += value;
    });
    sync_warp();
  }

  // Four lanes share a group.
  SHOAL_DEVICE void exclude_weak_groups(Shared& shared) const {
    constexpr int kLanes = 4;
    const int groups = op.rule.groups;
    const int size = experts() / groups;
    const auto for_own_groups = [&](const auto& visit) {
      for (int first = 0; first < groups; first += kThreads / kLanes) {
        const int group = first + lane_index() / kLanes;
        visit(group, group < groups ? size : 0, &shared.biased[group < groups ? group * size : 0]);
      }
      sync_warp();
    };
    for_own_groups([&](int group, int members, const float* values) {
      float best = -kInfinity;
      float second = -kInfinity;
      const auto add = [&](float value, int /*member*/) {
        second = fmaxf(second, fminf(best, value));
        best = fmaxf(best, value);
      };
      for_each_value<kLanes>(values, members, add);
      SHOAL_UNROLL
      for (int distance = 1; distance < kLanes; distance *= 2) {
        second = fmaxf(second, shuffle(second, lane_index() ^ distance));
        add(shuffle(best, lane_index() ^ distance), 0);
      }
      if (members == 0 || lane_index() % kLanes != 0) return;
      shared.group_scores[group] = op.rule.group_score == GroupScore::kMax ? best : best + second;
    });
    for_own_groups([&](int group, int members, float* values) {
      const Rank own = members > 0 ? rank_of(shared.group_scores[group], group) : 0;
      int32_t stronger = 0;
      for_each_value<kLanes>(shared.group_scores, groups, [&](float score, int other) {
        stronger += rank_of(score, other) > own ? 1 : 0;
      });
      if (warp_reduce<kLanes>(stronger, Sum()) < op.rule.kept_groups) return;
      for (int i = lane_index() % kLanes; i < members; i += kLanes) values[i] = -kInfinity;
    });
  }
};

}  // namespace

void launch_route(Queue& queue, const Route& op) {
  launch(queue, {op.tokens.shape[0]}, RouteKernel{op});
}

}  // namespace shoal::cuda
