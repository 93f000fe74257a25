#include "kernels/narrow.h"

#include "kernels/targets.h"

namespace strop::testing {
namespace {

using kernels::Precision;

/// On every target, with the processor's dot products and without.
void check_product(Precision precision, const Floats& a, const Floats& b, int64_t depth,
                   double tolerance) {
  const int64_t rows = std::ssize(a) / depth;
  const int64_t cols = std::ssize(b) / depth;
  Doubles expected(rows * cols, 1);
  for (int64_t i = 0; i < rows * cols; ++i) {
    for (int64_t k = 0; k < depth; ++k)
      expected[i] += double{a[i / cols * depth + k]} * b[k * cols + i % cols];
  }
  for (const bool dots : {false, true}) {
    kernels::allow_dot_instructions(dots);
    on_every_target([&] {
      std::vector<uint32_t> packed(kernels::narrow_words(precision, depth, cols));
      Floats out(rows * cols);
      with_team(rows > 50 ? 3 : 1, kernels::narrow_scratch_bytes(depth), [&](const Team& team) {
        kernels::pack_narrow(precision, {b.data(), cols, 1}, depth, cols, packed.data(), team);
        const kernels::NarrowFactor factor{packed.data(), cols, out.data()};
        kernels::narrow_gemm(
            precision, {a.data(), depth, 1}, rows, depth, {&factor, 1},
            [&](size_t, const kernels::Rectangle& area) { add_one(out, cols, area); }, team);
      });
      expect_close(out, expected, tolerance);
    });
  }
}

TEST(Narrow, ProductsOfAnySizeAreClose) {
  for (const auto& [rows, depth, cols] :
       std::vector<std::array<int64_t, 3>>{{1, 1, 1}, {7, 33, 70}, {101, 18, 130}}) {
    Floats a = random_floats(rows * depth);
    if (rows > 1) a[depth] = NAN;
    const Floats b = random_floats(depth * cols);
    check_product(Precision::int8, a, b, depth, 0.05);
    check_product(Precision::bf16, a, b, depth, 0.03);
  }
}

TEST(Narrow, TheLargestBytesDoNotSaturate) {
  check_product(Precision::int8, Floats(2048, 255), Floats(4096, -127), 1024, 1e-6);
  check_product(Precision::int8, Floats(64, 0), Floats(64, 0), 32, 0);
}

}  // namespace
}  // namespace strop::testing
