// PoolKeys, with a thread for each channel and a block for each run of a few groups.
//
// A group's means depend on nothing before it, or with two series on the one group before, which a
// run goes over again. So only a sequence's first run, its head, reads a state. The same slot may
// also be the place of a later position's state. Then the head works that one out too, and no block
// writes what another reads.

#include <algorithm>
#include <numbers>

#include "compute/cuda/attention/attention.h"
#include "compute/cuda/attention/entries.cuh"
#include "compute/cuda/attention/query_tiles.cuh"
#include "compute/cuda/kernel/activations.cuh"

namespace shoal::cuda {
namespace {

constexpr int kRunGroups = 4;      // At most,
constexpr int kRunPositions = 16;  // and no more than it takes to have this many.

// One channel's.
template <int Series>
struct PoolState {
  float means[Series] = {};
  float log_weights[Series] = {};

  SHOAL_DEVICE void advance(const float (&values)[Series], const float (&gates)[Series],
                            bool starts_group, bool starts_sequence) {
    SHOAL_UNROLL
    for (int s = Series - 1; s >= 0; --s) {
      const float mean = starts_group ? means[0] : means[s];
      const float log_weight = starts_group ? log_weights[0] : log_weights[s];
      const float lesser = fast_exp(-fabsf(gates[s] - log_weight));
      const float share = (gates[s] >= log_weight ? 1 : lesser) * fast_reciprocal(1 + lesser);
      const bool is_first = s == 0 ? starts_group : starts_sequence;
      means[s] = is_first ? values[s] : fmaf(share, values[s] - mean, mean);
      log_weights[s] = is_first ? gates[s]
                                : fmaf(fast_log2(1 + lesser), std::numbers::ln2_v<float>,
                                       fmaxf(gates[s], log_weight));
    }
  }
};

// The first blocks take the sequences' heads. The others take the later runs, numbered as tiles of
// query rows are. `InSlots` is for a call with no window pages, whose norm comes first.
template <int Width, int Series, bool InSlots>
struct PoolKeysKernel {
  static constexpr int kThreads = Width;
  static constexpr int kBatch = InSlots ? 4 : 16 / Series;  // Positions in flight.
  static constexpr int kChannels = Series * Width;
  static constexpr int32_t kStates = kKeptStates;
  using State = PoolState<Series>;

  struct Shared {
    alignas(16) float entries[kRunGroups + 1][Width];  // A head may have one more.
  };

  PoolKeys op;
  TokenPass pass;
  int32_t ratio;
  int32_t page_size;
  int32_t run_positions;

  SHOAL_DEVICE void prefetch() const { prefetch_gains<kThreads>(op.gain.data, Width); }

  SHOAL_DEVICE void run(Shared& shared) const {
    const int64_t later = block_index().x - pass.sequences.shape[0];
    const bool is_head = later < 0;
    const QueryTile tile = is_head ? QueryTile{pass.sequences[block_index().x], 0, 1}
                                   : find_tile(pass, later, 1, run_positions);
    const Sequence& sequence = tile.sequence;
    if (keeps_unrotated() && is_head && sequence.length == 0) {
      for (int32_t position = -sequence.tokens; position < 0; ++position)
        unrotated(sequence, position)[thread_index()] = {};
    }
    if (tile.rows == 0 || sequence.length == 0) return;
    const int32_t first = sequence.length - sequence.tokens;
    const int32_t head_end = round_up(first + (Series > 1 ? ratio : 1), run_positions);
    const int32_t from = is_head ? first : head_end + tile.first_row;
    if (from >= sequence.length) return;
    const int32_t run_end = is_head ? head_end : from + run_positions;
    const int32_t end = run_end < sequence.length ? run_end : sequence.length;
    const int32_t rival = rival_of(sequence);

    const State start = is_head && first > 0 && (Series > 1 || first % ratio > 0)
                            ? read(kept(sequence, first - 1))
                            : State{};
    walk(sequence, start, is_head ? first : start_for(from), end,
         [&](int32_t position, bool ends_group, const State& state) {
           if (position < from) return;
           if (ends_group) {
             shared.entries[(position - from) / ratio][thread_index()] = state.means[Series - 1];
           } else if (keeps_unrotated()) {
             unrotated(sequence, position)[thread_index()] = {};
           }
           if (position + kStates < end_in_page(sequence, position)) return;
           if (is_head || position != rival) write(state, kept(sequence, position));
         });
    if (is_head && rival >= end) {
      walk(sequence, {}, start_for(rival), rival + 1,
           [&](int32_t position, bool /*ends_group*/, const State& state) {
             if (position == rival) write(state, kept(sequence, position));
           });
    }
    sync_block();
    store_entries(shared, sequence, from / ratio, end / ratio - from / ratio);
  }

