// A few rows times an adapter's two factors.

#if defined(SHOAL_CPU_LOW_RANK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_LOW_RANK_INL_H
#undef SHOAL_CPU_LOW_RANK_INL_H
#else
#define SHOAL_CPU_LOW_RANK_INL_H
#endif

#include "compute/cpu/kernels/elementwise-inl.h"
#include "compute/ops/low_rank.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::cpu::HWY_NAMESPACE {

// Tokens times ranks in a tile, which is how many sums are in flight.
inline constexpr int64_t kFactorSums = 8;
// A decode step reads each factor once, from memory, and a tile's rows are too short for the
// hardware to see what comes next.
inline constexpr int64_t kFactorValuesAhead = 2048;

HWY_INLINE Floats load_factor(auto at, const BF16* row) {
  return hn::PromoteTo(kFloats, at.load(kNarrow, reinterpret_cast<const hwy::bfloat16_t*>(row)));
}

template <int64_t Ranks>
HWY_INLINE void prefetch_factor(const BF16*& next) {
  constexpr int64_t kLineValues = 32;
#pragma GCC unroll 4
  for (int64_t i = 0; i < Ranks * kLanes; i += kLineValues) __builtin_prefetch(next + i);
  next += Ranks * kLanes;
}

template <int64_t Tokens, int64_t Ranks>
HWY_INLINE void dot_factor_rows(const LowRankRow* rows, View<const BF16, 2> down,
                                float (*narrow)[Tokens]) {
  Floats sums[Ranks * Tokens];
#pragma GCC unroll 8
  for (Floats& sum : sums) sum = hn::Zero(kFloats);
  const BF16* ahead = down.data + kFactorValuesAhead;
  for_each_vector(0, down.shape[1], [&](auto at) HWY_ATTR {
    prefetch_factor<Ranks>(ahead);
#pragma GCC unroll 8
    for (int64_t r = 0; r < Ranks; ++r) {
      const Floats factor = load_factor(at, down[r].data);
#pragma GCC unroll 4
      for (int64_t t = 0; t < Tokens; ++t)
        sums[r * Tokens + t] =
            hn::MulAdd(at.load(kFloats, rows[t].in), factor, sums[r * Tokens + t]);
    }
  });
#pragma GCC unroll 8
  for (int64_t i = 0; i < Ranks * Tokens; ++i)
    narrow[i / Tokens][i % Tokens] = hn::ReduceSum(kFloats, sums[i]);
}

template <int64_t Tokens, int64_t Ranks>
HWY_INLINE void add_factor_rows(const LowRankRow* rows, View<const BF16, 2> up,
                                const float (*narrow)[Tokens]) {
  float* out[Tokens];
#pragma GCC unroll 4
  for (int64_t t = 0; t < Tokens; ++t) out[t] = rows[t].out;
  const BF16* ahead = up.data + kFactorValuesAhead;
  for_each_vector(0, up.shape[1], [&](auto at) HWY_ATTR {
    prefetch_factor<Ranks>(ahead);
    Floats sums[Tokens];
#pragma GCC unroll 4
    for (int64_t t = 0; t < Tokens; ++t) sums[t] = at.load(kFloats, out[t]);
#pragma GCC unroll 8
    for (int64_t r = 0; r < Ranks; ++r) {
      const Floats factor = load_factor(at, up[r].data);
#pragma GCC unroll 4
      for (int64_t t = 0; t < Tokens; ++t)
        sums[t] = hn::MulAdd(hn::Set(kFloats, narrow[r][t]), factor, sums[t]);
    }
#pragma GCC unroll 4
    for (int64_t t = 0; t < Tokens; ++t) at.store(kFloats, sums[t], out[t]);
  });
}

// Each sum has the same terms in the same order in every shape of tile.
template <int64_t Tokens>
void add_low_rank_tile(const LowRankRow* rows, View<const BF16, 2> down, View<const BF16, 2> up) {
  constexpr int64_t kRanks = kFactorSums / Tokens;
  const int64_t rank = down.shape[0];
  float narrow[kMaxLowRank][Tokens];
  int64_t r = 0;
  for (; r + kRanks <= rank; r += kRanks)
    dot_factor_rows<Tokens, kRanks>(rows, down.rows(r, kRanks), narrow + r);
  for (; r < rank; ++r) dot_factor_rows<Tokens, 1>(rows, down.rows(r, 1), narrow + r);
  for (r = 0; r + kFactorSums <= rank; r += kFactorSums)
    add_factor_rows<Tokens, kFactorSums>(rows, up.rows(r, kFactorSums), narrow + r);
  for (; r < rank; ++r) add_factor_rows<Tokens, 1>(rows, up.rows(r, 1), narrow + r);
}

inline void add_low_rank(std::span<const LowRankRow> rows, View<const BF16, 2> down,
                         View<const BF16, 2> up) {
  for (; rows.size() >= 4; rows = rows.subspan(4)) add_low_rank_tile<4>(rows.data(), down, up);
  if (rows.size() >= 2) add_low_rank_tile<2>(rows.data(), down, up);
  if (rows.size() % 2 == 1) add_low_rank_tile<1>(&rows.back(), down, up);
}

}  // namespace shoal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
