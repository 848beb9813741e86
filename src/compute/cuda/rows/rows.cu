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

  SHOAL_DEVICE void run(Shared& block) const {
    norm.run(block, delta.data != nullptr,
             [&](int column) { return load_vector(&delta[block_index().x][column]); });
  }
};

// A warp for each token and group.
struct RmsNormKernel {
  static constexpr int kThreads = 128;

  View<BF16, 3> values;
  float epsilon;
  NormOutput output;

  SHOAL_DEVICE void run() const {
    const int64_t item = item_index<kThreads>() / kWarpSize;
    const int64_t groups = values.shape[1];
    const int64_t width = values.shape[2];
    if (item >= values.shape[0] * groups) return;
    const View<BF16, 1> row = values[item / groups][item % groups];
    float squares = 0;
    for (int i = lane_index() * kVector; i < width; i += kWarpSize * kVector) {
      squares += sum_of_squares(load_vector(&row[i]));
    }
    const float scale = inverse_rms(warp_reduce(squares, Sum()), width, epsilon);
    output.store<kWarpSize>(item, row.data, scale, row);
  }
};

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
  launch_threads(
      queue, op.values.shape[0] * op.values.shape[1] * kWarpSize,
      RmsNormKernel{
          op.values.as<BF16>(), op.epsilon, {op.gain.data, op.rounded, queue.power_of_two_scales}});
}

void launch_copy_rows(Queue& queue, View<const BF16, 3> in, const int32_t* indices,
                      View<BF16, 3> out) {
  launch(queue, {out.shape[0]}, CopyRowsKernel{in, indices, out});
}

}  // namespace shoal::cuda
