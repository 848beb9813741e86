#pragma once

// Attention with a running softmax, for every form in forms.cuh.
//
// A block takes a tile of one sequence's rows, one KV head and one split of the keys. Its queries
// stay in shared memory while keys stream through it, 64 at a time. Each row of warps owns
// 16 rows. Several warps in a row share the keys for the scores, trade maxima and weights through
// shared memory, and share the columns for the values.
//
// Keys that no row of the block may see are never read, since they may be NaN. Key tiles start at
// multiples of 64, a row's own position decides which of them each split has, and a tile that a row
// cannot see changes none of its bits. So a row's result depends on its position and the number of
// splits alone, whatever the block's shape.
//
// In sparse attention each token is a sequence of its own, whose keys are the selected positions.

#include <cmath>
#include <numbers>

#include "backend/cuda/attention/key_loaders.cuh"
#include "backend/cuda/attention/query_tiles.cuh"

namespace shoal::cuda {

// With more than one split, blocks write here and a second kernel merges.
struct Partials {
  int32_t splits = 1;
  float* values = nullptr;    // [tokens, heads, splits, value width]; unwritten if a split is empty
  float* log_sums = nullptr;  // [tokens, heads, splits], base 2; -infinity if a split is empty
};

template <class Form, template <class, int> class Loader, int RowWarps, int ColumnWarps>
struct FlashKernel {
  static constexpr int kThreads = RowWarps * ColumnWarps * kWarpSize;
  static constexpr int kRows = RowWarps * 16;
  static constexpr int kValueWidth = Form::kValuePanels * kPanelValues;
  static constexpr int kWarpKeys = kTileKeys / ColumnWarps;
  static constexpr int kWarpValues = kValueWidth / ColumnWarps;
  static constexpr int kKeySteps = kTileKeys / 16;
  static constexpr bool kSharesRows = ColumnWarps > 1;

  using Keys = Loader<Form, kThreads>;
  using Stage = KeyStage<Form>;
  using Scores = float[kWarpKeys / 8][4];
  using Weights = uint32_t[kKeySteps][4];  // A operands: a whole tile's softmax terms, in BF16

  struct alignas(8) KeyRange {
    int32_t first;
    int32_t end;
  };

  // The block's part of the work.
  struct Task : QueryTile {
    KeyRange keys;
  };

  struct Shared {
    Panel<kRows> query[Form::kKeyPanels];
    Keys keys;
    Panel<kSharesRows ? kRows : 1> weights;
    float maxima[ColumnWarps][kRows];
    Task task;  // Here these two take no registers.
    KeyRange ranges[kRows];
  };

  // A thread holds parts of two rows. Register i of a sum belongs to its row i / 2.
  struct Running {
    float maximum[2];
    float total[4];
    float values[kWarpValues / 8][4];
  };

  Attention op;  // Its rows are those of the pass.
  TokenPass pass;
  Partials partials;
  int32_t group;  // Heads for each KV head.
  int32_t tile_numbers;

  SHOAL_DEVICE void run(Shared& shared) const {
    if (warp_index() == 0) {
      const Task found = find_task();
      if (lane_index() == 0) shared.task = found;
    }
    sync_block();
    const Task& task = shared.task;
    if (task.rows == 0) return;
    if (thread_index() < kRows) shared.ranges[thread_index()] = keys_of(task, thread_index());
    if (task.keys.first < task.keys.end) {
      load_queries(shared, task);
      load_keys(shared, 0, task.keys.first);
    }
    // Where warps share rows, the branch would cost the widest block registers that it lacks.
    const bool warp_is_live = kSharesRows || warp_row() < task.rows;
    Running running{{-kInfinity, -kInfinity}, {}, {}};

    for (int32_t key = task.keys.first, turn = 0; key < task.keys.end;
         key += kTileKeys, turn ^= 1) {
      Stage& stage = shared.keys.finish(turn);
      if (key + kTileKeys < task.keys.end) load_keys(shared, turn ^ 1, key + kTileKeys);

      Scores scores = {};
      if (warp_is_live) multiply_keys(shared, stage, scores);
      scale_and_mask(shared, scores, key);
      Weights weights;
      softmax_step(shared, scores, running, weights);
      if (warp_is_live) multiply_values(stage, weights, running);
    }
    store(task, running);
  }

  static SHOAL_DEVICE int warp_row() { return warp_index() / ColumnWarps * 16; }
  static SHOAL_DEVICE int warp_column() { return warp_index() % ColumnWarps; }
  static SHOAL_DEVICE int row_of(int half) {
    return warp_row() + place_in_sum(lane_index(), 2 * half).row;
  }

