// Half precision as a way of storing, and the units that multiply it.
#include <algorithm>
#include <atomic>
#include <chrono>

#include "kernels/attention_gradient.h"
#include "kernels/convert.h"
#include "kernels/norm.h"
#include "kernels/pair_gemm.h"
#include "kernels/targets.h"

namespace strop::testing {
namespace {

using namespace kernels;
using I = int64_t;

constexpr std::array kHalves{DType::bf16, DType::f16};

Doubles doubles(const Floats& values) { return {values.begin(), values.end()}; }

TEST(Half, RoundsToTheNearestWithTiesToEven) {
  const Floats given{1 + 0x1p-8F, 1 + 0x3p-8F, 1 + 0x1p-11F, 1 + 0x3p-11F, 65519, 65520,
                     0x1p-25F,    0x3p-25F,    -0x1.01p-25F, 0x1.ffp127F,  NAN,   -INFINITY};
  const Doubles bf16{1,       1 + 0x1p-6, 1,        1,        65536, 65536,
                     0x1p-25, 0x3p-25,    -0x1p-25, INFINITY, NAN,   -INFINITY};
  const Doubles f16{1 + 0x1p-8, 1 + 0x3p-8, 1,        1 + 0x1p-9, 65504, INFINITY,
                    0,          0x1p-23,    -0x1p-24, INFINITY,   NAN,   -INFINITY};
  for (const DType type : kHalves) {
    expect_close(rounded(given, type), type == DType::bf16 ? bf16 : f16, 0);
    on_every_target([&] {
      const Stored out(Floats(given.size()), type);
      convert({given.data(), 0, 1}, 1, std::ssize(given), out.matrix(0, 1));
      expect_close(out.floats(), type == DType::bf16 ? bf16 : f16, 0);
    });
  }
}

TEST(Half, EveryNumberSurvivesBeingWidenedAndTransposed) {
  constexpr I kRows = 259, kCols = 254;
  for (const DType type : kHalves) {
    const Stored all(Floats(kRows * kCols), type), back(Floats(kRows * kCols), type);
    for (I i = 0; i < kRows * kCols; ++i) all.reals().as<uint16_t>()[i] = static_cast<uint16_t>(i);
    const Doubles expected = doubles(all.floats());
    on_every_target([&] {
      Floats wide(expected.size());
      convert(all.matrix(kCols, 1), kRows, kCols, {wide.data(), kCols, 1});
      expect_close(wide, expected, 0);
      convert(all.matrix(kCols, 1), kRows, kCols, {wide.data(), 1, kRows});
      convert({wide.data(), 1, kRows}, kRows, kCols, back.matrix(kCols, 1));
      expect_close(back.floats(), expected, 0);
    });
  }
}

struct Sizes {
  I rows, depth, cols;
};

/// Each operand lies by rows or, if its bit of `forms` is set, by columns.
struct Case : Sizes {
  Case(Sizes sizes, int forms) : Sizes(sizes), forms(forms) {}

  Matrix left(const Stored& x) const {
    return forms % 2 != 0 ? x.matrix(1, rows) : x.matrix(depth, 1);
  }
  Matrix right(const Stored& x) const {
    return forms / 2 != 0 ? x.matrix(1, depth) : x.matrix(cols, 1);
  }

  /// Plus `start`.
  Doubles exact(DType a_type = DType::f32, DType b_type = DType::f32, double start = 1) const {
    const Stored x(rounded(a, a_type), DType::f32), y(rounded(b, b_type), DType::f32);
    return multiply(left(x), right(y), rows, depth, cols, start);
  }

  /// As two factors, perhaps with an epilogue that `adds` one.
  Floats run(const Stored& x, const Stored& y, Arithmetic arithmetic, int threads,
             bool adds = true) const {
    Floats out(rows * cols, NAN);
    const I first = cols / 3;
    const std::array<Factor, 2> factors{
        {{right(y), first, out.data(), cols},
         {right(y).from(0, first), cols - first, &out[first], cols}}};
    with_team(threads, gemm_scratch_bytes(rows, depth, cols - first), [&](const Team& team) {
      gemm(
          left(x), rows, depth, factors,
          [&](size_t f, Rectangle area) {
            area.col += f == 0 ? 0 : first;
            if (adds) add_one(out, cols, area);
          },
          team, arithmetic);
    });
    return out;
  }