  SHOAL_DEVICE bool keeps_unrotated() const {
    return Width == kWindowWidth && op.unrotated.data != nullptr;
  }

  SHOAL_DEVICE BF16* unrotated(const Sequence& sequence, int64_t position) const {
    const int64_t row = sequence.first_token + sequence.tokens - sequence.length + position;
    return reinterpret_cast<BF16*>(op.unrotated.data) + row * op.unrotated.stride[0];
  }

  // From here, the state at `position` can be made from nothing.
  SHOAL_DEVICE int32_t start_for(int32_t position) const {
    return (position / ratio - (Series - 1)) * ratio;
  }

  // Of the sequence's positions whose states share this one's page or slot.
  SHOAL_DEVICE int32_t end_in_page(const Sequence& sequence, int32_t position) const {
    const int32_t end = position - position % page_size + page_size;
    return !InSlots && end < sequence.length ? end : sequence.length;
  }

  // The last position that has the slot which the head reads. It may be the one that is read, or
  // -1.
  SHOAL_DEVICE int32_t rival_of(const Sequence& sequence) const {
    const int32_t before = sequence.length - sequence.tokens - 1;
    if (before < 0) return -1;
    return before + (end_in_page(sequence, before) - 1 - before) / kStates * kStates;
  }

  // This thread's channel of a state.
  SHOAL_DEVICE float* kept(const Sequence& sequence, int32_t position) const {
    const PageId page = InSlots
                            ? sequence.state.slot
                            : op.sequences.window_pages[sequence.first_page + position / page_size];
    return &op.states[static_cast<int64_t>(page)][position % kStates][thread_index()];
  }

  static SHOAL_DEVICE State read(const float* from) {
    State state;
    SHOAL_UNROLL
    for (int64_t s = 0; s < Series; ++s) {
      state.means[s] = from[s * Width];
      state.log_weights[s] = from[kChannels + s * Width];
    }
    return state;
  }

  static SHOAL_DEVICE void write(const State& state, float* to) {
    SHOAL_UNROLL
    for (int64_t s = 0; s < Series; ++s) {
      to[s * Width] = state.means[s];
      to[kChannels + s * Width] = state.log_weights[s];
    }
  }

  // Collective: of this thread's value in a row. Each warp sums all of the row, and so waits for no
  // other.
  SHOAL_DEVICE float layer_norm(const float* row, float value) const {
    float share[Width / kWarpSize];
    float sum = 0;
    SHOAL_UNROLL
    for (int i = 0; i < Width / kWarpSize; ++i) sum += share[i] = row[i * kWarpSize + lane_index()];
    const float mean = warp_reduce(sum, Sum()) / Width;
    float squares = 0;
    SHOAL_UNROLL
    for (const float own : share) squares = fmaf(own - mean, own - mean, squares);
    const float scale = inverse_rms(warp_reduce(squares, Sum()), Width, op.epsilon);
    return fmaf(op.gain[thread_index()], (value - mean) * scale, op.norm_bias[thread_index()]);
  }

  // Calls visit(position, whether it ends a group, the state after it).
  SHOAL_DEVICE void walk(const Sequence& sequence, State state, int32_t start, int32_t end,
                         const auto& visit) const {
    const int64_t row_of_zero = sequence.first_token + sequence.tokens - sequence.length;
    int32_t in_group = start % ratio;
    SHOAL_UNROLL_BY(1)
    for (; start < end; start += kBatch) {
      float values[kBatch][Series] = {};
      float gates[kBatch][Series] = {};
      int32_t ahead = in_group;
      SHOAL_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        // Past the end it repeats a row, so that no branch keeps the loads apart.
        const int64_t row = row_of_zero + (start + i < end ? start + i : start);
        SHOAL_UNROLL
        for (int s = 0; s < Series; ++s) {
          const int channel = s * Width + thread_index();
          values[i][s] = op.values[row][channel];
          gates[i][s] = op.gates[row][channel] + op.bias.data[ahead * kChannels + channel];
        }
        if constexpr (InSlots) values[i][0] = layer_norm(op.values[row].data, values[i][0]);
        ahead = ahead + 1 < ratio ? ahead + 1 : 0;
      }
      SHOAL_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (start + i >= end) break;
        state.advance(values[i], gates[i], in_group == 0, start + i == 0);
        in_group = in_group + 1 < ratio ? in_group + 1 : 0;
        visit(start + i, in_group == 0, state);
      }
    }
  }

