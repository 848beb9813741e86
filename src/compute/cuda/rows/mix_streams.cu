// MixStreams is two kernels, since a token's logits need all of its columns, and its output needs
// the logits.
//
// The first cuts the hidden size into slices. A block holds one slice of the weight in registers,
// and takes tokens a few at a time: it writes to their streams, and sums that slice's part of their
// logits. So one token is spread over as many SMs as there are slices, and many tokens read the
// weight once a block. The second adds up the parts, and reads the streams again for the norm.
//
// No sum's order depends on the number of tokens.

#include <algorithm>

#include "compute/cuda/kernel/activations.cuh"
#include "compute/cuda/rows/add_norm.cuh"
#include "compute/cuda/rows/rows.h"

namespace shoal::cuda {
namespace {

constexpr int kLogits = kStreams * (kStreams + 2);
constexpr int kCoefficients = kStreams * (kStreams + 1);

// [tokens, slices, 32]: a slice's part of each logit, and then of the streams' sum of squares.
using LogitParts = View<float, 3>;
static_assert(StreamScratch::kParts == kWarpSize && kLogits < kWarpSize);

// Block (x, y) has slice x. Of every `teams` batches of tokens, it takes the y-th.
struct WriteStreamsKernel {
  static constexpr int kThreads = StreamScratch::kSliceColumns;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kWarpTokens = 2;
  static constexpr int kBatchTokens = kWarps * kWarpTokens;
  static constexpr int kQuad = 4;
  static constexpr int kLaneLogits = kLogits * kStreams / kWarpSize;
  static constexpr int kWarpQuads = kWarpSize / kQuad;

  struct alignas(16) Quad {
    float at[kQuad];
  };
  struct alignas(8) Bf16Quad {
    uint32_t pairs[2];
  };
  // A slice of one stream. With the padding, neighbouring lines start in different banks.
  using Line = Quad[kWarpSize + 1];

  struct Shared {
    Line weights[kLogits * kStreams];
    Line streams[kBatchTokens][kStreams];
    float sums[kBatchTokens][kWarps * kStreams][kLogits];
  };

  // To write a token's streams, a lane has four columns of each, and one coefficient.
  struct Fetched {
    Quad streams[kStreams];
    Bf16Quad delta;
    Bf16Quad apart;
    float coefficient;
  };

  // For the logits, a lane has its warp's 32 columns of stream lane % 4, in every eighth row.
  using HeldWeights = Quad[kLaneLogits][kWarpQuads];

  MixStreams op;
  View<const BF16, 2> delta;
  View<const BF16, 2> apart;
  LogitParts parts;
  int32_t batch_tokens;
  int32_t teams;

  SHOAL_DEVICE int64_t hidden() const { return op.gain.shape[0]; }
  SHOAL_DEVICE int64_t tokens() const { return op.residual.shape[0]; }
  static SHOAL_DEVICE int64_t column() {
    return block_index().x * kThreads + int64_t{lane_index()} * kQuad;
  }
  static SHOAL_DEVICE int place_in_batch(int own) { return own * kWarps + warp_index(); }

  SHOAL_DEVICE void prepare(Shared& shared) const {
    const View<const float, 2>& weight = op.next.weight;
    SHOAL_UNROLL_BY(4)
    for (int line = warp_index(); line < kLogits * kStreams; line += kWarps) {
      const bool live = line < weight.shape[0] * kStreams && column() < hidden();
      copy_async<sizeof(Quad)>(&shared.weights[line][lane_index()],
                               weight.data + (live ? line * hidden() + column() : 0), live);
    }
    commit_copies();
  }

  SHOAL_DEVICE void run(Shared& shared) const {
    int64_t first = block_index().y * batch_tokens;
    Fetched fetched[kWarpTokens];
    fetch(first, fetched);
    HeldWeights weights;
    hold_weights(shared, weights);
    for (; first < tokens(); first += int64_t{teams} * batch_tokens) {
      const int count = count_from(first);
      float squares[kWarpTokens] = {};
      SHOAL_UNROLL
      for (int own = 0; own < kWarpTokens; ++own) {
        const int place = place_in_batch(own);
        if (place < count) squares[own] = write(first + place, fetched[own], shared.streams[place]);
      }
      sync_block();
      fetch(first + int64_t{teams} * batch_tokens, fetched);
      SHOAL_UNROLL_BY(2)
      for (int place = 0; place < count; ++place) multiply(shared, place, weights);
      sync_block();
      SHOAL_UNROLL
      for (int own = 0; own < kWarpTokens; ++own) {
        const int place = place_in_batch(own);
        if (place >= count) continue;
        parts[first + place][block_index().x][lane_index()] =
            lane_index() < kLogits ? add_up(shared, place) : squares[own];
      }
    }
  }

