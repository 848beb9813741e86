// The passes over a residual of several streams.

#if defined(SHOAL_CPU_STREAMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_STREAMS_INL_H
#undef SHOAL_CPU_STREAMS_INL_H
#else
#define SHOAL_CPU_STREAMS_INL_H
#endif

#include <algorithm>

#include "compute/cpu/kernels/tiles-inl.h"
#include "compute/ops/stream_ops.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::cpu::HWY_NAMESPACE {

template <int64_t Streams>
void mix_streams_of(const float* delta, const float* coefficients, View<float, 2> streams) {
  float weights[Streams + 1][Streams];  // A copy that the stores cannot alias.
  for (int64_t j = 0; j <= Streams; ++j)
    std::copy_n(coefficients + j * Streams, Streams, weights[j]);
  for_each_vector(0, streams.shape[1], [&](auto at) HWY_ATTR {
    Floats before[Streams];
#pragma GCC unroll 4
    for (int64_t j = 0; j < Streams; ++j) before[j] = at.load(kFloats, streams[j].data);
    const Floats added = at.load(kFloats, delta);
#pragma GCC unroll 4
    for (int64_t k = 0; k < Streams; ++k) {
      Floats sum = added * hn::Set(kFloats, weights[0][k]);
#pragma GCC unroll 4
      for (int64_t j = 0; j < Streams; ++j) {
        sum = hn::MulAdd(before[j], hn::Set(kFloats, weights[j + 1][k]), sum);
      }
      at.store(kFloats, sum, streams[k].data);
    }
  });
}

inline void mix_streams(const float* delta, const float* coefficients, View<float, 2> streams) {
  with_rows<kMaxStreams>(streams.shape[0], [&](auto count) HWY_ATTR {
    mix_streams_of<count>(delta, coefficients, streams);
  });
}

template <int64_t Rows>
void dot_tile(View<const float, 2> in, View<const float, 2> weights, View<float, 2> out) {
  const float* rows[kDotWeightRows];  // The last stands in for any that are missing.
  for (int64_t r = 0; r < kDotWeightRows; ++r)
    rows[r] = weights[std::min(r, weights.shape[0] - 1)].data;
  Floats sums[Rows * kDotWeightRows];
#pragma GCC unroll 16
  for (Floats& sum : sums) sum = hn::Zero(kFloats);
  for_each_vector(0, in.shape[1], [&](auto at) HWY_ATTR {
#pragma GCC unroll 16
    for (int64_t i = 0; i < Rows * kDotWeightRows; ++i) {
      sums[i] = hn::MulAdd(at.load(kFloats, in[i / kDotWeightRows].data),
                           at.load(kFloats, rows[i % kDotWeightRows]), sums[i]);
    }
  });
#pragma GCC unroll 16
  for (int64_t i = 0; i < Rows * kDotWeightRows; ++i) {
    if (i % kDotWeightRows >= weights.shape[0]) continue;
    out[i / kDotWeightRows][i % kDotWeightRows] = hn::ReduceSum(kFloats, sums[i]);
  }
}

inline void dot_rows(View<const float, 2> in, View<const float, 2> weights, View<float, 2> out) {
  with_rows<kDotRows>(in.shape[0], [&](auto rows) HWY_ATTR { dot_tile<rows>(in, weights, out); });
}

}  // namespace shoal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
