#pragma once

#include "model/parallel/exchange_buffers.h"
#include "model/parallel/rank_fabrics.h"

namespace shoal {

// Token rows on their way through an FFN.
struct FfnRows {
  View<const StepToken, 1> tokens;
  Activations<2> in;
  Activations<2> out;   // Dense, and no wider than `in`.
  RoundedRows rounded;  // Of `in`.

  int64_t count() const { return tokens.shape[0]; }
  FfnRows rows(Range range) const {
    return {tokens.rows(range.first, range.count), in.rows(range.first, range.count),
            out.rows(range.first, range.count), rounded.rows(range.first, range.count)};
  }
};

// Which rows a rank puts through an FFN.
enum class Spread {
  kEveryRow,  // Every group's, through its part of the weights. The ranks' outputs are added.
  kShare,     // Its share of its own group's, whose outputs are whole.
  kDispatch,  // The same, in rounds to experts on other ranks.
};

// As many rows as the buffers hold. In a round, a rank may have none.
struct FfnTile : FfnRows {
  int64_t most_on_any_rank = 0;
};

// The two blocks of a step's rows for which this one of `ranks` attends. A prompt's later rows read
// more keys, so each rank has an early block and a late one.
std::array<Range, 2> context_blocks(int64_t rows, int64_t rank, int64_t ranks);

class ExpertLink;

// One step's channel to the other ranks: all that the decoder knows of the layout. Like ops, calls
// are queued and may be captured. Every rank of a stage makes the same calls in the same order.
//
// Between calls, each rank of an attention group holds all of the group's rows, bit for bit alike.
class Comm {
 public:
  struct Wiring {
    const Layout& layout;
    const ExchangeBuffers& buffers;
    ExchangeOps& ops;
    Fabric* fabric = nullptr;
    ExpertLink* link = nullptr;
    int64_t round_tokens = 0;
    int64_t tile_tokens = 0;
    bool ordered_sums = false;  // Add in rank order, whatever the library offers.
    bool overlaps = false;      // This is one of a step's two halves.
    Neighbours neighbours;
    bool shares_rows = false;  // Ranks with the same heads each attend for their context_blocks().
  };

  Comm(const Wiring& wiring, std::vector<int64_t> group_tokens)
      : wiring_(wiring), group_tokens_(std::move(group_tokens)) {}

  const Layout& layout() const { return wiring_.layout; }
  int64_t most_group_rows() const { return std::ranges::max(group_tokens_); }

  // The group's dense rows, from the stage before and to the next.
  void take_over(const Activations<2>& rows);
  void hand_on(const Activations<2>& rows);

  // Tells the ranks that will see this group's rows which of them are padding.
  void begin(View<const StepToken, 1> tokens);
  // `parts` is [head_ways, rows, width] and dense. Each head_rank() gives its own part.
  void gather_attention(View<float, 3> parts);
  // Adds the partial outputs of all of the group's ranks, in place.
  void sum_attention(const Activations<2>& values);

  // The rest of attention's calls are for context parallelism, in context.cpp.

  bool shares_rows() const { return wiring_.shares_rows; }
  // Fills in the dense rows of the other ranks' blocks, if they share rows.
  void gather_context(const Activations<2>& rows);
  // Adds the heads' partial outputs, and gives them to the whole group. Of the ranks with the same
  // heads, each has computed its blocks; or else `only` that one, or every one, all rows.
  void join_attention(const Activations<2>& values, std::optional<int64_t> only);
  // Among the ranks that split KV. These two move a part of `bytes` for each of them, which lie in
  // their order.
  void collect(int64_t home, std::byte* parts, int64_t bytes);
  void scatter(int64_t home, std::byte* parts, int64_t bytes);
  // The home sends each of the others only a share of many bytes, and they trade those.
  void broadcast(int64_t home, std::byte* memory, int64_t bytes, bool are_many);

  // `group` is the group's rows. Once the tiles are computed, leaving fills `group.out`.
  std::vector<FfnTile> enter_ffn(Spread spread, const FfnRows& group);
  void leave_ffn(Spread spread, const FfnRows& group);

  // A tile's round, if its spread is kDispatch. See ExpertLink.
  void dispatch(const FfnTile& tile, View<const int32_t, 2> slots, View<const float, 2> weights,
                RowAdapters adapters = {});
  void serve(const std::function<void(const RunExperts&)>& experts);
  void combine(const ConstActivations<2>& shared, const Activations<2>& out);
  // Adds this rank's among `slots` to `slot_tokens`, unless that is null.
  void count_load(View<const int32_t, 2> slots, View<int32_t, 1> slot_tokens);
  // Gives `record` the experts of the group's own tokens. See StoreExperts. Under kEveryRow these
  // are a tile's rows. Otherwise they are the group's, of which this rank has filled its share.
  void record_experts(Spread spread, View<const StepToken, 1> tokens, View<int32_t, 2> experts,
                      View<int32_t, 2> record);

  // The GEMM for this rank's slice of the output head. Group g wants group_rows[g] rows of
  // logits, perhaps none. Leaving fills `logits`.
  struct HeadRows {
    Activations<2> in;
    View<float, 2> out;
  };
  HeadRows enter_head(const Activations<2>& in, View<float, 2> logits,
                      std::span<const int64_t> group_rows);
  void leave_head(View<float, 2> logits, std::span<const int64_t> group_rows);

 private:
  // What goes to a rank, and what comes from it.
  struct Trade {
    Parcel sent;
    Parcel received;
  };

  static Parcel parcel_of(Range rows, int64_t row_bytes) {
    return {rows.first * row_bytes, rows.count * row_bytes};
  }
  static int64_t row_bytes_of(const Activations<2>& dense) {
    return dense.shape[1] * size_of(dense.type);
  }

  // The rows of its group's that a rank answers for.
  Range share_of(int64_t rank) const;
  Range group_ranks() const;
  bool head_spans_groups() const { return layout().head_tp > layout().attention_tp; }

  void gather_groups(const void* own, void* all, int64_t row_bytes,
                     std::span<const int64_t> group_rows);
  // Among `ranks`, each of which has the rows that `piece_of` gives for it.
  void gather_pieces(Range ranks, const Activations<2>& values,
                     const std::function<Range(int64_t rank)>& piece_of);
  void gather_shares(const Activations<2>& values);
  void join_heads(const Activations<2>& values, const std::function<Range(int64_t)>& rows_of);
  // The home sends each other rank that splits KV the bytes that are given for its kv_rank().
  void deal(int64_t home, std::byte* memory, const std::function<Parcel(int64_t)>& parcel_for);
  Range kv_ranks() const { return {layout().rank - layout().kv_rank(), layout().kv_ways}; }
  Range handed_rows(const Activations<2>& rows) const;
  void sum_in_group(const Activations<2>& values);
  void sum_shares(Range ranks, const Activations<2>& partial, const Activations<2>& values);
  void trade(const void* from, void* to, const std::function<Trade(int64_t rank)>& parcels_for);

  Wiring wiring_;
  std::vector<int64_t> group_tokens_;
};

}  // namespace shoal
