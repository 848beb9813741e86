// MixSnapshots, with a block for each token. The mixture stays in registers under a running
// softmax, so each snapshot is read once, while the one before it is scored.

#include "compute/cuda/kernel/activations.cuh"
#include "compute/cuda/rows/add_norm.cuh"
#include "compute/cuda/rows/rows.h"

namespace shoal::cuda {
namespace {

struct MixSnapshotsKernel {
  static constexpr int kThreads = AddNormRows::kThreads;
  static constexpr int kTurns = RowNorm::kHeldTurns;
  static_assert(kTurns == 2 && kTurns * kThreads * kVector == kMaxSnapshotWidth);
  using Shared = BlockReducer<kThreads>;

  // A thread's values of a row, with zeros past its end.
  struct Share {
    Vector turns[kTurns] = {};
  };

  MixSnapshots op;
  View<const BF16, 2> delta;
  View<const BF16, 2> apart;
  View<BF16, 2> mixture;
  View<BF16, 2> out;
  RowNorm norm;

  SHOAL_DEVICE void prefetch() const {
    prefetch_gains<kThreads>(op.score_gain.data, out.shape[1]);
    prefetch_gains<kThreads>(op.score_weight.data, out.shape[1]);
    prefetch_gains<kThreads>(op.gain.data, out.shape[1]);
  }

  SHOAL_DEVICE void run(Shared& block) const {
    const int64_t row = block_index().x;
    const auto snapshot = [&](int64_t k) {
      return k < op.count ? load(op.snapshots[row][k].data) : Share{};
    };
    Share next = snapshot(0);
    Share weights = load(op.score_weight.data);
    for_each_turn([&](int turn, int column) {
      weights.turns[turn] = normalized(weights.turns[turn], 1, load_vector(&op.score_gain[column]));
    });
    Share mixed = update_residual(row);
    float best = score(block, mixed, weights);
    float total = is_finite(best) ? 1 : kNaN;
    SHOAL_UNROLL_BY(1)
    for (int64_t k = 0; k < op.count; ++k) {
      const Share candidate = next;
      next = snapshot(k + 1);
      const float own = score(block, candidate, weights);
      const float shrink = fast_exp(best - fmaxf(best, own));
      best = fmaxf(best, own);
      const float weight = fast_exp(own - best);
      total = fmaf(total, shrink, weight);
      SHOAL_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        mixed.turns[turn] = scaled(mixed.turns[turn], shrink);
        add_scaled(mixed.turns[turn], weight, candidate.turns[turn]);
      }
    }
    SHOAL_UNROLL
    for (Vector& values : mixed.turns) values = scaled(values, 1 / total);
    if (mixture.data != nullptr) store(mixture[row].data, mixed);
    norm.run<kThreads>(
        row, [&](int column) { return choose(column < kThreads * kVector, mixed); }, out[row],
        [](int /*column*/, const Vector& values) { return values; },
        [&](float squares) { return block.reduce(squares, Sum()); });
  }

  static SHOAL_DEVICE Vector choose(bool first, const Share& share) {
    Vector values;
    SHOAL_UNROLL
    for (int i = 0; i < kVector; ++i) {
      values.at[i] = first ? share.turns[0].at[i] : share.turns[1].at[i];
    }
    return values;
  }

  SHOAL_DEVICE void for_each_turn(const auto& visit) const {
    SHOAL_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const int column = (turn * kThreads + thread_index()) * kVector;
      if (column < out.shape[1]) visit(turn, column);
    }
  }

  SHOAL_DEVICE Share load(const float* row) const {
    Share share;
    for_each_turn([&](int turn, int column) { share.turns[turn] = load_vector(row + column); });
    return share;
  }

  SHOAL_DEVICE void store(auto* row, const Share& share) const {
    for_each_turn([&](int turn, int column) { store_vector(row + column, share.turns[turn]); });
  }

  // Gives the sum, which it has stored or set aside.
  SHOAL_DEVICE Share update_residual(int64_t row) const {
    Share sum = load(op.residual[row].data);
    for_each_turn([&](int turn, int column) {
      if (delta.data != nullptr) add_scaled(sum.turns[turn], 1, load_vector(&delta[row][column]));
      if (apart.data != nullptr) add_scaled(sum.turns[turn], 1, load_vector(&apart[row][column]));
    });
    if (op.sets_aside) {
      store(op.snapshots[row][op.count].data, sum);
      store(op.residual[row].data, Share{});
    } else if (delta.data != nullptr) {
      store(op.residual[row].data, sum);
    }
    return sum;
  }

  // Collective. Both of its sums go through one reduction, as the halves of a word.
  SHOAL_DEVICE float score(Shared& block, const Share& candidate, const Share& weights) const {
    float squares = 0;
    float dot = 0;
    SHOAL_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      squares += sum_of_squares(candidate.turns[turn]);
      SHOAL_UNROLL
      for (int i = 0; i < kVector; ++i)
        dot += candidate.turns[turn].at[i] * weights.turns[turn].at[i];
    }
    const auto join = [](float low, float high) {
      return uint64_t{bits_of(high)} << 32 | bits_of(low);
    };
    const auto low = [](uint64_t both) { return float_of(static_cast<uint32_t>(both)); };
    const auto high = [&](uint64_t both) { return low(both >> 32); };
    const uint64_t sums = block.reduce(join(squares, dot), [&](uint64_t a, uint64_t b) {
      return join(low(a) + low(b), high(a) + high(b));
    });
    return high(sums) * inverse_rms(low(sums), out.shape[1], op.epsilon);
  }
};

}  // namespace

void launch_mix_snapshots(Queue& queue, const MixSnapshots& op) {
  launch(queue, {op.residual.shape[0]},
         MixSnapshotsKernel{op,
                            op.delta.as<BF16>(),
                            op.apart.as<BF16>(),
                            op.mixture.as<BF16>(),
                            op.out.as<BF16>(),
                            {op.gain.data, op.epsilon, op.rounded, queue.power_of_two_scales}});
}

}  // namespace shoal::cuda