  // Those of this block's split. Both ends rise with the row.
  SHOAL_DEVICE KeyRange keys_of(const QueryTile& tile, int row) const {
    const Sequence& sequence = tile.sequence;
    // At most 0 for padding.
    const int32_t visible = sequence.length - sequence.tokens + (tile.first_row + row) / group + 1;
    const int32_t span = keys_per_split(visible, partials.splits);
    const int32_t first = static_cast<int32_t>(block_index().y) * span;
    return {first, first + span < visible ? first + span : visible};
  }
  SHOAL_DEVICE int64_t token_of(const Task& task, int row) const {
    return task.sequence.first_token + (task.first_row + row) / group;
  }
  SHOAL_DEVICE int64_t head_of(const Task& task, int row) const {
    return block_index().z * group + (task.first_row + row) % group;
  }

  SHOAL_DEVICE QueryTile find_sparse_tile(int32_t number) const {
    const int32_t token_tiles = (group + kRows - 1) / kRows;
    Sequence token = find_token(pass, number / token_tiles);
    const auto top_k = static_cast<int32_t>(op.selected.shape[1]);
    if (token.length > top_k) token.length = top_k;
    return token.tokens == 0 ? QueryTile{} : tile_of(token, number % token_tiles, group, kRows);
  }

  SHOAL_DEVICE Task find_task() const {
    // Late rows have the most keys, so they start first.
    const int32_t number = tile_numbers - 1 - static_cast<int32_t>(block_index().x);
    const QueryTile tile = op.selected.data != nullptr ? find_sparse_tile(number)
                                                       : find_tile(pass, number, group, kRows);
    return {tile, {keys_of(tile, 0).first, keys_of(tile, tile.rows - 1).end}};
  }

  SHOAL_DEVICE void load_queries(Shared& shared, const Task& task) const {
    using Fill = PanelFill<kRows, kThreads>;
    SHOAL_UNROLL
    for (int round = 0; round < Fill::kRounds; ++round) {
      const int row = Fill::row(round);
      const int live = row < task.rows ? row : 0;
      const BF16* from = &op.query[token_of(task, live)][head_of(task, live)][Fill::chunk() * 8];
      SHOAL_UNROLL
      for (int panel = 0; panel < Form::kKeyPanels; ++panel) {
        copy_async<kChunkBytes>(&shared.query[panel].at(row, Fill::chunk()),
                                from + panel * kPanelValues, row < task.rows);
      }
    }
  }

  SHOAL_DEVICE void load_keys(Shared& shared, int turn, int32_t first_key) const {
    const Task& task = shared.task;
    const PageId* pages = op.sequences.pages.data + task.sequence.first_page;
    // Unsigned 32-bit values let the compiler narrow slot_of's division.
    const auto page_size = static_cast<uint32_t>(op.cache.shape[1]);
    const int rows = task.keys.end - first_key;
    shared.keys.start(op, turn, rows, [&](int row) {
      const int32_t key = first_key + (row < rows ? row : 0);
      const auto position = static_cast<uint32_t>(
          op.selected.data != nullptr ? op.selected[task.sequence.first_token][key] : key);
      const int64_t first = slot_of(pages, page_size, position) * op.cache.shape[2];
      return KeyPlace{op.cache.data + first * Keys::kValueBytes, position, block_index().z};
    });
  }

  static SHOAL_DEVICE void multiply_keys(Shared& shared, Stage& stage, Scores& scores) {
    SHOAL_UNROLL
    for (int panel = 0; panel < Form::kKeyPanels; ++panel) {
      SHOAL_UNROLL
      for (int step = 0; step < kPanelSteps; ++step) {
        uint32_t a[4];
        shared.query[panel].load_a(a, warp_row(), step);
        SHOAL_UNROLL
        for (int n = 0; n < kWarpKeys / 8; n += 2) {
          uint32_t b[4];
          stage[panel].load_two_b(b, warp_column() * kWarpKeys + n * 8, step);
          mma_bf16(scores[n], a, b[0], b[1]);
          mma_bf16(scores[n + 1], a, b[2], b[3]);
        }
      }
    }
  }

