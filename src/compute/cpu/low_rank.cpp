#include <algorithm>

#include "compute/cpu/cpu_ops.h"

namespace shoal::cpu {
namespace {

constexpr int64_t kSortedTokens = 1024;
constexpr int64_t kTileTokens = 8;

// For one group of some tokens that have the same adapter and the same matrix.
void add_to_tile(const Kernels& kernels, const AddLowRank& op, std::span<const int32_t> tokens,
                 int64_t group) {
  const int64_t matrix = op.matrix_of(tokens[0], group);
  if (matrix < 0) return;
  const int32_t adapter = op.adapters[tokens[0]][0];
  for (const LowRank& part : std::span(op.parts).first(op.part_count)) {
    std::array<LowRankRow, kTileTokens> rows;
    for (size_t i = 0; i < tokens.size(); ++i) {
      rows[i] = {op.in.as<float>()[op.row_of(tokens[i])][group].data,
                 op.out.as<float>()[tokens[i]][group].data + part.first_row};
      if (op.replaces) std::fill_n(rows[i].out, part.up.shape[3], 0.0F);
    }
    const int64_t rank = part.rank_of(adapter);
    if (rank == 0) continue;
    kernels.add_low_rank(std::span(rows).first(tokens.size()),
                         part.down.as<BF16>()[matrix][adapter - 1].rows(0, rank),
                         part.up.as<BF16>()[matrix][adapter - 1].rows(0, rank));
  }
}

}  // namespace

// Tokens are sorted by adapter, so that those which share factors read them together. Those that
// choose experts seldom do.
void CpuOps::run(const AddLowRank& op) {
  const auto [tokens, groups, width] = op.out.shape;
  const int64_t most = op.slots.data != nullptr ? 1 : kTileTokens;
  const auto adapter_of = [&](int32_t token) { return op.adapters[token][0]; };
  std::array<int32_t, kSortedTokens> order{};
  std::array<int16_t, kSortedTokens + 1> starts{};
  for (int32_t next = 0; next < tokens;) {
    int16_t count = 0;
    for (; next < tokens && count < kSortedTokens; ++next) {
      if (adapter_of(next) != 0) order[count++] = next;
    }
    std::ranges::sort(std::span(order).first(count), {}, adapter_of);
    int64_t tiles = 0;
    for (int16_t i = 0; i < count; ++i) {
      if (i == 0 || i - starts[tiles - 1] == most ||
          adapter_of(order[i]) != adapter_of(order[i - 1]))
        starts[tiles++] = i;
    }
    starts[tiles] = count;
    const int64_t values = op.parts[0].up.shape[2] * (op.in.shape[2] + width);
    context_.pool.for_each_row(tiles * groups, values, [&](int64_t index, int /*worker*/) {
      const int64_t tile = index / groups;
      add_to_tile(context_.kernels, op,
                  std::span(order).subspan(starts[tile], starts[tile + 1] - starts[tile]),
                  index % groups);
    });
  }
}

}  // namespace shoal::cpu
