#include "model/parallel/comm.h"

#include <algorithm>
#include <numeric>

#include "compute/ops/expert_link.h"

namespace shoal {
namespace {

// Past this, a rank hands on only its share of the rows, since the next stage's ranks have faster
// links to each other.
constexpr int64_t kRowsHandedOnWhole = 32;

int64_t total(std::span<const int64_t> counts) { return std::reduce(counts.begin(), counts.end()); }

// A group's place when all groups' rows are laid end to end.
Range rows_of_group(std::span<const int64_t> group_rows, int64_t group) {
  return {total(group_rows.first(group)), group_rows[group]};
}

}  // namespace

void Comm::trade(const void* from, void* to, const std::function<Trade(int64_t)>& parcels_for) {
  std::vector<Parcel> sent(layout().ranks);
  std::vector<Parcel> received(layout().ranks);
  for (int64_t rank = 0; rank < layout().ranks; ++rank) {
    const Trade parcels = parcels_for(rank);
    sent[rank] = parcels.sent;
    received[rank] = parcels.received;
  }
  wiring_.fabric->all_to_all(static_cast<const std::byte*>(from), sent, static_cast<std::byte*>(to),
                             received);
}

Range Comm::share_of(int64_t rank) const {
  const int64_t ways = layout().attention_tp;
  const int64_t rows = group_tokens_[rank / ways];
  const int64_t first = std::min(rows, rank % ways * ceil_div(rows, ways));
  return {first, std::min(rows - first, ceil_div(rows, ways))};
}

Range Comm::group_ranks() const {
  return {layout().attention_group() * layout().attention_tp, layout().attention_tp};
}

// Each rank trades with those that have the same place in the other groups.
void Comm::gather_groups(const void* own, void* all, int64_t row_bytes,
                         std::span<const int64_t> group_rows) {
  const int64_t ways = layout().attention_tp;
  trade(own, all, [&](int64_t rank) {
    if (rank % ways != layout().attention_rank()) return Trade{};
    return Trade{{0, group_rows[layout().attention_group()] * row_bytes},
                 parcel_of(rows_of_group(group_rows, rank / ways), row_bytes)};
  });
}

void Comm::gather_pieces(Range ranks, const Activations<2>& values,
                         const std::function<Range(int64_t)>& piece_of) {
  if (ranks.count == 1) return;
  const int64_t row_bytes = row_bytes_of(values);
  trade(values.data, values.data, [&](int64_t rank) {
    if (rank == layout().rank || !ranks.holds(rank)) return Trade{};
    return Trade{parcel_of(piece_of(layout().rank), row_bytes),
                 parcel_of(piece_of(rank), row_bytes)};
  });
}

void Comm::gather_shares(const Activations<2>& values) {
  gather_pieces(group_ranks(), values, [this](int64_t rank) { return share_of(rank); });
}

// `partial` holds the rows of the groups in `ranks`. Each rank adds up its share, for its group.
void Comm::sum_shares(Range ranks, const Activations<2>& partial, const Activations<2>& values) {
  const int64_t row_bytes = row_bytes_of(values);
  const int64_t ways = layout().attention_tp;
  const int64_t first_row = rows_of_group(group_tokens_, ranks.first / ways).first;
  const Range mine = share_of(layout().rank);
  std::byte* addends = wiring_.buffers.staging.data;
  trade(partial.data, addends, [&](int64_t rank) {
    if (!ranks.holds(rank)) return Trade{};
    Range theirs = share_of(rank);
    theirs.first += rows_of_group(group_tokens_, rank / ways).first - first_row;
    return Trade{parcel_of(theirs, row_bytes),
                 parcel_of({(rank - ranks.first) * mine.count, mine.count}, row_bytes)};
  });
  if (mine.count > 0) {
    wiring_.ops.run(SumParts{{addends, values.type, {ranks.count, mine.count, values.shape[1]}},
                             values.rows(mine.first, mine.count)});
  }
  gather_shares(values);
}

// Both of our own ways add in rank order, so the size of the batch changes no bit.
void Comm::sum_in_group(const Activations<2>& values) {
  const Range ranks = group_ranks();
  if (ranks.count == 1) return;
  const Team team = ranks.count == layout().ranks ? Team::kReplica : Team::kAttentionGroup;
  if (!wiring_.ordered_sums && wiring_.fabric->all_reduce(team, values)) return;
  if (most_group_rows() > kRowsSummedEverywhere) {
    sum_shares(ranks, values, values);
    return;
  }
  const auto [rows, hidden] = values.shape;
  const int64_t bytes = rows * row_bytes_of(values);
  std::byte* addends = wiring_.buffers.staging.data;
  trade(values.data, addends, [&](int64_t rank) {
    return ranks.holds(rank) ? Trade{{0, bytes}, {(rank - ranks.first) * bytes, bytes}} : Trade{};
  });
  wiring_.ops.run(SumParts{{addends, values.type, {ranks.count, rows, hidden}}, values});
}

Range Comm::handed_rows(const Activations<2>& rows) const {
  return most_group_rows() > kRowsHandedOnWhole ? share_of(layout().rank) : Range{0, rows.shape[0]};
}

void Comm::take_over(const Activations<2>& rows) {
  const std::array<Parcel, 2> received{parcel_of(handed_rows(rows), row_bytes_of(rows)), {}};
  wiring_.neighbours.previous->all_to_all(rows.data, std::array<Parcel, 2>{}, rows.data, received);
  if (most_group_rows() > kRowsHandedOnWhole) gather_shares(rows);
}

void Comm::hand_on(const Activations<2>& rows) {
  const std::array<Parcel, 2> sent{Parcel{}, parcel_of(handed_rows(rows), row_bytes_of(rows))};
  wiring_.neighbours.next->all_to_all(rows.data, sent, rows.data, std::array<Parcel, 2>{});
}

void Comm::begin(View<const StepToken, 1> tokens) {
  if (StepToken* all = wiring_.buffers.all_tokens.data) {
    gather_groups(tokens.data, all, sizeof(StepToken), group_tokens_);
  }
}

void Comm::gather_attention(View<float, 3> parts) {
  const Range ranks = group_ranks();
  if (layout().head_ways() == 1) return;
  const int64_t bytes = parts.stride[0] * int64_t{sizeof(float)};
  const int64_t cp = layout().attention_cp;
  trade(parts.data, parts.data, [&](int64_t rank) {
    if (rank == layout().rank || !ranks.holds(rank) || rank % cp != layout().context_rank())
      return Trade{};
    return Trade{parcel_of({layout().head_rank(), 1}, bytes),
                 parcel_of({(rank - ranks.first) / cp, 1}, bytes)};
  });
}

void Comm::sum_attention(const Activations<2>& values) { sum_in_group(values); }

std::vector<FfnTile> Comm::enter_ffn(Spread spread, const FfnRows& group) {
  const ExchangeBuffers& buffers = wiring_.buffers;
  FfnRows rows = group;
  int64_t most = ceil_div(most_group_rows(), layout().attention_tp);
  if (spread != Spread::kEveryRow) {
    rows = group.rows(share_of(layout().rank));
  } else if (layout().attention_groups > 1) {
    gather_groups(group.in.data, buffers.staging.data, row_bytes_of(group.in), group_tokens_);
    const Activations<2> partial(buffers.partial.data, buffers.partial.type,
                                 {buffers.partial.shape[0], group.out.shape[1]});
    rows = FfnRows{buffers.all_tokens, buffers.staging, partial}.rows({0, total(group_tokens_)});
  }
  if (spread != Spread::kDispatch) most = rows.count();

  const int64_t step = spread == Spread::kDispatch ? wiring_.round_tokens : wiring_.tile_tokens;
  std::vector<FfnTile> tiles;
  for (int64_t first = 0; first < most; first += step) {
    const int64_t start = std::min(first, rows.count());
    tiles.push_back(
        {rows.rows({start, std::min(step, rows.count() - start)}), std::min(step, most - first)});
  }
  return tiles;
}

void Comm::leave_ffn(Spread spread, const FfnRows& group) {
  if (spread != Spread::kEveryRow) {
    gather_shares(group.out);
  } else if (layout().attention_groups > 1) {
    sum_shares({0, layout().ranks}, wiring_.buffers.partial, group.out);
  } else {
    sum_in_group(group.out);
  }
}

void Comm::dispatch(const FfnTile& tile, View<const int32_t, 2> slots, View<const float, 2> weights,
                    RowAdapters adapters) {
  wiring_.link->dispatch(
      {tile.in, slots, weights, tile.most_on_any_rank, wiring_.overlaps, adapters});
}

void Comm::serve(const Experts& experts) { wiring_.link->serve(experts); }

void Comm::combine(const ConstActivations<2>& shared, const Activations<2>& out) {
  wiring_.link->combine(shared, out);
}

void Comm::count_load(View<const int32_t, 2> slots, View<int32_t, 1> slot_tokens) {
  if (slot_tokens.data == nullptr) return;
  wiring_.ops.run(CountSlots{slots, static_cast<int32_t>(layout().slots().first), slot_tokens});
}

void Comm::record_experts(Spread spread, View<const StepToken, 1> tokens, View<int32_t, 2> experts,
                          View<int32_t, 2> record) {
  int64_t first = 0;
  int64_t end = tokens.shape[0];
  if (spread != Spread::kEveryRow) {
    gather_shares({reinterpret_cast<std::byte*>(experts.data), DType::kF32, experts});
  } else if (layout().attention_groups > 1) {
    const Range own = rows_of_group(group_tokens_, layout().attention_group());
    const int64_t before = tokens.data - wiring_.buffers.all_tokens.data;
    first = std::max(first, own.first - before);
    end = std::min(end, own.first + own.count - before);
  }
  if (first >= end) return;
  wiring_.ops.run(
      StoreExperts{tokens.rows(first, end - first), experts.rows(first, end - first), record});
}

Comm::HeadRows Comm::enter_head(const Activations<2>& in, View<float, 2> logits,
                                std::span<const int64_t> group_rows) {
  const ExchangeBuffers& buffers = wiring_.buffers;
  if (layout().head_tp == 1) return {in, logits};
  if (!head_spans_groups()) return {in, buffers.logit_slice.rows(0, in.shape[0])};
  gather_groups(in.data, buffers.head_input.data, row_bytes_of(in), group_rows);
  const int64_t rows = total(group_rows);
  return {buffers.head_input.rows(0, rows), buffers.logit_slice.rows(0, rows)};
}

void Comm::leave_head(View<float, 2> logits, std::span<const int64_t> group_rows) {
  if (layout().head_tp == 1) return;
  const ExchangeBuffers& buffers = wiring_.buffers;
  const Range ranks = head_spans_groups() ? Range{0, layout().ranks} : group_ranks();
  const int64_t rows = logits.shape[0];
  const int64_t width = buffers.logit_slice.shape[1];
  const int64_t row_bytes = width * int64_t{sizeof(float)};
  trade(buffers.logit_slice.data, buffers.logit_parts.data, [&](int64_t rank) {
    if (!ranks.holds(rank)) return Trade{};
    const Range theirs = head_spans_groups()
                             ? rows_of_group(group_rows, rank / layout().attention_tp)
                             : Range{0, rows};
    return Trade{parcel_of(theirs, row_bytes),
                 parcel_of({(rank - ranks.first) * rows, rows}, row_bytes)};
  });
  if (rows > 0) {
    wiring_.ops.run(JoinColumns{{buffers.logit_parts.data, {ranks.count, rows, width}}, logits});
  }
}

}  // namespace shoal
