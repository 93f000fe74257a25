// The elementwise functions. To add one, write its functor here and list it in `Functions`.
//
// `real` works on vectors of floats and `integer`, if there is one, on int64. Truth is 1 or 0. A
// function named like an ATen op that takes the same tensors and nothing else implements that op.
#if defined(STROP_KERNELS_FUNCTIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STROP_KERNELS_FUNCTIONS_INL_H
#undef STROP_KERNELS_FUNCTIONS_INL_H
#else
#define STROP_KERNELS_FUNCTIONS_INL_H
#endif

#include <tuple>

#include "base/error.h"
#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE::functions {

using I = int64_t;
using U = uint64_t;  // Integer arithmetic wraps, as torch's does.

template <class Mask>
HWY_INLINE V truth(Mask mask) {
  return hn::IfThenElseZero(mask, splat(1.0F));
}

/// Whether `b` can go to the divide instruction, which traps on the lowest integer over -1.
/// Throws on zero.
HWY_INLINE bool is_plain_divisor(I b) {
  require(b != 0, "integer division by zero");
  return b != -1;
}

/// `std::fmod`, which is slow. Doubles hold a float times a whole number below 2^28 exactly.
HWY_INLINE float truncated_remainder(float a, float b) {
  const double quotient = double{a} / b;
  if (!(std::abs(quotient) < 0x1p28) || std::isinf(b)) return std::fmod(a, b);
  return std::copysign(static_cast<float>(a - static_cast<int32_t>(quotient) * double{b}), a);
}

/// Whether a quotient that leaves `rest` was rounded up by cutting it.
HWY_INLINE auto was_rounded_up(V rest, V b) {
  return hn::AndNot(hn::Eq(rest, zero()), hn::Xor(hn::Lt(rest, zero()), hn::Lt(b, zero())));
}

// clang-format off
struct Identity { static constexpr auto name = "cast"; static constexpr int cycles = 1;
  static V real(V a) { return a; }
  static I integer(I a) { return a; } };
struct Neg { static constexpr auto name = "neg"; static constexpr int cycles = 1;
  static V real(V a) { return hn::Neg(a); }
  static I integer(I a) { return I(0 - U(a)); } };
struct Abs { static constexpr auto name = "abs"; static constexpr int cycles = 1;
  static V real(V a) { return hn::Abs(a); }
  static I integer(I a) { return a < 0 ? Neg::integer(a) : a; } };
struct Sign { static constexpr auto name = "sign"; static constexpr int cycles = 2;
  static V real(V a) { return hn::Sub(truth(hn::Gt(a, zero())), truth(hn::Lt(a, zero()))); }
  static I integer(I a) { return I(a > 0) - I(a < 0); } };
struct Relu { static constexpr auto name = "relu"; static constexpr int cycles = 1;
  static V real(V a) { return at_least(a, zero()); }
  static I integer(I a) { return std::max<I>(a, 0); } };
struct Floor { static constexpr auto name = "floor"; static constexpr int cycles = 1;
  static V real(V a) { return hn::Floor(a); } };
struct Ceil { static constexpr auto name = "ceil"; static constexpr int cycles = 1;
  static V real(V a) { return hn::Ceil(a); } };
struct Trunc { static constexpr auto name = "trunc"; static constexpr int cycles = 1;
  static V real(V a) { return hn::Trunc(a); } };
struct Round { static constexpr auto name = "round"; static constexpr int cycles = 1;
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128  // Highway's emulation misrounds 0.49999997.
  static V real(V a) { return per_lane(a, [](float x) { return std::nearbyint(x); }); } };
#else
  static V real(V a) { return hn::Round(a); } };
#endif
struct Sqrt { static constexpr auto name = "sqrt"; static constexpr int cycles = 8;
#if HWY_TARGET == HWY_SCALAR  // Highway's emulation is an approximation.
  static V real(V a) { return per_lane(a, [](float x) { return std::sqrt(x); }); } };
#else
  static V real(V a) { return hn::Sqrt(a); } };
#endif
struct Reciprocal { static constexpr auto name = "reciprocal"; static constexpr int cycles = 6;
  static V real(V a) { return hn::Div(splat(1.0F), a); } };
struct Rsqrt { static constexpr auto name = "rsqrt"; static constexpr int cycles = 14;
  static V real(V a) { return Reciprocal::real(Sqrt::real(a)); } };
struct Exp { static constexpr auto name = "exp"; static constexpr int cycles = 14;
  static V real(V a) { return exponential(a); } };
struct Expm1 { static constexpr auto name = "expm1"; static constexpr int cycles = 22;
  static V real(V a) { return exp_minus_one(a); } };
struct Log { static constexpr auto name = "log"; static constexpr int cycles = 24;
  static V real(V a) { return logarithm(a); } };
struct Log1p { static constexpr auto name = "log1p"; static constexpr int cycles = 30;
  static V real(V a) { return log_one_plus(a); } };
