// Vector maths that is right on the whole range of floats: NaN, infinities and subnormals included.
#if defined(STROP_KERNELS_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STROP_KERNELS_MATH_INL_H
#undef STROP_KERNELS_MATH_INL_H
#else
#define STROP_KERNELS_MATH_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <cmath>
#include <numbers>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {

/// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
HWY_INLINE V polynomial(V x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(c0);
  } else {
    return hn::MulAdd(polynomial(x, rest...), x, splat(c0));
  }
}

/// Applies a scalar function lane by lane: for rare functions and rare ranges.
template <class F>
HWY_INLINE V per_lane(V a, V b, const F& function) {
  float x[kLanes];
  float y[kLanes];
  store(a, x);
  store(b, y);
  for (int64_t i = 0; i < kLanes; ++i) x[i] = function(x[i], y[i]);
  return load(x);
}

template <class F>
HWY_INLINE V per_lane(V a, const F& function) {
  return per_lane(a, a, [&](float x, float) { return function(x); });
}

// Comparisons with NaN are false, so these keep a NaN in `x` on every target.
HWY_INLINE V at_least(V x, V low) { return hn::IfThenElse(hn::Lt(x, low), low, x); }
HWY_INLINE V at_most(V x, V high) { return hn::IfThenElse(hn::Gt(x, high), high, x); }

/// It keeps a NaN in `x`, as x86's instructions do with their second operand.
HWY_INLINE V clamped(V x, V low, V high) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  return hn::Min(high, hn::Max(low, x));
#else
  return at_most(at_least(x, low), high);
#endif
}

HWY_INLINE V maximum(V a, V b) { return hn::IfThenElse(hn::IsNaN(b), b, at_least(a, b)); }
HWY_INLINE V minimum(V a, V b) { return hn::IfThenElse(hn::IsNaN(b), b, at_most(a, b)); }

/// Adding this leaves a small number's nearest integer in the low bits of the sum.
inline constexpr float kRounder = 12582912.0F;

/// For x = n ln 2 + r, returns e^r (a minimax fit, within 4e-9) and sets `rounded` to n + kRounder.
HWY_INLINE V exp_fraction(V x, V& rounded) {
  rounded = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), splat(kRounder));
  const V n = hn::Sub(rounded, splat(kRounder));
  // ln 2 in two parts, the first short enough for its product with n to be exact.
  V r = hn::NegMulAdd(n, splat(0.693145751953125F), x);
  r = hn::NegMulAdd(n, splat(1.42860682e-6F), r);
  return polynomial(r, 1.0F, 1.0F, 0.499999934F, 0.166665206F, 0.0416683879F, 0.00836871528F,
                    0.00138146013F);
}

HWY_INLINE V power_of_two(hn::Vec<Ints> n) {
  return hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::Add(n, hn::Set(Ints(), 127))));
}

HWY_INLINE V exponential(V x) {
  V rounded;
  const V fraction = exp_fraction(clamped(x, splat(-104.0F), splat(89.0F)), rounded);
#if HWY_TARGET == HWY_AVX3
  return V{_mm512_maskz_scalef_ps(0xffff, fraction.raw, hn::Sub(rounded, splat(kRounder)).raw)};
#else
  // Scaling in two halves reaches both the subnormals and infinity.
  const auto n = hn::Sub(hn::BitCast(Ints(), rounded), hn::BitCast(Ints(), splat(kRounder)));
  const auto half = hn::ShiftRight<1>(n);
  return hn::Mul(hn::Mul(fraction, power_of_two(half)), power_of_two(hn::Sub(n, half)));
#endif
}

/// e^x for x <= 0, with zero in place of subnormal results, which would slow down what follows.
HWY_INLINE V decay(V x) {
  V rounded;
  const V fraction = exp_fraction(x, rounded);
  const V result = hn::Mul(fraction, power_of_two(hn::BitCast(Ints(), rounded)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-87.0F)), result);
}

/// `fast` where low < x < high, and libm's `exact` elsewhere. A lane's result does not depend on
/// its neighbours.
template <class Fast, class Exact>
HWY_INLINE V guarded(V x, float low, float high, const Fast& fast, const Exact& exact) {
  const auto inside = hn::And(hn::Gt(x, splat(low)), hn::Lt(x, splat(high)));
  const V result = fast(hn::IfThenElse(inside, x, splat(1.0F)));
  if (HWY_LIKELY(hn::AllTrue(Floats(), inside))) return result;
  return hn::IfThenElse(inside, result, per_lane(x, exact));
}

