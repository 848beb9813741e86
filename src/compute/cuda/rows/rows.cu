#include "compute/cuda/rows/add_norm.cuh"
#include "compute/cuda/rows/rows.h"

namespace shoal::cuda {
namespace {

// A block a token.
struct EmbedKernel {
  static constexpr int kThreads = 256;

  Embed op;
  const BF16* table;

  SHOAL_DEVICE void run() const {
    const int64_t row = block_index().x;
    const int64_t hidden = op.residual.shape[1];
    const TokenId token = op.tokens[row].token.resolve(op.last_sampled_tokens.data);
    if (thread_index() == 0 && op.token_pool.data != nullptr) {
      op.token_pool.data[op.tokens[row].slot] = token;
    }
    for (int i = thread_index() * kVector; i < hidden; i += kThreads * kVector) {
      store_vector(&op.residual[row][i], load_vector(table + token * hidden + i));
    }
  }
};

struct AddNormKernel {
  static constexpr int kThreads = AddNormRows::kThreads;
  using Shared = AddNormRows::Shared;

  View<const BF16, 2> delta;
  AddNormRows norm;

  SHOAL_DEVICE void prefetch() const { norm.prefetch(); }

  SHOAL_DEVICE void run(Shared& block) const {
    norm.run(block, delta.data != nullptr,
             [&](int column) { return load_vector(&delta[block_index().x][column]); });
  }
};

// A warp or the whole block for each token and group.
template <int RowThreads>
struct RmsNormKernel {
  static constexpr int kThreads = 128;
  using Shared = BlockReducer<kThreads>;

  View<BF16, 3> values;
  RowNorm norm;

  SHOAL_DEVICE void prefetch() const { prefetch_gains<kThreads>(norm.gain, values.shape[2]); }

  SHOAL_DEVICE void run(Shared& block) const {
    const int64_t item = item_index<kThreads>() / RowThreads;
    const int64_t groups = values.shape[1];
    if (item >= values.shape[0] * groups) return;
    const View<BF16, 1> row = values[item / groups][item % groups];
    norm.run<RowThreads>(
        item, row.data, row, [](int /*column*/, const Vector& read) { return read; },
        [&](float squares) {
          return RowThreads == kThreads ? block.reduce(squares, Sum())
                                        : warp_reduce(squares, Sum());
        });
  }
};

template <int RowThreads>
void launch_rms_norm_by(Queue& queue, const RmsNorm& op) {
  launch_threads(
      queue, op.values.shape[0] * op.values.shape[1] * RowThreads,
      RmsNormKernel<RowThreads>{op.values.as<BF16>(),
                                {op.gain.data, op.epsilon, op.rounded, queue.power_of_two_scales}});
}

// A block a row.
struct CopyRowsKernel {
  static constexpr int kThreads = 256;

  View<const BF16, 3> in;
  const int32_t* indices;
  View<BF16, 3> out;

  SHOAL_DEVICE void run() const {
    const int64_t row = block_index().x;
    const View<const BF16, 2> from = in[indices != nullptr ? indices[row] : row];
    const auto width = static_cast<int>(out.shape[2]);
    for (int i = thread_index() * kVector; i < out.shape[1] * width; i += kThreads * kVector) {
      copy_vector(&out[row][i / width][i % width], &from[i / width][i % width]);
    }
  }
};

}  // namespace

void launch_embed(Queue& queue, const Embed& op, const BF16* table) {
  launch(queue, {op.tokens.shape[0]}, EmbedKernel{op, table});
}

void launch_add_norm(Queue& queue, const AddNorm& op) {
  launch(queue, {op.residual.shape[0]},
         AddNormKernel{op.delta.as<BF16>(), AddNormRows::of(queue, op)});
}

void launch_rms_norm(Queue& queue, const RmsNorm& op) {
  if (op.values.shape[2] <= int64_t{RowNorm::kHeldTurns} * kWarpSize * kVector) {
    return launch_rms_norm_by<kWarpSize>(queue, op);
  }
  launch_rms_norm_by<RmsNormKernel<kWarpSize>::kThreads>(queue, op);
}

void launch_copy_rows(Queue& queue, View<const BF16, 3> in, const int32_t* indices,
                      View<BF16, 3> out) {
  launch(queue, {out.shape[0]}, CopyRowsKernel{in, indices, out});
}

}  // namespace shoal::cuda
