// The expanded form of MLA. For a few heads and a window of keys at a time, threads first rebuild
// the keys and values, then attend over them.

#include <algorithm>

#include "compute/cpu/attention_tile.h"
#include "compute/cpu/packing.h"

namespace shoal::cpu {
namespace {

static_assert(kTileKeys <= kQueryRows, "a worker's operands must hold a tile's latents");

// Rebuilds one head's [key; rope; value] rows for a tile, in the worker's scratch.
TileRows expand(const Context& context, const MlaPrefill& op, int64_t head, int64_t tile,
                int64_t keys, int worker) {
  const Kernels& kernels = context.kernels;
  const WorkerScratch& scratch = context.scratch.workers[worker];
  const auto& weights = static_cast<const PackedMlaUp&>(*op.weights);
  const MlaUpShape& shape = weights.shape();
  const int64_t key_width = op.query.shape[2];
  const int64_t width = key_width + shape.value;

  const CacheReader cache(context, op.cache, Fp8Entry::mla(shape.latent, key_width - shape.nope));
  const TileRows entries = cache.find({op.pages.data}, tile, keys, 0, worker);
  TileRows rows{};
  for (int64_t key = 0; key < keys; ++key) {
    BF16* row = &scratch.expanded[key * width];
    std::copy_n(entries[key] + shape.latent, key_width - shape.nope, row + shape.nope);
    rows[key] = row;
  }

  const int32_t adapter = op.adapters.data != nullptr ? op.adapters[0][0] : 0;
  const int64_t rank = op.adapted.rank_of(adapter);
  const auto adapt = [&](int64_t key, int64_t first_row, int64_t count, float* sums) {
    kernels.widen(entries[key], shape.latent, scratch.row.data());
    const LowRankRow row{scratch.row.data(), sums};
    kernels.add_low_rank(
        {&row, 1}, op.adapted.down.as<BF16>()[0][adapter - 1].rows(0, rank),
        op.adapted.up.as<BF16>()[0][adapter - 1].rows(0, rank).slice(1, first_row, count));
  };
  const auto project = [&](const PanelMatrix& matrix, int64_t offset) {
    const Operands latents{scratch.operands.data(), keys, matrix.format};
    const bool is_staged = offset > 0 && matrix.format == weights.keys[head].format;
    for (int64_t key = 0; key < keys && !is_staged; ++key) {
      kernels.widen(entries[key], shape.latent, scratch.row.data());
      kernels.store_operands(scratch.row.data(), shape.latent, latents, key, 0);
    }
    for (int64_t panel = 0; panel < matrix.panels(); ++panel) {
      kernels.multiply(latents, matrix.panel(panel), scratch.sums.data(), kPanelRows);
      const int64_t first_row =
          head * (shape.nope + shape.value) + (offset > 0 ? shape.nope : 0) + panel * kPanelRows;
      for (int64_t key = 0; key < keys; ++key) {
        if (rank > 0) adapt(key, first_row, matrix.rows_in(panel), &scratch.sums[key * kPanelRows]);
        kernels.narrow(&scratch.sums[key * kPanelRows], matrix.rows_in(panel),
                       &scratch.expanded[key * width + offset + panel * kPanelRows]);
      }
    }
  };
  project(weights.keys[head], 0);
  project(weights.values[head], key_width);
  return rows;
}

// The heads and tiles whose panels are in scratch.
struct Window {
  int64_t first_head;
  int64_t heads;
  int64_t first_tile;
  int64_t tiles;
};

void attend_window(const Context& context, const MlaPrefill& op, const Window& window) {
  const TileAttention attention(context, op.query, op.softmax_scale, op.out);
  const auto panels = [&](int64_t head, int64_t tile) -> const TilePanels& {
    return context.scratch
        .window[(head - window.first_head) * kWindowTiles + tile - window.first_tile];
  };

  context.pool.for_each(window.heads * window.tiles, [&](int64_t index, int worker) {
    const int64_t head = window.first_head + index / window.tiles;
    const int64_t tile = window.first_tile + index % window.tiles;
    const int64_t keys = std::min(kTileKeys, op.length - tile * kTileKeys);
    const TileRows rows = expand(context, op, head, tile, keys, worker);
    attention.pack({std::span(rows).first(keys), op.query.shape[2]}, panels(head, tile));
  });

  const int64_t tokens = op.query.shape[0];
  const int64_t blocks = ceil_div(tokens, kQueryRows);
  context.pool.for_each_uneven(window.heads * blocks, [&](int64_t index, int worker) {
    // The last queries see the most keys, so they start first.
    const int64_t first = (blocks - 1 - index / window.heads) * kQueryRows;
    const QueryBlock block{.first_token = 0,
                           .first_position = op.length - tokens,
                           .first_head = window.first_head + index % window.heads,
                           .group = 1,
                           .first_row = first,
                           .rows = std::min(kQueryRows, tokens - first)};
    const int64_t end_tile = std::min(block.tiles(), window.first_tile + window.tiles);
    if (end_tile > window.first_tile) attention.stage_queries(block, worker);
    for (int64_t tile = window.first_tile; tile < end_tile; ++tile) {
      attention.attend_and_fold(block, tile, {panels(block.first_head, tile)}, worker);
    }
  });
}

}  // namespace

void CpuOps::run(const MlaPrefill& op) {
  const int64_t heads = op.query.shape[1];
  const int64_t tiles = ceil_div(op.length, kTileKeys);
  const int64_t window_heads = std::ssize(context_.scratch.window) / kWindowTiles;
  for (int64_t head = 0; head < heads; head += window_heads) {
    for (int64_t tile = 0; tile < tiles; tile += kWindowTiles) {
      attend_window(
          context_, op,
          {head, std::min(window_heads, heads - head), tile, std::min(kWindowTiles, tiles - tile)});
    }
  }
}

}  // namespace shoal::cpu
