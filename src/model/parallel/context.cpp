// Comm's part in context parallelism: rows shared by the ranks that have the same heads, and KV
// that only one of several ranks holds.

#include "model/parallel/comm.h"

namespace shoal {
namespace {

Range part_of(Range whole, int64_t index, int64_t parts) {
  const int64_t first = whole.count * index / parts;
  return {whole.first + first, whole.count * (index + 1) / parts - first};
}

}  // namespace

std::array<Range, 2> context_blocks(int64_t rows, int64_t rank, int64_t ranks) {
  return {part_of({0, rows}, rank, 2 * ranks), part_of({0, rows}, 2 * ranks - 1 - rank, 2 * ranks)};
}

void Comm::gather_context(const Activations<2>& rows) {
  if (!shares_rows()) return;
  const int64_t cp = layout().attention_cp;
  for (const int block : {0, 1}) {
    gather_pieces({layout().rank - layout().context_rank(), cp}, rows, [&](int64_t rank) {
      return context_blocks(rows.shape[0], rank % cp, cp)[block];
    });
  }
}

// Context rank c has computed rows_of(c). Each of its heads' ranks adds up a piece of those, in the
// heads' order.
void Comm::join_heads(const Activations<2>& values, const std::function<Range(int64_t)>& rows_of) {
  const Range ranks = group_ranks();
  const int64_t cp = layout().attention_cp;
  const int64_t ways = layout().head_ways();
  const auto head_rank = [&](int64_t rank) { return (rank - ranks.first) / cp; };
  const auto piece_of = [&](int64_t rank) {
    return part_of(rows_of(rank % cp), head_rank(rank), ways);
  };
  if (ways > 1) {
    const Range mine = piece_of(layout().rank);
    const int64_t row_bytes = row_bytes_of(values);
    std::byte* addends = wiring_.buffers.staging.data;
    trade(values.data, addends, [&](int64_t rank) {
      if (!ranks.holds(rank) || rank % cp != layout().context_rank()) return Trade{};
      return Trade{parcel_of(piece_of(rank), row_bytes),
                   parcel_of({head_rank(rank) * mine.count, mine.count}, row_bytes)};
    });
    if (mine.count > 0) {
      wiring_.ops.run(SumParts{{addends, values.type, {ways, mine.count, values.shape[1]}},
                               values.rows(mine.first, mine.count)});
    }
  }
  gather_pieces(ranks, values, piece_of);
}

void Comm::join_attention(const Activations<2>& values, std::optional<int64_t> only) {
  const int64_t cp = layout().attention_cp;
  const Range all{0, values.shape[0]};
  if (cp == 1) {
    sum_in_group(values);
  } else if (shares_rows()) {
    for (const int block : {0, 1})
      join_heads(values, [&](int64_t rank) { return context_blocks(all.count, rank, cp)[block]; });
  } else if (only) {
    join_heads(values, [&](int64_t rank) { return rank == *only ? all : Range{}; });
  } else if (layout().head_ways() > 1) {
    join_heads(values, [&](int64_t rank) { return part_of(all, rank, cp); });
  }
}

void Comm::collect(int64_t home, std::byte* parts, int64_t bytes) {
  const Range ranks = kv_ranks();
  trade(parts, parts, [&](int64_t rank) {
    Trade parcels;
    if (rank == layout().rank || !ranks.holds(rank)) return parcels;
    if (rank == ranks.first + home) parcels.sent = parcel_of({layout().kv_rank(), 1}, bytes);
    if (layout().kv_rank() == home) parcels.received = parcel_of({rank - ranks.first, 1}, bytes);
    return parcels;
  });
}

void Comm::deal(int64_t home, std::byte* memory, const std::function<Parcel(int64_t)>& parcel_for) {
  const Range ranks = kv_ranks();
  trade(memory, memory, [&](int64_t rank) {
    Trade parcels;
    if (rank == layout().rank || !ranks.holds(rank)) return parcels;
    if (layout().kv_rank() == home) parcels.sent = parcel_for(rank - ranks.first);
    if (rank == ranks.first + home) parcels.received = parcel_for(layout().kv_rank());
    return parcels;
  });
}

void Comm::scatter(int64_t home, std::byte* parts, int64_t bytes) {
  deal(home, parts, [&](int64_t kv_rank) { return parcel_of({kv_rank, 1}, bytes); });
}

void Comm::broadcast(int64_t home, std::byte* memory, int64_t bytes, bool are_many) {
  constexpr int64_t kUnitBytes = 16;  // Libraries copy aligned bytes faster.
  const Range ranks = kv_ranks();
  const int64_t others = ranks.count - 1;
  if (!are_many || others == 1)
    return deal(home, memory, [&](int64_t) { return Parcel{0, bytes}; });
  const int64_t each = round_up(ceil_div(bytes, others), kUnitBytes);
  const auto share = [&](int64_t kv_rank) {
    const int64_t first = std::min(bytes, (kv_rank > home ? kv_rank - 1 : kv_rank) * each);
    return Parcel{first, std::min(each, bytes - first)};
  };
  deal(home, memory, share);
  trade(memory, memory, [&](int64_t rank) {
    const int64_t theirs = rank - ranks.first;
    if (rank == layout().rank || !ranks.holds(rank) || theirs == home || layout().kv_rank() == home)
      return Trade{};
    return Trade{share(layout().kv_rank()), share(theirs)};
  });
}

}  // namespace shoal