/// For normal positive x = 2^n (1 + f), with 1 + f within a factor of sqrt 2 of 1. The polynomial
/// is a minimax fit, within 6e-9 of the result.
HWY_INLINE V log_of_normal(V x) {
  const auto bits = hn::BitCast(Ints(), x);
  const auto n = hn::ShiftRight<23>(hn::Sub(bits, hn::BitCast(Ints(), splat(0.707106781F))));
  const V f = hn::Sub(hn::BitCast(Floats(), hn::Sub(bits, hn::ShiftLeft<23>(n))), splat(1.0F));
  const V tail = polynomial(f, -0.5F, 0.333333317F, -0.25000821F, 0.200012269F, -0.166233573F,
                            0.142017582F, -0.131601831F, 0.127615756F, -0.0763449302F);
  return hn::MulAdd(hn::ConvertTo(Floats(), n), splat(std::numbers::ln2_v<float>),
                    hn::MulAdd(hn::Mul(f, f), tail, f));
}

HWY_INLINE V logarithm(V x) {
  constexpr float kSmallest = std::numeric_limits<float>::min();
  if (HWY_LIKELY(
          hn::AllTrue(Floats(), hn::And(hn::Gt(x, splat(kSmallest)), hn::Lt(x, splat(kInfinity))))))
    return log_of_normal(x);
  // Zero is common in padding lanes, and NaN in features, so both are kept off the slowest path.
  const auto is_zero = hn::Eq(x, zero());
  const auto is_nan = hn::Or(hn::IsNaN(x), hn::Lt(x, zero()));
  const V result = guarded(
      hn::IfThenElse(hn::Or(is_zero, is_nan), splat(1.0F), x), kSmallest, kInfinity,
      [](V v) HWY_ATTR { return log_of_normal(v); }, [](float v) { return std::log(v); });
  return hn::IfThenElse(is_zero, splat(-kInfinity), hn::IfThenElse(is_nan, splat(kNaN), result));
}

HWY_INLINE V log_one_plus(V x) {
  // log(u) / (u - 1) varies slowly, so it hardly feels the rounding of u.
  const V u = hn::Add(x, splat(1.0F));
  const V corrected = hn::Mul(logarithm(u), hn::Div(x, hn::Sub(u, splat(1.0F))));
  return hn::IfThenElse(hn::Or(hn::Eq(u, splat(1.0F)), hn::Eq(u, splat(kInfinity))), x, corrected);
}

HWY_INLINE V exp_minus_one(V x) {
  const V series = hn::Mul(x, polynomial(x, 1.0F, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120,
                                         1.0F / 720, 1.0F / 5040, 1.0F / 40320));
  return hn::IfThenElse(hn::Lt(hn::Abs(x), splat(0.5F)), series,
                        hn::Sub(exponential(x), splat(1.0F)));
}

HWY_INLINE V hyperbolic_tangent(V x) {
  const V e = exp_minus_one(hn::Mul(at_most(hn::Abs(x), splat(10.0F)), splat(2.0F)));
  return hn::CopySignToAbs(hn::Div(e, hn::Add(e, splat(2.0F))), x);
}

/// x / (1 + e^-t)
HWY_INLINE V times_sigmoid(V x, V t) {
  return hn::Div(x, hn::Add(exponential(hn::Neg(t)), splat(1.0F)));
}

/// A minimax rational fit, within 4e-7 in single precision. From 3.92 on, erf rounds to 1.
HWY_INLINE V error_function(V x) {
  const V z = hn::Mul(x, x);
  const V p = polynomial(z, 1.12837915F, 0.190406681F, 0.0527487576F, 0.00376562768F,
                         0.000284883229F, 2.05008914e-06F);
  const V q = polynomial(z, 1.0F, 0.502076268F, 0.114109206F, 0.0149692381F, 0.00116253859F,
                         3.80917605e-05F);
  return hn::IfThenElse(hn::Gt(z, splat(3.92F * 3.92F)), hn::CopySignToAbs(splat(1.0F), x),
                        hn::Div(hn::Mul(x, p), q));
}

}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
