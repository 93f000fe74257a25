// The kernels that are built on the GEMM tile.
#include "kernels/attention_step.h"
#include "kernels/gemm.h"
#include "kernels/targets.h"

namespace strop::testing {
namespace {

using namespace kernels;
using I = int64_t;

/// By rows, by columns, or with gaps both ways.
Matrix stored(Floats& memory, I rows, I cols, int form) {
  memory = random_floats(std::max<I>(rows * cols * (form == 2 ? 2 : 1), 1) +
                         (rows * cols == 0 ? 2 * (rows + cols) : 0));
  return form == 0   ? Matrix{memory.data(), cols, 1}
         : form == 1 ? Matrix{memory.data(), 1, rows}
                     : Matrix{memory.data(), 2 * cols, 2};
}

void expect_product(I rows, I depth, I cols, int a_form, int b_form) {
  SCOPED_TRACE(str(rows, "x", depth, "x", cols, " forms ", a_form, b_form));
  std::array<Floats, 3> memory;
  const Matrix a = stored(memory[0], rows, depth, a_form);
  const std::array<I, 2> widths{cols, 17};
  const std::array b{stored(memory[1], depth, cols, b_form), stored(memory[2], depth, 17, 1)};
  const std::array expected{multiply(a, b[0], rows, depth, cols, 1),
                            multiply(a, b[1], rows, depth, 17, 1)};
  on_every_target([&] {
    for (const int threads : {1, 3}) {
      std::array out{Floats(rows * cols, NAN), Floats(rows * 17, NAN)};
      const std::array<Factor, 2> factors{
          {{b[0], cols, out[0].data(), cols}, {b[1], 17, out[1].data(), 17}}};
      with_team(
          threads, gemm_scratch_bytes(rows, depth, std::max<I>(cols, 17)), [&](const Team& team) {
            gemm(
                a, rows, depth, factors,
                [&](size_t f, const Rectangle& area) { add_one(out[f], widths[f], area); }, team);
          });
      for (size_t f = 0; f < 2; ++f) expect_close(out[f], expected[f], 1e-5 * std::sqrt(depth + 1));
    }
  });
}

TEST(Gemm, MatchesTheReferenceFromOneRowUp) {
  for (const I rows : {1, 2, 3, 5, 9, 16, 17, 27, 64, 70}) {
    for (const int form : {0, 1}) {
      expect_product(rows, 37, 53, 0, form);
      expect_product(rows, 5, 1, 0, form);
    }
  }
}

TEST(Gemm, TakesAnyStridesAndEmptySizes) {
  for (int forms = 0; forms < 9; ++forms) {
    expect_product(2, 19, 21, forms / 3, forms % 3);
    expect_product(33, 19, 70, forms / 3, forms % 3);
  }
  expect_product(0, 4, 4, 0, 1);
  expect_product(20, 0, 4, 0, 1);
  expect_product(20, 4, 0, 0, 0);
}

TEST(Gemm, CrossesEveryBlockBoundary) {
  expect_product(12, 70, 800, 0, 0);
  expect_product(30, 20, 400, 0, 1);
  expect_product(130, 270, 390, 0, 0);
  expect_product(27, 100, 1560, 0, 0);
  expect_product(100, 2100, 60, 0, 1);
  expect_product(20, 8200, 8, 0, 1);
  expect_product(300, 16, 24, 0, 1);
  expect_product(16, 96, 2400, 0, 1);
}

Doubles attend_plainly(const Attention& p) {
  Doubles out;
  for (I index = 0; index < p.batch * p.heads; ++index) {
    const I item = index / p.heads;
    const I head = index % p.heads;
    const I shared = head / (p.heads / p.key_heads);
    const Doubles scores =
        multiply(p.q.of(item, head), p.k.of(item, shared).transposed(), p.queries, p.depth, p.keys);
    Floats weights(scores.size());
    for (I q = 0; q < p.queries; ++q) {
      double total = 0;
      for (I k = 0; k < (p.causal ? std::min(q + 1, p.keys) : p.keys); ++k) {
        const double bias = p.mask.first.data != nullptr ? *p.mask.of(item, head).at(q, k) : 0;
        total += weights[q * p.keys + k] =
            static_cast<float>(std::exp(scores[q * p.keys + k] * p.scale + bias));
      }
      for (I k = 0; k < p.keys && !(total == 0 && p.zero_masked_rows); ++k)
        weights[q * p.keys + k] /= static_cast<float>(total);
    }
    const Doubles mixed = multiply({weights.data(), p.keys, 1}, p.v.of(item, shared), p.queries,
                                   p.keys, p.value_depth);
    out.insert(out.end(), mixed.begin(), mixed.end());
  }
  return out;
}

TEST(Attention, MatchesTheReferenceWithEveryKindOfMask) {
  for (const auto& [queries, keys] :
       {std::pair<I, I>(1, 70), {3, 150}, {18, 18}, {50, 7}, {21, 270}, {200, 30}}) {
    for (int kind = 0; kind < 5; ++kind) {
      SCOPED_TRACE(str(queries, "x", keys, " kind ", kind));
      Attention p{2,  2,    1 + kind % 2,           queries,  keys, 9,
                  19, 0.7F, kind == 1 || kind == 4, kind != 3};
      const auto heads = [&](const Floats& memory, I count, I rows, I cols) {
        return Heads{{memory.data(), cols, 1}, count * rows * cols, rows * cols};
      };
      const Floats q = random_floats(4 * queries * 9);
      const Floats k = random_floats(2 * p.key_heads * keys * 9);
      const Floats v = random_floats(2 * p.key_heads * keys * 19);
      Floats mask = random_floats(2 * queries * keys);
      for (float& bias : mask) bias = bias < -0.5 ? -INFINITY : bias;
      std::fill_n(mask.begin(), keys, -INFINITY);
      Floats out(4 * queries * 19);
      p.q = heads(q, 2, queries, 9);
      p.k = heads(k, p.key_heads, keys, 9);
      p.v = heads(v, p.key_heads, keys, 19);
      p.out = heads(out, 2, queries, 19);
      if (kind >= 2) p.mask = {{mask.data(), kind == 2 ? 0 : keys, 1}, queries * keys, 0};
      const Doubles expected = attend_plainly(p);
      on_every_target([&] {
        std::ranges::fill(out, 7);
        with_team(1 + kind % 3, attention_scratch_bytes(p),
                  [&](const Team& team) { attend(p, team); });
        expect_close(out, expected);
        if (!is_step(p)) return;
        std::ranges::fill(out, 7);
        Floats partials(step_partial_floats(p), NAN);
        with_team(1 + kind % 3, step_scratch_bytes(p),
                  [&](const Team& team) { attend_step(p, partials.data(), team); });
        expect_close(out, expected);
      });
    }
  }
}

}  // namespace
}  // namespace strop::testing
