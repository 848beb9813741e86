// Conversions, sums, norms and gates.

#if defined(SHOAL_CPU_ELEMENTWISE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_ELEMENTWISE_INL_H
#undef SHOAL_CPU_ELEMENTWISE_INL_H
#else
#define SHOAL_CPU_ELEMENTWISE_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <cmath>
#include <limits>

#include "compute/cpu/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::cpu::HWY_NAMESPACE {

inline constexpr hn::Rebind<hwy::bfloat16_t, FloatTag> kNarrow;
// FP8 is decoded through FP16, whose exponent bias is larger by 8.
inline constexpr float kFp8DecodedScale = 256;

inline void widen(const BF16* in, int64_t count, float* out) {
  const auto* narrow_in = reinterpret_cast<const hwy::bfloat16_t*>(in);
  for_each_vector(0, count, [=](auto at) HWY_ATTR {
    at.store(kFloats, hn::PromoteTo(kFloats, at.load(kNarrow, narrow_in)), out);
  });
}

inline void narrow(const float* in, int64_t count, BF16* out) {
  auto* narrow_out = reinterpret_cast<hwy::bfloat16_t*>(out);
  for_each_vector(0, count, [=](auto at) HWY_ATTR {
    at.store(kNarrow, hn::DemoteTo(kNarrow, at.load(kFloats, in)), narrow_out);
  });
}

inline void widen_codes(const Fp8* codes, float scale, int64_t count, BF16* out) {
  constexpr hn::Rebind<int8_t, FloatTag> kCodes;
  constexpr hn::Rebind<int16_t, FloatTag> kShorts;
  constexpr hn::Rebind<uint16_t, FloatTag> kBits;
  constexpr hn::Rebind<hwy::float16_t, FloatTag> kHalves;
  const Floats factor = hn::Set(kFloats, scale * kFp8DecodedScale);
  for_each_vector(0, count, [&](auto at) HWY_ATTR {
    const auto wide =
        hn::PromoteTo(kShorts, at.load(kCodes, reinterpret_cast<const int8_t*>(codes)));
    // s eeee mmm becomes s 0eeee mmm0000000.
    const auto bits = hn::ShiftLeft<7>(wide) & hn::Set(kShorts, static_cast<int16_t>(0xBF80));
    const Floats values = hn::PromoteTo(kFloats, hn::BitCast(kHalves, bits)) * factor;
    at.store(kBits, hn::TruncateTo(kBits, hn::ShiftRight<16>(hn::BitCast(kWords, values))),
             reinterpret_cast<uint16_t*>(out));
  });
}

inline void weigh_positive(const float* in, const float* weights, int64_t rows, float* out) {
  constexpr int64_t kVectors = 4;  // Enough sums in flight to hide their latency.
  for (int64_t first = 0; first < kPanelRows; first += kVectors * kLanes) {
    Floats sums[kVectors];
#pragma GCC unroll 4
    for (Floats& sum : sums) sum = hn::Zero(kFloats);
    for (int64_t row = 0; row < rows; ++row) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kVectors; ++i) {
        const Floats values = hn::LoadU(kFloats, in + row * kPanelRows + first + i * kLanes);
        sums[i] = hn::MulAdd(hn::Set(kFloats, weights[row]), hn::ZeroIfNegative(values), sums[i]);
      }
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < kVectors; ++i) hn::StoreU(sums[i], kFloats, out + first + i * kLanes);
  }
}

inline void blend(const float* a, float a_scale, const float* b, float b_scale, int64_t count,
                  float* out) {
  for_each_vector(0, count, [=](auto at) HWY_ATTR {
    const Floats first = at.load(kFloats, a) * hn::Set(kFloats, a_scale);
    at.store(kFloats, hn::MulAdd(at.load(kFloats, b), hn::Set(kFloats, b_scale), first), out);
  });
}

inline void scale(const float* in, float factor, int64_t count, float* out) {
  for_each_vector(0, count, [=](auto at) HWY_ATTR {
    at.store(kFloats, at.load(kFloats, in) * hn::Set(kFloats, factor), out);
  });
}