  // A warp takes each of the run's entries. For an index, both of its halves do, and one writes.
  SHOAL_DEVICE void store_entries(const Shared& shared, const Sequence& sequence,
                                  int32_t first_group, int32_t groups) const {
    for (int entry = warp_index(); entry < groups; entry += kThreads / kWarpSize) {
      const int64_t group = first_group + entry;
      const float* cos = op.rope[group * ratio].data;
      const int64_t slot =
          slot_of(op.sequences.pages.data + sequence.first_page,
                  static_cast<uint32_t>(page_size / ratio), static_cast<uint32_t>(group));
      if constexpr (Width == kIndexWidth) {
        store_index_key(shared.entries[entry], cos, slot);
      } else {
        WindowVector values(shared.entries[entry]);
        values.norm(op.gain.data, op.epsilon);
        if (keeps_unrotated()) values.store(unrotated(sequence, (group + 1) * ratio - 1));
        values.rotate(cos);
        values.store(op.cache, slot);
      }
    }
  }

  SHOAL_DEVICE void store_index_key(const float* means, const float* cos, int64_t slot) const {
    constexpr int kLanes = kIndexWidth / kVector;
    const int first = lane_index() % kLanes * kVector;
    Vector values = load_vector(means + first);
    if constexpr (!InSlots) {
      const float squares = warp_reduce<kLanes>(sum_of_squares(values), Sum());
      values = normalized(values, inverse_rms(squares, kIndexWidth, op.epsilon),
                          load_vector(&op.gain[first]));
    }
    const int in_rope = first - (kIndexWidth - static_cast<int>(op.rope.shape[1]));
    if (in_rope >= 0) values = rotate_interleaved<kMlaRope>(values, cos, in_rope);
    hadamard(values);
    const float scale = power_of_two_scale_of<kLanes>(values.at);
    if (lane_index() < kLanes)
      store_codes(op.index.keys.data + slot * kIndexWidth + first, values, scale);
    if (lane_index() == 0) op.index.scales.data[slot] = scale;
  }
};

template <int Width, int Series, bool InSlots = false>
void launch_pool(Queue& queue, const PoolKeys& op) {
  const int64_t tokens = op.values.shape[0];
  const int64_t sequences = op.sequences.rows.shape[0];
  const int64_t run =
      op.ratio() * std::min<int64_t>(kRunGroups, ceil_div(kRunPositions, op.ratio()));
  // A head has at least this many positions.
  const bool heads_suffice = op.sequences.max_tokens <= (Series > 1 ? op.ratio() : 1);
  launch(queue, {sequences + (heads_suffice ? 0 : query_tile_numbers(tokens, sequences, 1, run))},
         PoolKeysKernel<Width, Series, InSlots>{
             op,
             {op.sequences.rows, {}, 0, static_cast<int32_t>(tokens)},
             static_cast<int32_t>(op.ratio()),
             static_cast<int32_t>(op.page_size()),
             static_cast<int32_t>(run)});
}

template <int Width>
void launch_pool(Queue& queue, const PoolKeys& op) {
  op.series() == 1 ? launch_pool<Width, 1>(queue, op) : launch_pool<Width, 2>(queue, op);
}

}  // namespace

void launch_pool_keys(Queue& queue, const PoolKeys& op) {
  if (op.norm_bias.data != nullptr) return launch_pool<kIndexWidth, 1, true>(queue, op);
  op.is_for_index() ? launch_pool<kIndexWidth>(queue, op) : launch_pool<kWindowWidth>(queue, op);
}

}  // namespace shoal::cuda