  // At most 0 past the last token.
  SHOAL_DEVICE int count_from(int64_t first) const {
    return static_cast<int>(tokens() - first < batch_tokens ? tokens() - first : batch_tokens);
  }

  static SHOAL_DEVICE void hold_weights(Shared& shared, HeldWeights& weights) {
    wait_for_copies<0>();
    sync_block();
    SHOAL_UNROLL
    for (int row = 0; row < kLaneLogits; ++row) {
      SHOAL_UNROLL
      for (int quad = 0; quad < kWarpQuads; ++quad) {
        weights[row][quad] =
            shared.weights[row * kWarpSize + lane_index()][warp_index() * kWarpQuads + quad];
      }
    }
  }

  // Columns past the edge become zero.
  SHOAL_DEVICE void fetch(int64_t first, Fetched (&fetched)[kWarpTokens]) const {
    SHOAL_UNROLL
    for (int own = 0; own < kWarpTokens; ++own) {
      Fetched& to = fetched[own];
      to = {};
      if (place_in_batch(own) >= count_from(first)) continue;
      const int64_t token = first + place_in_batch(own);
      if (delta.data != nullptr && op.mixes && lane_index() < kCoefficients) {
        to.coefficient = op.coefficients[token][lane_index()];
      }
      if (column() >= hidden()) continue;
      SHOAL_UNROLL
      for (int k = 0; k < kStreams; ++k) to.streams[k] = *quad_of(token, k);
      if (delta.data == nullptr) continue;
      to.delta = *reinterpret_cast<const Bf16Quad*>(&delta[token][column()]);
      if (apart.data == nullptr) continue;
      to.apart = *reinterpret_cast<const Bf16Quad*>(&apart[token][column()]);
    }
  }

  SHOAL_DEVICE Quad* quad_of(int64_t token, int stream) const {
    return reinterpret_cast<Quad*>(&op.residual[token][stream * hidden() + column()]);
  }

  static SHOAL_DEVICE Quad widened(const Bf16Quad& values) {
    Quad wide;
    unpack_bf16(values.pairs[0], wide.at[0], wide.at[1]);
    unpack_bf16(values.pairs[1], wide.at[2], wide.at[3]);
    return wide;
  }

  static SHOAL_DEVICE void add_to(Quad& sum, float weight, const Quad& values) {
    SHOAL_UNROLL
    for (int i = 0; i < kQuad; ++i) sum.at[i] = fmaf(weight, values.at[i], sum.at[i]);
  }

  // Collective: leaves the token's new streams in memory and in `lines`. Gives their sum of
  // squares.
  SHOAL_DEVICE float write(int64_t token, const Fetched& fetched, Line (&lines)[kStreams]) const {
    const bool adds = delta.data != nullptr;
    Quad added = widened(fetched.delta);
    add_to(added, 1, widened(fetched.apart));
    float squares = 0;
    SHOAL_UNROLL
    for (int k = 0; k < kStreams; ++k) {
      Quad stream = fetched.streams[k];
      if (adds && op.mixes) {
        stream = {};
        add_to(stream, shuffle(fetched.coefficient, k), added);
        SHOAL_UNROLL
        for (int j = 0; j < kStreams; ++j) {
          add_to(stream, shuffle(fetched.coefficient, (j + 1) * kStreams + k), fetched.streams[j]);
        }
      } else {
        add_to(stream, 1, added);
      }
      if (adds && column() < hidden()) *quad_of(token, k) = stream;
      lines[k][lane_index()] = stream;
      SHOAL_UNROLL
      for (const float value : stream.at) squares = fmaf(value, value, squares);
    }
    return warp_reduce(squares, Sum());
  }