// Exact at powers of the base, because callers take the floor.
struct Log2 { static constexpr auto name = "log2"; static constexpr int cycles = 200;
  static V real(V a) { return per_lane(a, [](float x) { return std::log2(x); }); } };
struct Log10 { static constexpr auto name = "log10"; static constexpr int cycles = 200;
  static V real(V a) { return per_lane(a, [](float x) { return std::log10(x); }); } };
// Without fused multiply-add, Highway's range reduction loses bits early.
inline constexpr float kLargestAngle = HWY_NATIVE_FMA ? 30000.0F : 100.0F;
struct Sin { static constexpr auto name = "sin"; static constexpr int cycles = 20;
  static V real(V a) {
    return guarded(a, -kLargestAngle, kLargestAngle,
                   [](V v) HWY_ATTR { return hn::Sin(Floats(), v); },
                   [](float x) { return std::sin(x); }); } };
struct Cos { static constexpr auto name = "cos"; static constexpr int cycles = 20;
  static V real(V a) {
    return guarded(a, -kLargestAngle, kLargestAngle,
                   [](V v) HWY_ATTR { return hn::Cos(Floats(), v); },
                   [](float x) { return std::cos(x); }); } };
struct Tanh { static constexpr auto name = "tanh"; static constexpr int cycles = 28;
  static V real(V a) { return hyperbolic_tangent(a); } };
struct Erf { static constexpr auto name = "erf"; static constexpr int cycles = 16;
  static V real(V a) { return error_function(a); } };
struct Sigmoid { static constexpr auto name = "sigmoid"; static constexpr int cycles = 20;
  static V real(V a) { return times_sigmoid(splat(1.0F), a); } };
struct Silu { static constexpr auto name = "silu"; static constexpr int cycles = 20;
  static V real(V a) { return times_sigmoid(a, a); } };
struct Hardswish { static constexpr auto name = "hardswish"; static constexpr int cycles = 3;
  static V real(V a) {
    return hn::Mul(a, clamped(hn::Mul(hn::Add(a, splat(3)), splat(1.0F / 6)), zero(), splat(1))); } };
struct GeluErf { static constexpr auto name = "gelu_erf"; static constexpr int cycles = 18;
  static V real(V a) {
    const V erf = error_function(hn::Mul(a, splat(0.707106781F)));
    return hn::Mul(a, hn::MulAdd(erf, splat(0.5F), splat(0.5F))); } };
// (1 + tanh u) / 2 is the sigmoid of 2u.
struct GeluTanh { static constexpr auto name = "gelu_tanh"; static constexpr int cycles = 22;
  static V real(V a) {
    return times_sigmoid(a, hn::Mul(a, polynomial(hn::Mul(a, a), 1.59576912F, 0.0713548163F))); } };

struct GeluErfSlope { static constexpr auto name = "gelu_erf_slope"; static constexpr int cycles = 30;
  static V real(V a) {
    const V erf = error_function(hn::Mul(a, splat(0.707106781F)));
    const V density = hn::Mul(decay(hn::Mul(hn::Mul(a, a), splat(-0.5F))), splat(0.398942280F));
    return hn::MulAdd(a, density, hn::MulAdd(erf, splat(0.5F), splat(0.5F))); } };
struct GeluTanhSlope { static constexpr auto name = "gelu_tanh_slope"; static constexpr int cycles = 28;
  static V real(V a) {
    const V square = hn::Mul(a, a);
    const V s = Sigmoid::real(hn::Mul(a, polynomial(square, 1.59576912F, 0.0713548163F)));
    const V inner = hn::Mul(a, polynomial(square, 1.59576912F, 0.214064449F));
    return hn::MulAdd(hn::NegMulAdd(s, s, s), inner, s); } };

struct Add { static constexpr auto name = "add"; static constexpr int cycles = 1;
  static V real(V a, V b) { return hn::Add(a, b); }
  static I integer(I a, I b) { return I(U(a) + U(b)); } };
struct Sub { static constexpr auto name = "sub"; static constexpr int cycles = 1;
  static V real(V a, V b) { return hn::Sub(a, b); }
  static I integer(I a, I b) { return I(U(a) - U(b)); } };
struct Mul { static constexpr auto name = "mul"; static constexpr int cycles = 1;
  static V real(V a, V b) { return hn::Mul(a, b); }
  static I integer(I a, I b) { return I(U(a) * U(b)); } };
struct Div { static constexpr auto name = "div"; static constexpr int cycles = 6;
  static V real(V a, V b) { return hn::Div(a, b); } };
struct Maximum { static constexpr auto name = "maximum"; static constexpr int cycles = 2;
  static V real(V a, V b) { return maximum(a, b); }
  static I integer(I a, I b) { return std::max(a, b); } };
