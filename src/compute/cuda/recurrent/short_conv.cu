// ShortConv, with a thread for eight channels of a run of one sequence's tokens.
//
// Only a sequence's first run reads the slot's ring, so it also writes it, from the op's input.

#include "compute/cuda/attention/query_tiles.cuh"
#include "compute/cuda/kernel/activations.cuh"
#include "compute/cuda/kernel/vectors.cuh"
#include "compute/cuda/recurrent/recurrent.h"

namespace shoal::cuda {
namespace {

struct ShortConvKernel {
  static constexpr int kThreads = 128;
  [[maybe_unused]] static constexpr int kBlocksPerSm = 4;
  static constexpr int32_t kRun = kStateBlock;  // So that at most one page ends in it.
  static constexpr int kBatch = 4;              // Tokens in flight.
  static constexpr int kEarlier = kConvTaps - 1;
  static constexpr int32_t kRing = kRecentInputs;
  using Earlier = Vector[kEarlier];  // The oldest first.

  ShortConv op;
  View<const BF16, 2> in;
  View<BF16, 2> out;
  TokenPass pass;

  constexpr bool has_one_run_each() const { return op.sequences.max_tokens <= kRun; }

  static SHOAL_DEVICE int32_t channel() {
    return (static_cast<int32_t>(block_index().y) * kThreads + thread_index()) * kVector;
  }

  SHOAL_DEVICE void prefetch() const {
    for (int tap = 0; tap < kConvTaps && channel() < in.shape[1]; ++tap) {
      prefetch_line(&op.weight[tap][channel()]);
    }
  }

  SHOAL_DEVICE void run() const {
    const QueryTile tile = has_one_run_each() ? tile_of(pass.sequences[block_index().x], 0, 1, kRun)
                                              : find_tile(pass, block_index().x, 1, kRun);
    if (tile.rows == 0 || channel() >= in.shape[1]) return;
    const Sequence& sequence = tile.sequence;
    const int32_t row = sequence.first_token + tile.first_row;
    if (sequence.length == 0) {
      for (int i = 0; i < tile.rows; ++i) store_vector(&out[row + i][channel()], Vector{});
      return;
    }
    Earlier earlier;
    if (tile.first_row == 0) {
      trade_with_slot(sequence, earlier);
    } else {
      SHOAL_UNROLL
      for (int i = 0; i < kEarlier; ++i)
        earlier[i] = load_vector(&in[row - kEarlier + i][channel()]);
    }
    convolve(tile, row, earlier);
  }

  SHOAL_DEVICE float* saved(PageId checkpoint, int i) const {
    return &op.checkpoints[static_cast<int64_t>(checkpoint)][i][channel()];
  }

  // Takes the inputs before the sequence, and leaves its last ones.
  SHOAL_DEVICE void trade_with_slot(const Sequence& sequence, Earlier& earlier) const {
    const auto recent = [&](int32_t position) {
      return &op.slots[static_cast<int64_t>(sequence.state.slot)][position % kRing][channel()];
    };
    const int32_t first = sequence.length - sequence.tokens;
    const PageId checkpoint = sequence.state.checkpoint;
    SHOAL_UNROLL
    for (int i = 0; i < kEarlier; ++i) {
      const int32_t position = first - kEarlier + i;
      earlier[i] = position < 0 ? Vector{}
                                : load_vector(checkpoint != kReservedPage ? saved(checkpoint, i)
                                                                          : recent(position));
    }
    SHOAL_UNROLL
    for (int i = 0; i < kEarlier; ++i) {
      if (checkpoint != kReservedPage) store_vector(recent(first - kEarlier + i), earlier[i]);
    }
    for (int32_t i = Max()(sequence.tokens - kRing, 0); i < sequence.tokens; ++i) {
      store_vector(recent(first + i), load_vector(&in[sequence.first_token + i][channel()]));
    }
  }

  SHOAL_DEVICE void convolve(const QueryTile& tile, int32_t row, Earlier& earlier) const {
    Vector weights[kConvTaps];
    SHOAL_UNROLL
    for (int tap = 0; tap < kConvTaps; ++tap)
      weights[tap] = load_vector(&op.weight[tap][channel()]);
    const int32_t start = tile.positions(0, 1) - 1;
    const int32_t ends_block = kRun - 1 - start % kRun;  // Among the run's tokens.
    const PageId checkpoint = ends_block < tile.rows
                                  ? op.sequences.checkpoint_after(tile.sequence, start + ends_block)
                                  : kReservedPage;
    SHOAL_UNROLL_BY(1)
    for (int first = 0; first < tile.rows; first += kBatch) {
      Chunk inputs[kBatch] = {};
      SHOAL_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < tile.rows) inputs[i] = load_chunk(&in[row + first + i][channel()]);
      }
      SHOAL_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= tile.rows) break;
        store_vector(&out[row + first + i][channel()],
                     step(weights, earlier, to_vector(inputs[i])));
        if (first + i != ends_block || checkpoint == kReservedPage) continue;
        SHOAL_UNROLL
        for (int tap = 0; tap < kEarlier; ++tap) store_vector(saved(checkpoint, tap), earlier[tap]);
      }
    }
  }

  // Gives a token's output, and adds its input to the earlier ones.
  static SHOAL_DEVICE Vector step(const Vector (&weights)[kConvTaps], Earlier& earlier,
                                  const Vector& input) {
    Vector result;
    SHOAL_UNROLL
    for (int c = 0; c < kVector; ++c) {
      float sum = 0;
      SHOAL_UNROLL
      for (int tap = 0; tap < kEarlier; ++tap) {
        sum = fmaf(weights[tap].at[c], earlier[tap].at[c], sum);
        earlier[tap].at[c] = tap + 1 < kEarlier ? earlier[(tap + 1) % kEarlier].at[c] : input.at[c];
      }
      result.at[c] = silu(fmaf(weights[kEarlier].at[c], input.at[c], sum));
    }
    return result;
  }
};

}  // namespace

void launch_short_conv(Queue& queue, const ShortConv& op) {
  const auto [tokens, channels] = op.in.shape;
  const int64_t sequences = op.sequences.rows.shape[0];
  const ShortConvKernel kernel{op,
                               op.in.as<BF16>(),
                               op.out.as<BF16>(),
                               {op.sequences.rows, {}, 0, static_cast<int32_t>(tokens)}};
  const int64_t runs = kernel.has_one_run_each()
                           ? sequences
                           : query_tile_numbers(tokens, sequences, 1, ShortConvKernel::kRun);
  launch(queue, {runs, ceil_div(channels / kVector, ShortConvKernel::kThreads)}, kernel);
}

}  // namespace shoal::cuda