  static SHOAL_DEVICE void multiply(Shared& shared, int place, const HeldWeights& weights) {
    const int stream = lane_index() % kStreams;
    float sums[kLaneLogits] = {};
    SHOAL_UNROLL
    for (int quad = 0; quad < kWarpQuads; ++quad) {
      const Quad values = shared.streams[place][stream][warp_index() * kWarpQuads + quad];
      SHOAL_UNROLL
      for (int row = 0; row < kLaneLogits; ++row) {
        SHOAL_UNROLL
        for (int i = 0; i < kQuad; ++i) {
          sums[row] = fmaf(weights[row][quad].at[i], values.at[i], sums[row]);
        }
      }
    }
    SHOAL_UNROLL
    for (int row = 0; row < kLaneLogits; ++row) {
      shared.sums[place][warp_index() * kStreams + stream]
                 [(row * kWarpSize + lane_index()) / kStreams] = sums[row];
    }
  }

  static SHOAL_DEVICE float add_up(const Shared& shared, int place) {
    float sum = 0;
    SHOAL_UNROLL
    for (const auto& sums : shared.sums[place]) sum += sums[lane_index()];
    return sum;
  }
};

// Sinkhorn's iteration, by one thread.
struct MixMatrix {
  float at[kStreams][kStreams];

  SHOAL_DEVICE void balance(float epsilon, int32_t rounds) {
    SHOAL_UNROLL
    for (auto& row : at) {
      const float largest = fmaxf(fmaxf(row[0], row[1]), fmaxf(row[2], row[3]));
      SHOAL_UNROLL
      for (float& value : row) value = fast_exp(value - largest);
    }
    normalize<true>(0);
    SHOAL_UNROLL
    for (int i = 0; i < kStreams * kStreams; ++i) at[i / kStreams][i % kStreams] += epsilon;
    SHOAL_UNROLL_BY(1)
    for (int32_t round = 0; round < rounds; ++round) {
      if (round > 0) normalize<true>(epsilon);
      normalize<false>(epsilon);
    }
  }

  template <bool Rows>
  SHOAL_DEVICE void normalize(float epsilon) {
    SHOAL_UNROLL
    for (int line = 0; line < kStreams; ++line) {
      const auto value = [&](int i) -> float& { return Rows ? at[line][i] : at[i][line]; };
      const float inverse = fast_reciprocal(value(0) + value(1) + (value(2) + value(3)) + epsilon);
      SHOAL_UNROLL
      for (int i = 0; i < kStreams; ++i) value(i) *= inverse;
    }
  }
};

// The first `balancing` blocks make the coefficients of 32 tokens each, which takes about as long
// as a norm. The others take a token each, from the last, whose streams L2 may still hold.
struct ReadStreamsKernel {
  static constexpr int kThreads = 512;
  [[maybe_unused]] static constexpr int kBlocksPerSm = 2;  // Only launch() reads it.
  static constexpr int kBalancedTokens = kWarpSize;

  struct Shared {
    BlockReducer<kThreads> block;
    float logits[kBalancedTokens][kWarpSize + 1];  // Or each warp's weights to read with.
  };

  MixStreams op;
  LogitParts parts;
  View<BF16, 2> out;
  RowNorm norm;
  int64_t balancing;

  SHOAL_DEVICE void prefetch() const { prefetch_gains<kThreads>(norm.gain, out.shape[1]); }

  SHOAL_DEVICE void run(Shared& shared) const {
    const int64_t block = block_index().x;
    if (block < balancing) return make_coefficients(shared, block * kBalancedTokens);
    read(shared, out.shape[0] - 1 - (block - balancing));
  }

  // Collective: lane r gets logit r.
  SHOAL_DEVICE float logit_of(int64_t token) const {
    const int row = lane_index() < op.next.base.shape[0] ? lane_index() : 0;
    const float scale = op.next.scale[row < 2 * kStreams ? row / kStreams : 2];
    const float base = op.next.base[row];
    float sum = 0;
    for_each_value<kWarpSize, 16>(parts[token].data, static_cast<int>(parts.stride[0]),
                                  [&](float part, int /*index*/) { sum += part; });
    const float inverse = inverse_rms(shuffle(sum, kLogits), op.residual.shape[1], op.epsilon);
    return fmaf(sum * inverse, scale, base);
  }