  SHOAL_DEVICE void scale_and_mask(const Shared& shared, Scores& scores, int32_t first_key) const {
    int32_t ends[2];
    SHOAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const KeyRange range = shared.ranges[row_of(half)];
      ends[half] = first_key >= range.first ? range.end : 0;
    }
    const float scale = op.softmax_scale * std::numbers::log2e_v<float>;
    SHOAL_UNROLL
    for (int n = 0; n < kWarpKeys / 8; ++n) {
      SHOAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int32_t key =
            first_key + warp_column() * kWarpKeys + n * 8 + place_in_sum(lane_index(), i).column;
        scores[n][i] = key < ends[i / 2] ? scores[n][i] * scale : -kInfinity;
      }
    }
  }

  // Raises `maximum` to each row's largest score in this tile.
  static SHOAL_DEVICE void raise_maxima(Shared& shared, const Scores& scores, float (&maximum)[2]) {
    SHOAL_UNROLL
    for (int n = 0; n < kWarpKeys / 8; ++n) {
      SHOAL_UNROLL
      for (int i = 0; i < 4; ++i) maximum[i / 2] = fmaxf(maximum[i / 2], scores[n][i]);
    }
    SHOAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      maximum[half] = warp_reduce<4>(maximum[half], Max());
      if (kSharesRows && lane_index() % 4 == 0) {
        shared.maxima[warp_column()][row_of(half)] = maximum[half];
      }
    }
    if constexpr (kSharesRows) {
      sync_block();
      SHOAL_UNROLL
      for (const auto& of_warp : shared.maxima) {
        maximum[0] = fmaxf(maximum[0], of_warp[row_of(0)]);
        maximum[1] = fmaxf(maximum[1], of_warp[row_of(1)]);
      }
    }
  }

  // Turns scores into weights, and rescales the running sums to the new maxima.
  static SHOAL_DEVICE void softmax_step(Shared& shared, const Scores& scores, Running& running,
                                        Weights& weights) {
    const float before[2] = {running.maximum[0], running.maximum[1]};
    raise_maxima(shared, scores, running.maximum);
    SHOAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int i = 2 * half;
      // A row may have seen no key yet, and -infinity minus itself is NaN.
      const float base = running.maximum[half] == -kInfinity ? 0 : running.maximum[half];
      const float shrink = fast_exp2(before[half] - base);
      running.total[i] *= shrink;
      SHOAL_UNROLL
      for (auto& values : running.values) {
        values[i] *= shrink;
        values[i + 1] *= shrink;
      }
      SHOAL_UNROLL
      for (int n = 0; n < kWarpKeys / 8; ++n) {
        const uint32_t pair =
            pack_bf16(fast_exp2(scores[n][i] - base), fast_exp2(scores[n][i + 1] - base));
        if constexpr (kSharesRows) {
          const int chunk = warp_column() * (kWarpKeys / 8) + n;
          shared.weights.at(row_of(half), chunk).words[lane_index() % 4] = pair;
        } else {
          weights[n / 2][n % 2 * 2 + half] = pair;  // Two sums side by side lie as one A operand.
        }
      }
    }
    if constexpr (kSharesRows) {
      sync_block();
      SHOAL_UNROLL
      for (int step = 0; step < kKeySteps; ++step) {
        shared.weights.load_a(weights[step], warp_row(), step);
      }
    }
  }

  static SHOAL_DEVICE void multiply_values(Stage& stage, const Weights& weights, Running& running) {
    constexpr uint32_t kTwoOnes = 0x3F803F80;
    SHOAL_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
      // A column of ones sums the weights as they were rounded, in the same order in any block.
      mma_bf16(running.total, weights[step], kTwoOnes, kTwoOnes);
      SHOAL_UNROLL
      for (int n = 0; n < kWarpValues / 8; n += 2) {
        const int column_step = (warp_column() * kWarpValues + n * 8) / 16;
        uint32_t b[4];
        stage[Form::kFirstValuePanel + column_step / kPanelSteps].load_two_b_transposed(
            b, step * 16, column_step % kPanelSteps);
        mma_bf16(running.values[n], weights[step], b[0], b[1]);
        mma_bf16(running.values[n + 1], weights[step], b[2], b[3]);
      }
    }
  }

  SHOAL_DEVICE void store(const Task& task, const Running& running) const {
    SHOAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = row_of(half);
      if (row >= task.rows) continue;
      const int i = 2 * half;
      const float total = running.total[i];
      const float inverse = total == 0 ? 0 : 1 / total;
      const int column = warp_column() * kWarpValues + place_in_sum(lane_index(), i).column;
      const auto write = [&](auto* to) {
        SHOAL_UNROLL
        for (int n = 0; n < kWarpValues / 8; ++n) {
          const int offset = column + n * 8;
          store_pair(to + offset, running.values[n][i] * inverse,
                     running.values[n][i + 1] * inverse);
        }
      };
      if (partials.splits == 1) {
        write(op.out[token_of(task, row)][head_of(task, row)].data);
        continue;
      }
      const int64_t out_row = token_of(task, row) * op.out.shape[1] + head_of(task, row);
      const int64_t partial = out_row * partials.splits + block_index().y;
      if (column == 0) partials.log_sums[partial] = running.maximum[half] + log2f(total);
      if (total != 0) write(partials.values + partial * kValueWidth);
    }
  }
};

}  // namespace shoal::cuda
