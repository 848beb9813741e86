#include "compute/cuda/attention/query_tiles.cuh"
#include "compute/cuda/deep_gemm/glue.h"
#include "compute/cuda/deep_gemm/kernels.h"
#include "compute/cuda/kernel/activations.cuh"
#include "compute/cuda/kernel/fp8.cuh"
#include "compute/cuda/kernel/launch.cuh"

namespace shoal::cuda::deep {
namespace {

constexpr int kTurns = 4;  // A lane's loads in flight.

// The grid's warps take turns over parts of the live rows, so room that is empty costs nothing.
// A Mover has kLaneColumns, and a collective move(row, the sort's row, this lane's first column).
template <class Mover>
struct RowPartsKernel {
  static constexpr int kThreads = 128;
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kColumns = kTurns * kWarpSize * Mover::kLaneColumns;

  Mover mover;
  LiveRows live;
  int32_t rows;
  int32_t parts;  // Of a row.
  int32_t warps;

  SHOAL_DEVICE void run() const {
    const int32_t items = parts * (live.tiles != nullptr ? *live.live_tiles * kGroupTile.m : rows);
    const auto first = static_cast<int32_t>(block_index().x) * kWarps + warp_index();
    for (int32_t item = first; item < items; item += warps) {
      const int32_t row = item / parts;
      int32_t sorted = row;
      if (live.tiles != nullptr) {
        const RowTile tile = live.tiles[row / kGroupTile.m];
        if (row % kGroupTile.m >= tile.rows) continue;
        sorted = tile.first_row + row % kGroupTile.m;
      }
      mover.move(row, sorted, item % parts * kColumns + lane_index() * Mover::kLaneColumns);
    }
  }
};

// The largest pass has under 2^19 rows, and a row 2^8 parts.
template <class Mover>
void launch_row_parts(Queue& queue, const Mover& mover, const LiveRows& live,
                      const Extents<2>& array) {
  using Kernel = RowPartsKernel<Mover>;
  constexpr int64_t kBlocksPerSm = 8;
  const int64_t parts = ceil_div(array.shape[1], Kernel::kColumns);
  const int64_t blocks = std::min(ceil_div(array.shape[0] * parts, Kernel::kWarps),
                                  kBlocksPerSm * queue.multiprocessors());
  launch(queue, {blocks},
         Kernel{mover, live, static_cast<int32_t>(array.shape[0]), static_cast<int32_t>(parts),
                static_cast<int32_t>(blocks * Kernel::kWarps)});
}

template <bool Gated>
struct RoundRows {
  static constexpr int kLaneColumns = kVector;
  static constexpr int kStep = kWarpSize * kLaneColumns;

  View<const BF16, 2> in;
  Operand out;
  bool power_of_two;
  GluFunction glu{Glu{}};

  SHOAL_DEVICE void move(int32_t row, int32_t /*sorted*/, int32_t first) const {
    const int64_t width = out.codes.shape[1];
    Chunk chunks[kTurns] = {};
    [[maybe_unused]] Chunk ups[kTurns] = {};
    SHOAL_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const int32_t column = first + turn * kStep;
      if (column >= width) continue;
      chunks[turn] = load_chunk(&in[row][column]);
      if constexpr (Gated) ups[turn] = load_chunk(&in[row][width + column]);
    }
    SHOAL_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const int32_t column = first + turn * kStep;
      if (column - lane_index() * kLaneColumns >= width) break;
      Vector values = to_vector(chunks[turn]);
      if constexpr (Gated) {
        const Vector up = to_vector(ups[turn]);
        glu.with([&](const auto& join) {
          SHOAL_UNROLL
          for (int i = 0; i < kVector; ++i) values.at[i] = join(values.at[i], up.at[i]);
        });
      }
      const float scale = run_scale_of(values.at, power_of_two);
      if (column >= width) continue;
      store_codes(&out.codes[row][column], values, scale);
      if (column % kFp8Block == 0) out.scales[column / kFp8Block][row] = scale;
    }
  }
};

// One lane's share of a part of a row.
template <class T>
SHOAL_DEVICE void copy_part(T* to, const T* from, int32_t first, int64_t width) {
  constexpr int kStep = kWarpSize * static_cast<int>(sizeof(Chunk) / sizeof(T));
  Chunk chunks[kTurns] = {};
  SHOAL_UNROLL
  for (int turn = 0; turn < kTurns; ++turn) {
    const int32_t column = first + turn * kStep;
    if (column < width) chunks[turn] = *reinterpret_cast<const Chunk*>(from + column);
  }
  SHOAL_UNROLL
  for (int turn = 0; turn < kTurns; ++turn) {
    const int32_t column = first + turn * kStep;
    if (column < width) *reinterpret_cast<Chunk*>(to + column) = chunks[turn];
  }
}