  SHOAL_DEVICE void read(Shared& shared, int64_t token) const {
    const float* streams = op.residual[token].data;
    for (int i = thread_index() * kLineFloats; i < op.residual.shape[1];
         i += kThreads * kLineFloats) {
      prefetch_line(streams + i);
    }
    float* weights = shared.logits[warp_index()];
    const bool is_delayed = op.reads.data != nullptr;
    if (!is_delayed) {
      weights[lane_index()] = sigmoid(logit_of(token)) + op.next.epsilon;
    } else if (lane_index() < kStreams) {
      weights[lane_index()] =
          op.starts ? (lane_index() == 0 ? 1 : 0) : op.reads[token][lane_index()];
    }
    sync_warp();
    const auto merged = [&](int column) {
      Vector sum{};
      SHOAL_UNROLL_BY(2)
      for (int k = 0; k < kStreams; ++k) {
        add_scaled(sum, weights[k], load_vector(streams + k * out.shape[1] + column));
      }
      return sum;
    };
    norm.run<kThreads>(
        token, merged, out[token], [](int /*column*/, const Vector& values) { return values; },
        [&](float squares) { return shared.block.reduce(squares, Sum()); });
    // The norm's barrier lies between every warp's reading of these and this.
    if (!is_delayed || !op.next.writes() || warp_index() != 0) return;
    const float own = sigmoid(logit_of(token)) + op.next.epsilon;
    if (lane_index() < kStreams) op.reads[token][lane_index()] = own;
  }

  SHOAL_DEVICE void make_coefficients(Shared& shared, int64_t first) const {
    SHOAL_UNROLL_BY(1)
    for (int i = warp_index(); i < kBalancedTokens && first + i < out.shape[0];
         i += kThreads / kWarpSize) {
      shared.logits[i][lane_index()] = logit_of(first + i);
    }
    sync_block();
    if (thread_index() >= kBalancedTokens || first + thread_index() >= out.shape[0]) return;
    const float* logits = shared.logits[thread_index()];
    float* coefficients = op.coefficients[first + thread_index()].data;
    MixMatrix mix;
    SHOAL_UNROLL
    for (int i = 0; i < kStreams * kStreams; ++i)
      mix.at[i / kStreams][i % kStreams] = logits[2 * kStreams + i];
    mix.balance(op.next.epsilon, op.next.rounds);
    SHOAL_UNROLL
    for (int k = 0; k < kStreams; ++k) coefficients[k] = 2 * sigmoid(logits[kStreams + k]);
    SHOAL_UNROLL
    for (int i = 0; i < kStreams * kStreams; ++i)
      coefficients[kStreams + i] = mix.at[i / kStreams][i % kStreams];
  }
};

}  // namespace

void launch_mix_streams(Queue& queue, const MixStreams& op) {
  using Write = WriteStreamsKernel;
  const auto [tokens, hidden] = op.out.shape;
  const StreamScratch layout(tokens, hidden);
  const LogitParts parts(region<float>(queue.scratch(layout), layout.parts),
                         {tokens, layout.slices, StreamScratch::kParts});
  const int64_t room = std::max<int64_t>(
      int64_t{Write::kBlocksPerSm} * queue.usable_multiprocessors() / layout.slices, 1);
  const int64_t batch = std::clamp<int64_t>(ceil_div(tokens, room), 1, Write::kBatchTokens);
  const int64_t teams = std::min(room, ceil_div(tokens, batch));
  launch(queue, {layout.slices, teams},
         Write{op, op.delta.as<BF16>(), op.apart.as<BF16>(), parts, static_cast<int32_t>(batch),
               static_cast<int32_t>(teams)});
  const int64_t balancing =
      op.next.writes() ? ceil_div(tokens, ReadStreamsKernel::kBalancedTokens) : 0;
  launch(queue, {balancing + tokens},
         ReadStreamsKernel{op,
                           parts,
                           op.out.as<BF16>(),
                           {op.gain.data, op.epsilon, op.rounded, queue.power_of_two_scales},
                           balancing});
}

}  // namespace shoal::cuda
