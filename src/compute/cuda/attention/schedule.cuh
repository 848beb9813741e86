#pragma once

// How a call's keys are shared among its blocks, for any mix of lengths.
//
// A unit is one tile of query rows and one KV head, with all its keys. Units are laid end to end on
// a line, each as long as its key tiles and kUnitCost, and every block takes an equal share of the
// line. So a block has a run of pieces, of which only the first and the last can be cut from a
// unit.
//
// Each block works out its own share from the sequences' lengths as it starts. That takes no launch
// and no table, and the host knows nothing of it.
//
// Two tiles of rows that read the same keys should read them at the same time, so that memory gives
// them once. Where nearly all tiles have such a partner, a unit is the two, and a team of two
// blocks takes each share.

#include "compute/cuda/attention/query_tiles.cuh"

namespace shoal::cuda {

// A block's part of a unit. It has no rows if there is none.
struct Piece : QueryTile {
  int32_t kv_head = 0;
  int32_t unit_tiles = 0;  // These three count key tiles.
  int32_t first_tile = 0;
  int32_t end_tile = 0;

  constexpr int64_t token(int row, int32_t group) const {
    return sequence.first_token + (first_row + row) / group;
  }
  constexpr int64_t head(int row, int32_t group) const {
    return kv_head * group + (first_row + row) % group;
  }
};

// A block's share, seen from one unit.
struct Share {
  int32_t start = 0;  // From the unit's own.
  int32_t length = 0;
  int32_t team = 1;
  int32_t grain = 1;

  // The key tile at which the share that is `later` further on starts in the unit.
  constexpr int32_t cut(int32_t later, int32_t unit_tiles) const {
    const int32_t tile = start + later * length - kUnitCost;
    return tile >= unit_tiles ? unit_tiles : tile > 0 ? tile / grain * grain : 0;
  }
  // How many later shares start inside the unit.
  constexpr int32_t followers(int32_t unit_tiles) const {
    return (kUnitCost + unit_tiles - 1 - start) / length;
  }
};

// A block's place on the line.
struct Cursor {
  Share share;
  int32_t line_left = 0;  // From this unit's start.
  int32_t sequence = 0;
  int32_t unit = 0;  // Among the sequence's.
};

template <int TileRows>
struct Schedule {
  TokenPass pass;
  int32_t group = 1;  // Rows for each token and KV head.
  int32_t kv_heads = 1;
  // Unless 0, each token is a sequence of its own, with at most this many entries. Or as many
  // groups of `key_group` entries, and then its unfinished one.
  int32_t top_k = 0;
  int32_t key_group = 1;
  int32_t ratio = 1;        // Positions for each entry.
  int32_t window_keys = 0;  // These come before the entries.
  int32_t idle_keys = 0;    // A sequence with no more than this has no work on its keys.
  int32_t grain = 1;        // Units are cut at multiples of this many key tiles.
  int32_t blocks = 1;

  struct Units {
    int32_t row_tiles;  // Of each KV head, or with top_k of each token.
    int32_t count;
    int32_t key_tiles;  // Those of the last token stand for all.

    constexpr int32_t cost() const { return kUnitCost + key_tiles; }
  };

  // No token of a sequence of this length has more.
  constexpr int32_t keys_of(int32_t length) const { return keys_with(length, key_group - 1); }

  constexpr int32_t visible_keys(const QueryTile& tile, int row) const {
    const int32_t length = tile.positions(row, group);
    return keys_with(length, key_group == 1 ? 0 : length % key_group);
  }

  constexpr Units units_of(const Sequence& sequence, int32_t team) const {
    const int32_t row_tiles = ((top_k > 0 ? 1 : sequence.tokens) * group + TileRows - 1) / TileRows;
    const int32_t keys = keys_of(sequence.length);
    return {row_tiles, (top_k > 0 ? sequence.tokens : kv_heads) * teams_for(row_tiles, team),
            keys > idle_keys ? key_tiles_of(keys) : 0};
  }

  // A bound that the host knows.
  constexpr int64_t longest_line(int64_t max_length) const {
    return numbers() * (kUnitCost + key_tiles_of(keys_of(static_cast<int32_t>(max_length))));
  }