inline float sum_of_squares(const float* in, int64_t count) {
  Floats squares = hn::Zero(kFloats);
  for_each_vector(0, count, [&](auto at) HWY_ATTR {
    const Floats values = at.load(kFloats, in);
    squares = hn::MulAdd(values, values, squares);
  });
  return hn::ReduceSum(kFloats, squares);
}

inline void normalize(const float* in, float factor, const float* gain, int64_t count, float* out) {
  for_each_vector(0, count, [=](auto at) HWY_ATTR {
    const Floats unit = at.load(kFloats, in) * hn::Set(kFloats, factor);
    at.store(kFloats, unit * at.load(kFloats, gain), out);
  });
}

inline void rms_norm(const float* in, const float* gain, float epsilon, int64_t count, float* out) {
  const float mean = sum_of_squares(in, count) / static_cast<float>(count);
  normalize(in, 1 / std::sqrt(mean + epsilon), gain, count, out);
}

inline float normed_dot(const float* in, const float* gain, float epsilon, const float* weight,
                        int64_t count) {
  Floats squares = hn::Zero(kFloats);
  Floats products = hn::Zero(kFloats);
  for_each_vector(0, count, [&](auto at) HWY_ATTR {
    const Floats values = at.load(kFloats, in);
    squares = hn::MulAdd(values, values, squares);
    products = hn::MulAdd(values, at.load(kFloats, gain) * at.load(kFloats, weight), products);
  });
  return hn::ReduceSum(kFloats, products) /
         std::sqrt(hn::ReduceSum(kFloats, squares) / static_cast<float>(count) + epsilon);
}

// Highway's functions, Min() and Max() may each drop a NaN.
HWY_INLINE Floats keeping_nan(Floats in, Floats out) {
  return hn::IfThenElse(hn::IsNaN(in), in, out);
}

// factor * sigmoid(x), but for a NaN in x.
HWY_INLINE Floats times_sigmoid(Floats factor, Floats x) {
  constexpr float kLargestExponent = 88;  // Keeps exp() finite.
  const Floats decay = hn::Exp(kFloats, hn::Min(hn::Neg(x), hn::Set(kFloats, kLargestExponent)));
  return factor / (hn::Set(kFloats, 1) + decay);
}

HWY_INLINE Floats bounded(Floats x, float bound) {
  return keeping_nan(x,
                     hn::Set(kFloats, bound) * hn::Tanh(kFloats, x * hn::Set(kFloats, 1 / bound)));
}

inline void glu(const float* gate, const float* up, Glu glu, int64_t count, float* out) {
  if (glu.gate_bound > 0) {
    return for_each_vector(0, count, [=](auto at) HWY_ATTR {
      const Floats x = at.load(kFloats, gate);
      const Floats y = bounded(at.load(kFloats, up), glu.up_bound);
      at.store(kFloats, times_sigmoid(bounded(x, glu.gate_bound), x) * y, out);
    });
  }
  const float limit = glu.limit > 0 ? glu.limit : std::numeric_limits<float>::infinity();
  for_each_vector(0, count, [=](auto at) HWY_ATTR {
    const Floats most = hn::Set(kFloats, limit);
    const Floats gates = at.load(kFloats, gate);
    const Floats ups = at.load(kFloats, up);
    const Floats x = hn::IfThenElse(gates > most, most, gates);
    const Floats y = hn::IfThenElse(hn::Abs(ups) > most, hn::CopySign(most, ups), ups);
    at.store(kFloats, times_sigmoid(x, x) * y, out);
  });
}

inline void gate(const float* gates, GateFunction function, int64_t count, float* values) {
  for_each_vector(0, count, [=](auto at) HWY_ATTR {
    const Floats x = at.load(kFloats, gates);
    const Floats factor = function == GateFunction::kSilu ? x : keeping_nan(x, hn::Set(kFloats, 1));
    at.store(kFloats, times_sigmoid(factor, x) * at.load(kFloats, values), values);
  });
}

inline bool all_finite(const float* in, int64_t count) {
  Floats faults = hn::Zero(kFloats);  // x * 0 is NaN unless x is finite.
  for_each_vector(0, count, [&](auto at) HWY_ATTR {
    faults = hn::Or(faults, at.load(kFloats, in) * hn::Zero(kFloats));
  });
  return hn::AllFalse(kFloats, hn::IsNaN(faults));
}

}  // namespace shoal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