struct Minimum { static constexpr auto name = "minimum"; static constexpr int cycles = 2;
  static V real(V a, V b) { return minimum(a, b); }
  static I integer(I a, I b) { return std::min(a, b); } };
struct Leak { static constexpr auto name = "leak"; static constexpr int cycles = 2;
  static V real(V a, V b) { return hn::IfThenElse(hn::Gt(a, zero()), a, hn::Mul(a, b)); } };
struct Pow { static constexpr auto name = "pow"; static constexpr int cycles = 300;
  static V real(V a, V b) { return per_lane(a, b, [](float x, float y) { return std::pow(x, y); }); } };
struct TruncDiv { static constexpr auto name = "trunc_divide"; static constexpr int cycles = 100;
  static V real(V a, V b) { return hn::Trunc(hn::Div(a, b)); }
  static I integer(I a, I b) { return is_plain_divisor(b) ? a / b : Neg::integer(a); } };
struct Fmod { static constexpr auto name = "fmod"; static constexpr int cycles = 200;
  static V real(V a, V b) { return per_lane(a, b, truncated_remainder); }
  static I integer(I a, I b) { return is_plain_divisor(b) ? a % b : 0; } };
struct Remainder { static constexpr auto name = "remainder"; static constexpr int cycles = 200;
  static V real(V a, V b) {
    const V rest = Fmod::real(a, b);
    return hn::IfThenElse(was_rounded_up(rest, b), hn::Add(rest, b), rest); }
  static I integer(I a, I b) {
    const I rest = Fmod::integer(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest; } };
struct FloorDiv { static constexpr auto name = "floor_divide"; static constexpr int cycles = 200;
  // As in Python, it agrees with the remainder, where the floor of a rounded quotient may not.
  static V real(V a, V b) {
    const V plain = hn::Div(a, b);
    const V rest = Fmod::real(a, b);
    const V near = hn::Sub(hn::Div(hn::Sub(a, rest), b), truth(was_rounded_up(rest, b)));
    const V below = Floor::real(near);
    const V whole = hn::Add(below, truth(hn::Gt(hn::Sub(near, below), splat(0.5F))));
    return hn::IfThenElse(hn::Eq(b, zero()), plain, hn::CopySign(whole, plain)); }
  static I integer(I a, I b) {
    return TruncDiv::integer(a, b) - I(Fmod::integer(a, b) != 0 && (a < 0) != (b < 0)); } };
struct BitAnd { static constexpr auto name = "bitwise_and"; static constexpr int cycles = 2;
  static I integer(I a, I b) { return I(U(a) & U(b)); } };
struct BitOr { static constexpr auto name = "bitwise_or"; static constexpr int cycles = 2;
  static I integer(I a, I b) { return I(U(a) | U(b)); } };
struct BitXor { static constexpr auto name = "bitwise_xor"; static constexpr int cycles = 2;
  static I integer(I a, I b) { return I(U(a) ^ U(b)); } };

struct Eq { static constexpr auto name = "eq"; static constexpr int cycles = 2;
  static V real(V a, V b) { return truth(hn::Eq(a, b)); }
  static I integer(I a, I b) { return I(a == b); } };
struct Ne { static constexpr auto name = "ne"; static constexpr int cycles = 2;
  static V real(V a, V b) { return truth(hn::Not(hn::Eq(a, b))); }
  static I integer(I a, I b) { return I(a != b); } };
struct Lt { static constexpr auto name = "lt"; static constexpr int cycles = 2;
  static V real(V a, V b) { return truth(hn::Lt(a, b)); }
  static I integer(I a, I b) { return I(a < b); } };
struct Le { static constexpr auto name = "le"; static constexpr int cycles = 2;
  static V real(V a, V b) { return truth(hn::Le(a, b)); }
  static I integer(I a, I b) { return I(a <= b); } };
struct Where { static constexpr auto name = "where"; static constexpr int cycles = 2;
  static V real(V condition, V a, V b) { return hn::IfThenElse(hn::Eq(condition, zero()), b, a); }
  static I integer(I condition, I a, I b) { return condition != 0 ? a : b; } };
// clang-format on

using Functions =
    std::tuple<Identity, Neg, Abs, Sign, Relu, Floor, Ceil, Trunc, Round, Sqrt, Reciprocal, Rsqrt,
               Exp, Expm1, Log, Log1p, Log2, Log10, Sin, Cos, Tanh, Erf, Sigmoid, Silu, Hardswish,
               GeluErf, GeluTanh, GeluErfSlope, GeluTanhSlope, Add, Sub, Mul, Div, Maximum, Minimum,
               Leak, Pow, TruncDiv, Fmod, Remainder, FloorDiv, BitAnd, BitOr, BitXor, Eq, Ne, Lt,
               Le, Where>;

}  // namespace strop::kernels::HWY_NAMESPACE::functions
HWY_AFTER_NAMESPACE();

#endif
