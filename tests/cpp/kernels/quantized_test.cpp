#include "kernels/quantized.h"

#include <algorithm>

#include "kernels/targets.h"

namespace strop::testing {
namespace {

using I = int64_t;

/// Against the exact product of `a_meant` and `b_meant`, which are what the operands round to.
void check_product(const Floats& a, const Floats& b, const Floats& a_meant, const Floats& b_meant,
                   I depth, DType type = DType::f32, bool is_int4 = false) {
  const I rows = std::ssize(a) / depth;
  const I cols = std::ssize(b) / depth;
  const Doubles expected =
      multiply({a_meant.data(), depth, 1}, {b_meant.data(), 1, depth}, rows, depth, cols, 1);
  const Stored left(a, type), right(b, type);
  on_every_unit([&] {
    std::vector<uint32_t> packed(kernels::quantized_words(
        is_int4 ? kernels::Precision::int4 : kernels::Precision::int8, depth, cols));
    Floats out(rows * cols);
    const I scratch =
        std::max(kernels::int8_scratch_bytes(depth), kernels::pack_int4_scratch_bytes(depth));
    with_team(rows > 50 ? 3 : 1, scratch, [&](const Team& team) {
      is_int4 ? kernels::pack_int4(right.matrix(1, depth), depth, cols, packed.data(), team, {})
              : kernels::pack_int8(right.matrix(1, depth), depth, cols, packed.data(), team);
      const kernels::Int8Factor factor{packed.data(), cols, out.data(), is_int4};
      kernels::int8_gemm(
          left.matrix(depth, 1), rows, depth, {&factor, 1},
          [&](size_t, const kernels::Rectangle& area) { add_one(out, cols, area); }, team);
    });
    expect_close(out, expected, 1e-6);
  });
}

/// Lines of whole steps from `low` to `high`, with both ends in each and a step of its own; and the
/// same, each moved by up to 0.4 of a step.
std::pair<Floats, Floats> on_grid(I lines, I depth, float low, float high) {
  Floats exact = random_floats(lines * depth);
  Floats moved = random_floats(lines * depth);
  for (I i = 0; i < lines * depth; ++i) {
    const float step = std::ldexp(1.0F, static_cast<int>(i / depth % 3) - 8);
    const float whole = std::round(low + 1 + (exact[i] + 1) / 2 * (high - low - 2));
    exact[i] = step * (i % depth == 0 ? low : i % depth == 1 ? high : whole);
    moved[i] = exact[i] + (i % depth < 2 ? 0 : 0.4F * step * moved[i]);
  }
  return {exact, moved};
}

TEST(Int8, ProductsAreExactOnTheRoundedOperands) {
  for (const auto& [rows, depth, cols] : std::vector<std::array<I, 3>>{
           {1, 2, 1}, {7, 33, 70}, {101, 18, 130}, {40, 150, 33}, {16, 128, 64}}) {
    auto [a_meant, a] = on_grid(rows, depth, -100, 155);
    const auto [b_meant, b] = on_grid(cols, depth, -127, 127);
    if (rows > 1) a[depth] = a_meant[depth] = NAN;
    check_product(a, b, a_meant, b_meant, depth);
    if (rows == 7) check_product(a_meant, b_meant, a_meant, b_meant, depth, DType::bf16);
  }
}

TEST(Int4, ProductsAreExactOnWeightsThatLieOnAGrid) {
  for (const auto& [rows, depth, cols] :
       std::vector<std::array<I, 3>>{{1, 64, 3}, {3, 100, 70}, {20, 100, 33}}) {
    const auto [a_meant, a] = on_grid(rows, depth, -100, 155);
    // Each block has a step and an offset of its own, and both ends of its grid.
    Floats b(cols * depth);
    for (I i = 0; i < cols * depth; ++i) {
      const I block = i % depth / 32;
      const I level = i % depth % 32 < 2 ? 15 * (i % 2) : i * 7 % 16;
      b[i] = static_cast<float>(-119 + 30 * block + level * (1 + (block + i / depth) % 9)) / 256;
    }
    if (cols > 3) b[depth + 5] = NAN;
    check_product(a, b, a_meant, b, depth, DType::f32, true);
  }
}

TEST(Int8, TheLargestBytesDoNotSaturate) {
  const Floats highest(5 * 1024, 255), lowest(4096, -127), zeros(64, 0);
  check_product(highest, lowest, highest, lowest, 1024);
  check_product(zeros, zeros, zeros, zeros, 32);
}

}  // namespace
}  // namespace strop::testing
