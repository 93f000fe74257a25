#include "kernels/map.h"

#include <map>

#include "kernels/move.h"
#include "kernels/targets.h"

namespace strop::testing {
namespace {

using kernels::Block;
using kernels::Map;
using I = int64_t;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double truth(bool value) { return value ? 1 : 0; }
double gelu_tanh_slope(double x) {
  const double square = static_cast<float>(x * x);  // As in eager, it may overflow.
  const double t = std::tanh(0.7978845608028654 * (x + 0.044715 * x * x * x));
  return (1 + t + x * (1 - t * t) * 0.7978845608028654 * (1 + 0.134145 * square)) / 2;
}
double python_remainder(double a, double b) {
  const double rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
double python_floor_divide(double a, double b) {
  if (b == 0) return a / b;
  const double rest = std::fmod(a, b);
  return std::nearbyint((a - rest) / b) - truth(rest != 0 && (rest < 0) != (b < 0));
}

#define REAL(name, expression)                                                                     \
  {name,                                                                                           \
   []([[maybe_unused]] double a, [[maybe_unused]] double b, [[maybe_unused]] double c) -> double { \
     return expression;                                                                            \
   }}
#define INTEGER(name, expression)                                                    \
  {name, []([[maybe_unused]] I a, [[maybe_unused]] I b, [[maybe_unused]] I c) -> I { \
     return expression;                                                              \
   }}

// One line for each function.
auto real_references() {
  return std::map<std::string_view, double (*)(double, double, double)>{
      REAL("cast", a),
      REAL("neg", -a),
      REAL("abs", std::abs(a)),
      REAL("sign", truth(a > 0) - truth(a < 0)),
      REAL("relu", a < 0 ? 0 : a),
      REAL("floor", std::floor(a)),
      REAL("ceil", std::ceil(a)),
      REAL("trunc", std::trunc(a)),
      REAL("round", std::nearbyint(a)),
      REAL("sqrt", std::sqrt(a)),
      REAL("reciprocal", 1 / a),
      REAL("rsqrt", 1 / std::sqrt(a)),
      REAL("exp", std::exp(a)),
      REAL("expm1", std::expm1(a)),
      REAL("log", std::log(a)),
      REAL("log1p", std::log1p(a)),
      REAL("log2", std::log2(a)),
      REAL("log10", std::log10(a)),
      REAL("sin", std::sin(a)),
      REAL("cos", std::cos(a)),
      REAL("tanh", std::tanh(a)),
      REAL("erf", std::erf(a)),
      REAL("sigmoid", sigmoid(a)),
      REAL("silu", a * sigmoid(a)),
      REAL("hardswish", a * std::clamp(a + 3, 0.0, 6.0) / 6),
      REAL("leak", a > 0 ? a : a * b),
      REAL("gelu_erf", a * (1 + std::erf(a * std::sqrt(0.5))) / 2),
      REAL("gelu_tanh", a * (1 + std::tanh(0.7978845608028654 * (a + 0.044715 * a * a * a))) / 2),
      REAL("gelu_erf_slope",
           (1 + std::erf(a * std::sqrt(0.5))) / 2 + a * std::exp(-a * a / 2) * 0.3989422804014327),
      REAL("gelu_tanh_slope", gelu_tanh_slope(a)),
      REAL("add", a + b),
      REAL("sub", a - b),
      REAL("mul", a * b),
      REAL("div", a / b),
      REAL("maximum", std::isnan(b) ? b : std::max(a, b)),
      REAL("minimum", std::isnan(b) ? b : std::min(a, b)),
      REAL("pow", std::pow(a, b)),
      REAL("trunc_divide", std::trunc(static_cast<float>(a / b))),
      REAL("fmod", std::fmod(a, b)),
      REAL("remainder", python_remainder(a, b)),
      REAL("floor_divide", python_floor_divide(a, b)),
      REAL("eq", truth(a == b)),
      REAL("ne", truth(a != b)),
      REAL("lt", truth(a < b)),
      REAL("le", truth(a <= b)),
      REAL("where", a != 0 ? b : c),
  };
}

auto integer_references() {
  return std::map<std::string_view, I (*)(I, I, I)>{
      INTEGER("cast", a),
      INTEGER("neg", -a),
      INTEGER("abs", std::abs(a)),
      INTEGER("sign", a == 0 ? 0 : a / std::abs(a)),
      INTEGER("relu", a < 0 ? 0 : a),
      INTEGER("add", a + b),
      INTEGER("sub", a - b),
      INTEGER("mul", a * b),
      INTEGER("maximum", std::max(a, b)),
      INTEGER("minimum", std::min(a, b)),
      INTEGER("trunc_divide", a / b),
      INTEGER("fmod", a % b),
      INTEGER("remainder", (a % b + b) % b),
      INTEGER("floor_divide", (a - (a % b + b) % b) / b),
      INTEGER("bitwise_and", a & b),
      INTEGER("bitwise_or", a | b),
      INTEGER("bitwise_xor", a ^ b),
      INTEGER("eq", I{a == b}),
      INTEGER("ne", I{a != b}),
      INTEGER("lt", I{a < b}),
      INTEGER("le", I{a <= b}),
      INTEGER("where", a != 0 ? b : c),
  };
}

/// Applies a function to every a (down) and b (across); c is a.
template <class T>
std::vector<T> tabulate(const kernels::Function& function, DType type, std::vector<T> a,
                        std::vector<T> b) {
  const std::vector<DType> types(3, type);
  std::vector<int> arguments{0, 1, 2};
  arguments.resize(function.arity);
  const std::vector<Map::Call> calls{{function.name, type, arguments}};
  const std::array<Block, 3> inputs{{{a.data(), 0, 1}, {b.data(), 1, 0}, {a.data(), 0, 1}}};
  std::vector<T> out(a.size() * b.size());
  Map(types, calls)
      .run(std::ssize(b), std::ssize(a), inputs.data(), {out.data(), std::ssize(a), 1});
  return out;
}

TEST(Map, EveryFunctionMatchesItsReferenceOnReals) {
  const Floats special{0,           -0.0F,  1,      -1,       0.5,       2.5, -3.5,
                       0.49999997F, 1e-40F, 1e-9F,  -1e-9F,   88.5,      89,  -100,
                       1e5F,        3e38F,  -3e38F, INFINITY, -INFINITY, NAN, 8388609};
  Floats a = special;
  for (const float x : random_floats(700)) a.insert(a.end(), {x, 6 * x, 80 * x, 2e4F * x});
  const auto references = real_references();
  on_every_target([&] {
    for (const kernels::Function& function : kernels::all_functions()) {
      if (!function.on_reals) continue;
      SCOPED_TRACE(function.name);
      const Floats b = function.arity > 1 ? special : Floats{0};
      Doubles expected;
      for (const float y : b) {
        for (const float x : a)
          expected.push_back(static_cast<float>(references.at(function.name)(x, y, x)));
      }
      expect_close(tabulate(function, DType::f32, a, b), expected, 1e-6);
    }
  });
}

TEST(Map, FunctionsKeepTheirRelativeAccuracyNearZero) {
  const Floats a{1e-20F, -1e-9F, 3e-5F, -0.01F, 0.2F};
  on_every_target([&] {
    for (const char* name : {"expm1", "log1p", "sin", "tanh", "erf", "silu", "gelu_erf"}) {
      const Floats out = tabulate(*kernels::find_function(name), DType::f32, a, {0});
      for (size_t i = 0; i < a.size(); ++i)
        EXPECT_NEAR(out[i] / real_references().at(name)(a[i], 0, 0), 1, 1e-6) << name;
    }
  });
}

TEST(Map, EveryFunctionMatchesItsReferenceOnIntegers) {
  const Dims a{0, 1, -1, 7, -7, 12, -12, (I{1} << 40) + 1, -(I{1} << 40)};
  const Dims b{1, -1, 3, -3, 7, 100000};
  on_every_target([&] {
    for (const kernels::Function& function : kernels::all_functions()) {
      if (!function.on_integers) continue;
      Dims expected;
      for (const I y : b) {
        for (const I x : a) expected.push_back(integer_references().at(function.name)(x, y, x));
      }
      EXPECT_EQ(tabulate(function, DType::i64, a, b), expected) << function.name;
    }
  });
}

TEST(Map, DivisionNeverTraps) {
  const kernels::Function& divide = *kernels::find_function("floor_divide");
  EXPECT_EQ(tabulate<I>(divide, DType::i64, {INT64_MIN}, {-1}), Dims{INT64_MIN});
  EXPECT_THROW(tabulate<I>(divide, DType::i64, {1}, {0}), Error);
}

TEST(Map, AChainConvertsWrapsAndFollowsStrides) {
  constexpr I kRows = 70;
  constexpr I kCols = 45;
  Floats transposed = random_floats(kRows * kCols);
  std::vector<uint8_t> bytes(2 * kCols, 200);
  const std::vector types{DType::f32, DType::u8};
  const std::vector<Map::Call> calls{{"add", DType::u8, {1, 1}},
                                     {"cast", DType::f32, {2}},
                                     {"mul", DType::f32, {0, 3}},
                                     {"cast", DType::i32, {4}}};
  const std::array<Block, 2> inputs{{{transposed.data(), 1, kRows}, {bytes.data(), 0, 2}}};
  on_every_target([&] {
    std::vector<int32_t> out(kRows * kCols);
    Map(types, calls).run(kRows, kCols, inputs.data(), {out.data(), kCols, 1});
    for (I i = 0; i < kRows * kCols; ++i)
      ASSERT_EQ(out[i], static_cast<int32_t>(transposed[i % kCols * kRows + i / kCols] * 144));
  });
}

TEST(Map, RefusesMalformedCalls) {
  const std::vector types{DType::i64};
  for (const Map::Call& call : std::vector<Map::Call>{{"nonesuch", DType::i64, {0}},
                                                      {"add", DType::i64, {0}},
                                                      {"neg", DType::i64, {1}},
                                                      {"exp", DType::f32, {0}}}) {
    EXPECT_THROW(Map(types, {&call, 1}), Error) << call.function;
  }
}

template <class T>
void expect_moves() {
  constexpr I kRows = 19;
  constexpr I kCols = 37;
  std::vector<T> from(kRows * kCols);
  for (size_t i = 0; i < from.size(); ++i) from[i] = static_cast<T>(i * 7);
  std::vector<T> to(from.size());
  const Block target{to.data(), kCols, 1};
  for (const auto& [down, across] : {std::pair<I, I>(kCols, 1), {1, kRows}, {1, 0}, {0, 2}}) {
    kernels::copy(sizeof(T), kRows, kCols, {from.data(), down, across}, target);
    for (I i = 0; i < kRows * kCols; ++i)
      ASSERT_EQ(to[i], from[i / kCols * down + i % kCols * across]);
  }
  Dims backwards(kCols);
  for (I i = 0; i < kCols; ++i) backwards[i] = -1 - i;
  const std::array<kernels::Lookup, 2> lookups{
      {{{backwards.data(), 1, 0}, kRows, kCols}, {{backwards.data(), 0, 1}, kCols, 1}}};
  kernels::gather(sizeof(T), kRows, kCols, {from.data(), 0, 0}, lookups, true, target);
  EXPECT_EQ(to, std::vector<T>(from.rbegin(), from.rend()));
  kernels::gather(sizeof(T), kRows, kCols, {from.data(), 0, 1}, std::span(lookups).first(1), true,
                  target);
  for (I i = 0; i < kRows * kCols; ++i)
    ASSERT_EQ(to[i], from[(kRows - 1 - i / kCols) * kCols + i % kCols]);
  EXPECT_THROW(
      kernels::gather(sizeof(T), kRows, kCols, {from.data(), 0, 0}, lookups, false, target), Error);
}

TEST(Move, CopiesAndGathersElementsOfEverySize) {
  on_every_target([] {
    expect_moves<uint8_t>();
    expect_moves<uint16_t>();
    expect_moves<uint32_t>();
    expect_moves<uint64_t>();
  });
}

}  // namespace
}  // namespace strop::testing