  // Collective: where a block's share starts.
  SHOAL_DEVICE Cursor seek(int32_t block) const {
    const auto count = static_cast<int32_t>(pass.sequences.shape[0]);
    const int32_t each = (count + kWarpSize - 1) / kWarpSize;
    const int32_t first = lane_index() * each;
    int32_t alone = 0;
    int32_t paired = 0;
    for (int32_t index = first; index < first + each && index < count; ++index) {
      alone += length_of(pass.sequence(index), 1);
      paired += length_of(pass.sequence(index), 2);
    }
    const int32_t all_alone = warp_reduce(alone, Sum());
    const int32_t all_paired = warp_reduce(paired, Sum());
    const bool pairs = blocks % 2 == 0 && 2 * all_paired - all_alone <= all_alone / kPairWaste;
    const int32_t team = pairs ? 2 : 1;
    const int32_t line = pairs ? all_paired : all_alone;
    const int32_t even = (line * team + blocks - 1) / blocks;
    const int32_t length = Max()(even, Max()(grain, +kLeastShare));
    const int32_t start = block / team * length;
    if (start >= line) return {};

    const int32_t own = pairs ? paired : alone;
    const int32_t before = warp_scan(own) - own;
    const int32_t lane = warp_reduce(before <= start ? lane_index() : 0, Max());
    int32_t passed = shuffle(before, lane);
    int32_t index = lane * each;
    for (; passed + length_of(pass.sequence(index), team) <= start; ++index) {
      passed += length_of(pass.sequence(index), team);
    }
    const int32_t cost = units_of(pass.sequence(index), team).cost();
    const int32_t unit = (start - passed) / cost;
    passed += unit * cost;
    return {{start - passed, length, team, grain}, line - passed, index, unit};
  }

  // The block's next piece. The cursor stays on a unit that later blocks go on with.
  SHOAL_DEVICE Piece next(int32_t block, Cursor& at) const {
    while (at.line_left > 0) {
      const Sequence sequence = pass.sequence(at.sequence);
      const Units units = units_of(sequence, at.share.team);
      if (at.unit == units.count) {
        ++at.sequence;
        at.unit = 0;
        continue;
      }
      const Piece piece = piece_of(sequence, units, block, at);
      if (at.share.start + at.share.length < units.cost()) {
        at.line_left = 0;
        return piece.first_tile < piece.end_tile ? piece : Piece{};
      }
      ++at.unit;
      at.share.start -= units.cost();
      at.line_left -= units.cost();
      if (piece.rows > 0) return piece;
    }
    return {};
  }

  // Without a line: how many numbers whole() takes. Some may have no unit.
  constexpr int64_t numbers() const {
    if (top_k > 0) return pass.tokens * ceil_div(group, TileRows);
    return query_tile_numbers(pass.tokens, pass.sequences.shape[0], group, TileRows) * kv_heads;
  }

  // Collective. Late rows have the most keys, so they come first.
  SHOAL_DEVICE Piece whole(int32_t number) const {
    const int32_t per_head = static_cast<int32_t>(numbers()) / kv_heads;
    const int32_t tile = per_head - 1 - number % per_head;
    const int32_t row_tiles = (group + TileRows - 1) / TileRows;
    Piece piece{top_k > 0
                    ? tile_of(find_token(pass, tile / row_tiles), tile % row_tiles, group, TileRows)
                    : find_tile(pass, tile, group, TileRows),
                number / per_head};
    piece.unit_tiles = piece.end_tile = key_tiles_of(visible_keys(piece, piece.rows - 1));
    return piece;
  }

 private:
  static constexpr int32_t kPairWaste = 32;  // Tiles with no partner may idle 1 block in this many.

  constexpr int32_t keys_with(int32_t length, int32_t unfinished) const {
    if (length <= 0) return 0;
    const int32_t entries = ratio == 1 ? length : length / ratio;
    const int32_t most = top_k * key_group + unfinished;
    return window_keys + (top_k > 0 && entries > most ? most : entries);
  }

  static constexpr int32_t teams_for(int32_t row_tiles, int32_t team) {
    return team == 1 ? row_tiles : (row_tiles + 1) / 2;
  }

  constexpr int32_t length_of(const Sequence& sequence, int32_t team) const {
    const Units units = units_of(sequence, team);
    return units.count * units.cost();
  }

  SHOAL_DEVICE Piece piece_of(const Sequence& sequence, const Units& units, int32_t block,
                              const Cursor& at) const {
    const int32_t teams = teams_for(units.row_tiles, at.share.team);
    const int32_t row_tile = at.unit % teams * at.share.team + block % at.share.team;
    const int32_t outer = at.unit / teams;
    return {tile_of(top_k > 0 ? token_of(sequence, sequence.first_token + outer) : sequence,
                    row_tile, group, TileRows),
            top_k > 0 ? 0 : outer, units.key_tiles, at.share.cut(0, units.key_tiles),
            at.share.cut(1, units.key_tiles)};
  }
};

}  // namespace shoal::cuda
