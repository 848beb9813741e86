// The passes over scores and logits that attention, pooling and sampling are made of.

#if defined(SHOAL_CPU_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_SOFTMAX_INL_H
#undef SHOAL_CPU_SOFTMAX_INL_H
#else
#define SHOAL_CPU_SOFTMAX_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <algorithm>
#include <limits>

#include "compute/cpu/kernels/elementwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::cpu::HWY_NAMESPACE {

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// Sums the vectors that `term` returns. A vocabulary is too long for one FP32 sum, so runs of it
// are added in FP64.
template <class Term>
HWY_INLINE double sum_vectors(int64_t count, const Term& term) {
  constexpr int64_t kRun = 512;
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Floats sums = hn::Zero(kFloats);
    for_each_vector(first, std::min(first + kRun, count),
                    [&](auto at) HWY_ATTR { sums += at.keep(term(at), 0); });
    total += hn::ReduceSum(kFloats, sums);
  }
  return total;
}

inline float max(const float* in, int64_t count) {
  Floats largest = hn::Set(kFloats, kMinusInfinity);
  for_each_vector(0, count, [&](auto at) HWY_ATTR {
    largest = hn::Max(largest, at.keep(at.load(kFloats, in), kMinusInfinity));
  });
  return hn::ReduceMax(kFloats, largest);
}

inline int64_t argmax(const float* in, int64_t count) {
  const float largest = max(in, count);
  int64_t first = 0;
  while (first + kLanes < count &&
         hn::AllFalse(kFloats, hn::LoadU(kFloats, in + first) == hn::Set(kFloats, largest))) {
    first += kLanes;
  }
  return std::find(in + first, in + count - 1, largest) - in;
}

inline double exponentiate(const float* in, float max, float factor, int64_t count, float* out) {
  return sum_vectors(count, [=](auto at) HWY_ATTR {
    const Floats x = (at.load(kFloats, in) - hn::Set(kFloats, max)) * hn::Set(kFloats, factor);
    const Floats powers = keeping_nan(x, hn::Exp(kFloats, x));
    if (out != nullptr) at.store(kFloats, powers, out);
    return powers;
  });
}

inline void add_to_means(const float* values, const float* gates, int64_t count, float* means,
                         float* logs) {
  for_each_vector(0, count, [=](auto at) HWY_ATTR {
    const Floats one = hn::Set(kFloats, 1);
    const Floats gate = at.load(kFloats, gates);
    const Floats log = at.load(kFloats, logs);
    const Floats mean = at.load(kFloats, means);
    const Floats lead = gate - log;
    const Floats lesser = hn::Exp(kFloats, hn::Neg(hn::Abs(lead)));  // If the greater weighs 1.
    const Floats share =
        keeping_nan(lead, hn::IfThenElse(gate > log, one, lesser) / (one + lesser));
    at.store(kFloats, hn::MulAdd(share, at.load(kFloats, values) - mean, mean), means);
    at.store(kFloats, keeping_nan(lead, hn::Max(gate, log) + hn::Log1p(kFloats, lesser)), logs);
  });
}

inline void gumbel_scores(const float* logits, float max, float factor, int64_t count,
                          float* draws) {
  for_each_vector(0, count, [=](auto at) HWY_ATTR {
    const Floats waits = hn::Neg(hn::Log(kFloats, at.load(kFloats, draws)));
    const Floats gaps = at.load(kFloats, logits) - hn::Set(kFloats, max);
    at.store(kFloats, hn::MulSub(gaps, hn::Set(kFloats, factor), hn::Log(kFloats, waits)), draws);
  });
}

inline Precedence keep_preceding(const float* logits, const float* weights, int64_t count,
                                 int64_t token, float* scores) {
  constexpr hn::RebindToSigned<FloatTag> kIds;
  const Floats bound = hn::Set(kFloats, logits[token]);
  Precedence found;
  found.weight = sum_vectors(count, [&](auto at) HWY_ATTR {
    const Floats values = at.keep(at.load(kFloats, logits), kMinusInfinity);
    const auto earlier = hn::Iota(kIds, at.first) < hn::Set(kIds, static_cast<int32_t>(token));
    const auto precedes =
        hn::Or(values > bound, hn::And(values == bound, hn::RebindMask(kFloats, earlier)));
    found.count += hn::CountTrue(kFloats, precedes);
    const Floats dropped = hn::Set(kFloats, kMinusInfinity);
    at.store(kFloats, hn::IfThenElse(precedes, at.load(kFloats, scores), dropped), scores);
    return hn::IfThenElseZero(precedes, at.load(kFloats, weights));
  });
  return found;
}

}  // namespace shoal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