struct GatherCodes {
  static constexpr int kLaneColumns = sizeof(Chunk);
  static constexpr int kRuns = kTurns * kWarpSize * kLaneColumns / int{kFp8Block};

  RoundedRows in;
  const int32_t* sources;
  Operand out;

  SHOAL_DEVICE void move(int32_t row, int32_t sorted, int32_t first) const {
    const int32_t source = sources != nullptr ? sources[sorted] : sorted;
    const int64_t run = (first - lane_index() * kLaneColumns) / kFp8Block + lane_index();
    if (lane_index() < kRuns && run < out.scales.shape[0]) {
      out.scales[run][row] = in.scales[source][run];
    }
    if (out.codes.data == in.codes.data) return;
    copy_part(out.codes[row].data, in.codes[source].data, first, out.codes.shape[1]);
  }
};

struct ScatterRows {
  static constexpr int kLaneColumns = kVector;

  View<const BF16, 2> in;
  const int32_t* targets;
  View<BF16, 2> out;

  SHOAL_DEVICE void move(int32_t row, int32_t sorted, int32_t first) const {
    copy_part(out[targets[sorted]].data, in[row].data, first, in.shape[1]);
  }
};

struct GroupEndsKernel {
  static constexpr int kThreads = 64;

  LiveRows live;
  View<int32_t, 1> ends;

  SHOAL_DEVICE void run() const {
    const int64_t group = item_index<kThreads>();
    if (group >= ends.shape[0]) return;
    int32_t tiles = 0;  // Of this group and those before it.
    for (int32_t most = *live.live_tiles; tiles < most;) {
      const int32_t middle = (tiles + most) / 2;
      if (live.tiles[middle].group <= group) {
        tiles = middle + 1;
      } else {
        most = middle;
      }
    }
    const bool is_empty = tiles == 0 || live.tiles[tiles - 1].group != group;
    ends[group] = tiles * kGroupTile.m - (is_empty ? 0 : kGroupTile.m - live.tiles[tiles - 1].rows);
  }
};

// A block a token.
struct PageTableKernel {
  static constexpr int kThreads = 128;

  TokenPass pass;
  const PageId* pages;
  int32_t page_size;
  int32_t top_k;
  int32_t ratio;
  PageTable table;

  SHOAL_DEVICE void run() const {
    const auto token = static_cast<int32_t>(block_index().x);
    const Sequence own = find_token(pass, token);
    const bool scored = own.length / ratio > top_k;
    const int32_t length = scored ? own.length / ratio : 1;
    if (thread_index() == 0) table.lengths[token] = length;
    for (int32_t page = thread_index(); page <= (length - 1) / kPageKeys; page += kThreads) {
      const int64_t slot =
          scored ? slot_of(pages + own.first_page, page_size, int64_t{page} * kPageKeys) : 0;
      table.pages[token][page] = static_cast<int32_t>(slot / kPageKeys);
    }
  }
};

}  // namespace

void launch_round_rows(Queue& queue, View<const BF16, 2> in, const Operand& out) {
  launch_row_parts(queue, RoundRows<false>{in, out, queue.power_of_two_scales}, {}, out.codes);
}

void launch_glu(Queue& queue, View<const BF16, 2> in, const Glu& glu, const LiveRows& live,
                const Operand& out) {
  launch_row_parts(queue, RoundRows<true>{in, out, queue.power_of_two_scales, GluFunction(glu)},
                   live, out.codes);
}

void launch_gather_rows(Queue& queue, const RoundedRows& in, const int32_t* sources,
                        const LiveRows& live, const Operand& out) {
  launch_row_parts(queue, GatherCodes{in, sources, out}, live, out.codes);
}

void launch_scatter_rows(Queue& queue, View<const BF16, 2> in, const int32_t* targets,
                         const LiveRows& live, View<BF16, 2> out) {
  launch_row_parts(queue, ScatterRows{in, targets, out}, live, in);
}

void launch_list_group_ends(Queue& queue, const LiveRows& live, View<int32_t, 1> ends) {
  launch_threads(queue, ends.shape[0], GroupEndsKernel{live, ends});
}

void launch_fill_page_table(Queue& queue, const TokenPass& pass, const IndexSelect& op,
                            const PageTable& table) {
  launch(queue, {pass.tokens},
         PageTableKernel{
             pass, op.sequences.pages.data, static_cast<int32_t>(op.cache.keys.shape[1]),
             static_cast<int32_t>(op.selected.shape[1]), static_cast<int32_t>(op.ratio), table});
}

}  // namespace shoal::cuda::deep