  int forms;
  Floats a = random_floats(rows * depth);
  Floats b = random_floats(depth * cols);
};

TEST(Half, ProductsReadEitherOperandInAnyTypeAndLayout) {
  use_instructions(Instructions());
  for (const Sizes sizes :
       {Sizes{1, 37, 53}, {3, 19, 30}, {25, 37, 53}, {40, 110, 75}, {140, 21, 3}, {133, 270, 20}}) {
    for (int forms = 0; forms < 4; ++forms) {
      const Case c(sizes, forms);
      for (const auto& [a_type, b_type] :
           {std::pair(DType::f32, DType::bf16), {DType::bf16, DType::f16}}) {
        SCOPED_TRACE(str(c.rows, "x", c.depth, "x", c.cols, " forms ", forms, " of ", a_type));
        const Doubles expected = c.exact(a_type, b_type);
        const Stored a(c.a, a_type), b(c.b, b_type);
        on_every_target(
            [&] { expect_close(c.run(a, b, Arithmetic::highest, 1 + forms % 2), expected); });
      }
    }
  }
  use_instructions(std::nullopt);
}

TEST(Pairs, ProductsAreExactOnTheRoundedOperands) {
  int turn = 0;
  for (const Sizes sizes :
       {Sizes{16, 64, 96}, {11, 45, 70}, {75, 33, 21}, {10, 1100, 48}, {290, 16, 12}}) {
    for (int forms = 0; forms < 4; ++forms, ++turn) {
      SCOPED_TRACE(str(sizes.rows, "x", sizes.depth, "x", sizes.cols, " forms ", forms));
      const Case c(sizes, forms);
      const Doubles expected = c.exact(DType::bf16, DType::bf16);
      const Stored a(c.a, turn % 3 == 0 ? DType::bf16 : DType::f32);
      const Stored b(c.b, turn % 5 == 0 ? DType::f32 : DType::bf16);
      // Only a unit rounds an operand in float32, so this shows that it ran.
      on_every_unit([&] {
        if (suits_pairs(Arithmetic::bf16, c.rows, c.depth, c.cols))
          expect_close(c.run(a, b, Arithmetic::bf16, 1 + turn % 3), expected);
      });
    }
  }
}

TEST(Pairs, TilesTakeLargeWeightsFromThreeRowsOn) {
  for (const I rows : {1, 3}) {
    const Case c({rows, 288, 930 / rows}, 2);
    const Stored a(c.a, DType::f32), b(c.b, DType::bf16);
    const Doubles widened = c.exact(DType::f32, DType::bf16);
    const Doubles by_tiles = c.exact(DType::bf16, DType::bf16);
    on_every_unit([&] {
      expect_close(c.run(a, b, Arithmetic::bf16, 2),
                   instructions().tiles != nullptr && rows > 2 ? by_tiles : widened);
    });
  }
}

double distance(const Floats& actual, const Doubles& expected) {
  double off = 0, size = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    off += std::pow(actual[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(off / size);
}

TEST(Pairs, EachPieceOfFloat32GainsEightBits) {
  for (const int forms : {2, 1}) {
    const Case c({96, 130, 98}, forms);
    const Doubles expected = c.exact(DType::f32, DType::f32, 0);
    const Stored a(c.a, DType::f32), b(c.b, DType::f32);
    const auto run = [&](Arithmetic arithmetic) { return c.run(a, b, arithmetic, forms, false); };
    use_instructions(Instructions());
    const Floats by_fma = run(Arithmetic::highest);
    on_every_unit([&] {
      if (instructions().tiles == nullptr) return;
      const Floats highest = run(Arithmetic::highest);
      EXPECT_NE(highest, by_fma);
      EXPECT_LT(distance(highest, expected), std::min(distance(by_fma, expected), 2e-7));
      EXPECT_NEAR(distance(run(Arithmetic::high), expected), 4e-6, 2e-6);
      EXPECT_NEAR(distance(run(Arithmetic::medium), expected), 2e-3, 1e-3);
    });
  }
}

TEST(Pairs, ThreePiecesAreSummedOverSeveralBlocksOfTheDepth) {
  for (const int forms : {2, 1}) {
    const Case c({18, 400, 34}, forms);
    const Doubles expected = c.exact(DType::f32, DType::f32, 0);
    const Stored a(c.a, DType::f32), b(c.b, DType::f32);
    on_every_unit([&] {
      if (instructions().tiles == nullptr) return;
      Floats out(expected.size(), NAN);
      const Factor factor{c.right(b), c.cols, out.data(), c.cols};
      with_team(1, gemm_scratch_bytes(c.rows, c.depth, c.cols), [&](const Team& team) {
        pair_gemm(
            c.left(a), c.rows, c.depth, {&factor, 1}, [](size_t, const Rectangle&) {}, team,
            Arithmetic::highest);
      });
      EXPECT_LT(distance(out, expected), 2e-7);
    });
  }
}

TEST(Pairs, BlocksThatWouldNotSplitAreLeftToFma) {
  struct Oddity {
    float a_scale, b_scale, one;
  };
  for (const auto& [a_scale, b_scale, one] : {Oddity{1, 1, INFINITY},
                                              {1, 1, NAN},
                                              {1, 0x1p-8F, 0x1.fffp127F},
                                              {0x1p-130F, 0x1p100F, 0},
                                              {0x1p-60F, 0x1p-60F, 0}}) {
    SCOPED_TRACE(str(a_scale, " ", b_scale, " ", one));
    Case c({34, 400, 24}, one == 0 ? 0 : 2);
    for (float& x : c.a) x *= a_scale;
    for (float& x : c.b) x *= b_scale;
    c.a[390] = one;
    Doubles expected = c.exact(DType::f32, DType::f32, 0);
    const double scale = double{a_scale} * b_scale;
    for (double& x : expected) x /= scale;
    const Stored a(c.a, DType::f32), b(c.b, DType::f32);
    on_every_unit([&] {
      Floats out = c.run(a, b, Arithmetic::high, 1, false);
      for (float& x : out) x = static_cast<float>(x / scale);
      expect_close(out, expected, 1e-4);
    });
  }
}

TEST(Pairs, WhatIsLeftToFmaIsReportedOnce) {
  for (const Sizes sizes : {Sizes{26, 600, 120}, {120, 600, 26}}) {
    Case c(sizes, sizes.rows == 26 ? 2 : 0);
    c.a[3] = c.b[3] = 0x1p-140F;
    const Doubles expected = c.exact();
    const Stored a(c.a, DType::f32), b(c.b, DType::f32);
    on_every_unit([&] { expect_close(c.run(a, b, Arithmetic::high, 1), expected, 2e-4); });
  }
}

TEST(Pairs, ThreadsTakeOverFromOneThatIsHeldUp) {
  use_instructions(Instructions{.tiles = amx_twin()});
  // The threads share the weights out, the activations out, and each have panels of their own.
  for (const Sizes sizes : {Sizes{20, 64, 1590}, {1590, 64, 20}, {100, 384, 750}}) {
    SCOPED_TRACE(str(sizes.rows, "x", sizes.depth, "x", sizes.cols));
    const Case c(sizes, 2);
    const Stored a(c.a, DType::f32), b(c.b, DType::bf16);
    Floats out(c.rows * c.cols, NAN);
    const Factor factor{c.right(b), c.cols, out.data(), c.cols};
    const I most = std::ssize(out) * 3 / 4;
    const auto leader = std::this_thread::get_id();
    std::atomic<I> by_leader = 0;
    std::atomic<bool> has_joined = false;
    const auto limit = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    const auto report = [&](size_t, const Rectangle& area) {
      const bool leads = std::this_thread::get_id() == leader;
      add_one(out, c.cols, area);
      if (leads) by_leader += area.rows * area.cols;
      if (!leads) has_joined = true;
      while (!(leads ? has_joined.load() : by_leader >= most) &&
             std::chrono::steady_clock::now() < limit)
        std::this_thread::yield();
    };
    with_team(2, gemm_scratch_bytes(c.rows, c.depth, c.cols), [&](const Team& team) {
      gemm(c.left(a), c.rows, c.depth, {&factor, 1}, report, team, Arithmetic::bf16);
    });
    EXPECT_TRUE(has_joined);
    EXPECT_GE(by_leader, most);
    expect_close(out, c.exact(DType::bf16, DType::bf16));
  }
  use_instructions(std::nullopt);
}

TEST(Pairs, AccumulateAndSumTheRows) {
  const Case c({37, 530, 19}, 1);
  const Doubles expected = c.exact(DType::bf16, DType::bf16, 3);
  const Stored a(c.a, DType::bf16), b(c.b, DType::bf16), wide(a.floats(), DType::f32);
  const float one = 1;
  const Doubles totals = multiply(c.left(wide), {&one, 0, 0}, c.rows, c.depth, 1);
  on_every_unit([&] {
    Floats out(expected.size(), 3), sums(c.rows, NAN);
    const Factor factor{c.right(b), c.cols, out.data(), c.cols, true, sums.data()};
    with_team(2, gemm_scratch_bytes(c.rows, c.depth, c.cols), [&](const Team& team) {
      gemm(
          c.left(a), c.rows, c.depth, {&factor, 1}, [](size_t, const Rectangle&) {}, team,
          Arithmetic::bf16);
    });
    expect_close(out, expected);
    expect_close(sums, totals);
  });
}

TEST(Pairs, TilesThatAreWrongAreLeftOff) {
  const TileUnit twin = *amx_twin();
  const auto too_shallow = [](const BlockProduct& given) {
    BlockProduct product = given;
    product.pieces = std::min(product.pieces, 2);
    amx_twin()->multiply_pairs(product);
  };
  const TileUnit faulty{"A faulty tile", too_shallow, twin.multiply_bytes};
  const TileUnit mixed_up{"Another", twin.multiply_pairs, twin.multiply_pairs};
  ::testing::internal::CaptureStderr();
  const Instructions sound = verified({.pair_dots = true, .tiles = &twin});
  EXPECT_TRUE(sound.pair_dots && sound.tiles == &twin);
  EXPECT_EQ(verified({.tiles = amx()}).tiles, amx());
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "");
  for (const TileUnit* unit : {&faulty, &mixed_up}) {
    ::testing::internal::CaptureStderr();
    EXPECT_EQ(verified({.tiles = unit}).tiles, nullptr);
    EXPECT_NE(::testing::internal::GetCapturedStderr().find(unit->name), std::string::npos);
  }
}

/// The result, and then the gradients of q, k and v.
std::array<Floats, 4> attend_as(DType type, Arithmetic arithmetic,
                                const std::array<Floats, 4>& given, I queries, I keys, I depth) {
  const Stored q(given[0], type), k(given[1], type), v(given[2], type), grad(given[3], type);
  std::array<Floats, 4> found{given[3], given[0], given[1], given[2]};
  const auto heads = [&](Matrix x) { return Heads{x, 0, queries * depth}; };
  const auto wide = [&](size_t i) { return heads({found[i].data(), depth, 1}); };
  Floats shifts(2 * queries);
  const Attention p{1,
                    2,
                    1,
                    queries,
                    keys,
                    depth,
                    depth,
                    0.3F,
                    queries == keys,
                    true,
                    heads(q.matrix(depth, 1)),
                    heads(k.matrix(depth, 1)),
                    heads(v.matrix(depth, 1)),
                    {},
                    wide(0),
                    {},
                    shifts.data(),
                    nullptr,
                    {},
                    arithmetic};
  with_team(1, attention_scratch_bytes(p), [&](const Team& team) { attend(p, team); });
  with_team(1, attention_gradient_scratch_bytes(depth, depth, 2 * queries), [&](const Team& team) {
    attention_gradient({p, heads(grad.matrix(depth, 1)), wide(1), wide(2), wide(3)}, team);
  });
  return found;
}

TEST(Half, AttentionAndItsGradientAreFloat32sButForTheRoundedWeights) {
  for (const auto& [queries, keys, depth] :
       {Sizes{1, 40, 20}, {50, 50, 32}, {33, 260, 17}, {6, 1030, 8}}) {
    const DType type = queries == 50 ? DType::f16 : DType::bf16;
    std::array<Floats, 4> given;
    for (size_t i = 0; i < 4; ++i)
      given[i] = rounded(random_floats((i % 3 == 0 ? 2 * queries : keys) * depth), type);
    const auto expected = attend_as(DType::f32, Arithmetic::highest, given, queries, keys, depth);
    const Arithmetic arithmetic = type == DType::f16 ? Arithmetic::f16 : Arithmetic::bf16;
    on_every_unit([&] {
      const auto found = attend_as(type, arithmetic, given, queries, keys, depth);
      const bool rounds = type == DType::bf16 && suits_pairs(arithmetic, queries, depth, keys);
      for (size_t i = 0; i < 4; ++i)
        EXPECT_NEAR(distance(found[i], doubles(expected[i])), rounds ? 2e-3 : 0,
                    rounds ? 1.5e-3 : 1e-5)
            << i;
    });
  }
}

TEST(Half, ANormSeesItsSumAsItIsStored) {
  constexpr I kRows = 3, kCols = 37;
  const Stored x(random_floats(kRows * kCols), DType::bf16),
      weight(random_floats(kCols), DType::f16);
  const Floats addend = random_floats(kRows * kCols);
  Floats total = x.floats(), plain(total.size());
  for (size_t i = 0; i < total.size(); ++i) total[i] += addend[i];
  total = rounded(total, DType::bf16);
  on_every_target([&] {
    normalise({kRows, kCols, 1e-5F, true, total.data(), {}, {}, {}, plain.data()}, Team());
    Floats expected = rounded(plain, DType::bf16);
    for (I i = 0; i < kRows * kCols; ++i) expected[i] *= weight.reals()[i % kCols];
    const Stored out(plain, DType::f16), sum(plain, DType::bf16);
    const Norm norm{kRows,         kCols,          1e-5F,      true,        x.reals(),
                    addend.data(), weight.reals(), {},         out.reals(), sum.reals(),
                    nullptr,       nullptr,        DType::bf16};
    with_team(1, norm.scratch_bytes(), [&](const Team& team) { normalise(norm, team); });
    EXPECT_EQ(sum.floats(), total);
    EXPECT_EQ(out.floats(), rounded(expected, DType::f16));
  });
}

}  // namespace
}  // namespace strop::testing
