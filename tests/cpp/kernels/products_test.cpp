// The kernels that are built on the GEMM tile.
#include "kernels/attention_step.h"
#include "kernels/conv.h"
#include "kernels/gemm.h"
#include "kernels/pair_gemm.h"
#include "kernels/recurrent.h"
#include "kernels/targets.h"
#include "kernels/winograd.h"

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

Window window(I channels, I side, I size, I stride, I dilation, I padding) {
  const auto slide = [&](I in) {
    return Slide{in,       (in + 2 * padding - (size - 1) * dilation - 1) / stride + 1,
                 size,     stride,
                 dilation, padding};
  };
  return {2, channels, slide(side), slide(side + 1)};
}

/// Calls `visit(pixel, tap, first channel of the image there)` for each tap inside the image.
template <class Visit>
void for_taps(const Window& w, const Floats& in, const Visit& visit) {
  for (I pixel = 0; pixel < w.pixels(); ++pixel) {
    for (I tap = 0; tap < w.taps(); ++tap) {
      const I y = w.y.position(pixel / w.x.out % w.y.out, tap / w.x.size);
      const I x = w.x.position(pixel % w.x.out, tap % w.x.size);
      if (y < 0 || y >= w.y.in || x < 0 || x >= w.x.in) continue;
      visit(pixel, tap, &in[((pixel / w.x.out / w.y.out * w.y.in + y) * w.x.in + x) * w.channels]);
    }
  }
}

Floats image_for(const Window& w) { return random_floats(w.batch * w.y.in * w.x.in * w.channels); }

/// The convolution plus one. `strides` are the weights': of a filter, a tap and a channel.
Doubles convolve(const Window& w, const Floats& in, const Floats& weights, I filters, I groups,
                 std::array<I, 3> strides) {
  Doubles out(w.pixels() * filters, 1);
  const I channels = w.channels / groups;
  for_taps(w, in, [&](I pixel, I tap, const float* x) {
    for (I f = 0; f < filters; ++f) {
      const float* own = x + f / (filters / groups) * channels;
      const float* filter = &weights[f * strides[0] + tap * strides[1]];
      const I step = strides[2];
      double sum = 0;
      for (I c = 0; c < channels; ++c) sum += double{own[c]} * filter[c * step];
      out[pixel * filters + f] += sum;
    }
  });
  return out;
}

TEST(Convolution, DirectMatchesTheReference) {
  for (const auto& [w, filters, groups] :
       {std::tuple<Window, I, I>(window(3, 17, 5, 2, 1, 0), 64, 1),
        {window(6, 9, 3, 1, 2, 0), 10, 2},
        {window(20, 4, 3, 1, 1, 0), 200, 1},
        {window(2, 20, 2, 1, 1, 0), 7, 1}}) {
    const I depth = w.taps() * w.channels / groups;
    const I cols = filters / groups;
    const Floats in = image_for(w);
    const Floats weights = random_floats(filters * depth);
    const Doubles expected =
        convolve(w, in, weights, filters, groups, {depth, w.channels / groups, 1});
    on_every_target([&] {
      Floats packed(groups * packed_floats(depth, cols) + 48 * depth);
      for (I g = 0; g < groups; ++g)
        pack_matrix({&weights[g * cols * depth], 1, depth}, depth, cols,
                    &packed[g * packed_floats(depth, cols)]);
      Floats out(expected.size(), NAN);
      with_team(3, 0, [&](const Team& team) {
        Convolution(w, filters, groups)
            .run(
                in.data(), packed.data(), out.data(),
                [&](const Rectangle& area) { add_one(out, filters, area); }, team);
      });
      expect_close(out, expected);
    });
  }
}

TEST(Convolution, OnPairsMatchesTheReferenceOnRoundedOperands) {
  for (const auto& [w, filters, groups] :
       {std::tuple<Window, I, I>(window(3, 17, 5, 2, 1, 0), 40, 1),
        {window(6, 9, 3, 1, 2, 0), 34, 2},
        {window(32, 4, 3, 1, 1, 0), 100, 1},
        {window(4, 14, 2, 1, 1, 0), 16, 1}}) {
    const Convolution conv(w, filters, groups);
    const I depth = conv.depth();
    const I cols = filters / groups;
    const Stored in(image_for(w), DType::bf16);
    const Floats weights = random_floats(filters * depth);
    const Doubles expected = convolve(w, in.floats(), rounded(weights, DType::bf16), filters,
                                      groups, {depth, w.channels / groups, 1});
    on_every_unit([&] {
      if (!suits_pairs(Arithmetic::bf16, cols, depth, cols)) return;
      std::vector<uint32_t> packed(groups * packed_pair_words(depth, cols));
      for (I g = 0; g < groups; ++g)
        pack_pairs({&weights[g * cols * depth], 1, depth}, depth, cols,
                   &packed[g * packed_pair_words(depth, cols)]);
      Floats out(expected.size(), NAN);
      with_team(groups == 1 ? 3 : 1, conv.pair_scratch_bytes(), [&](const Team& team) {
        conv.run_on_pairs(
            in.reals().as<BFloat16>(), packed.data(), out.data(),
            [&](const Rectangle& area) { add_one(out, filters, area); }, team);
      });
      expect_close(out, expected);
    });
  }
}

TEST(Convolution, WinogradMatchesTheReferenceAndKeepsExtremesLocal) {
  for (const auto& [patch, side, padding] :
       {std::tuple<I, I, I>(2, 7, 1), {4, 9, 0}, {4, 22, 1}, {2, 11, 2}}) {
    const Winograd conv{window(17, side, 3, 1, 1, padding), 19, patch};
    Floats in = image_for(conv.window);
    in[in.size() / 3] = INFINITY;
    in[in.size() / 5] = 1e9;
    std::fill_n(in.end() - 4 * side * 17, 4 * side * 17, 0.0F);
    Floats weights = random_floats(I{19} * 17 * 9);
    // A result's error is relative to its window, so the huge pixel must not meet a weight near 0.
    for (I filter = 0; filter < 19; ++filter)
      for (I tap = 0; tap < 9; ++tap) weights[(filter * 17 + in.size() / 5 % 17) * 9 + tap] += 2;
    std::fill_n(weights.begin(), 17 * 9, 1.0F);
    const Doubles expected = convolve(conv.window, in, weights, 19, 1, {I{17} * 9, 1, 9});
    on_every_target([&] {
      Floats packed(Winograd::packed_floats(patch, 17, 19));
      Floats workspace(conv.workspace_floats());
      Floats out(expected.size(), NAN);
      with_team(2, conv.scratch_bytes(), [&](const Team& team) {
        Winograd::pack(patch, {weights.data(), 17 * 9, 9}, 17, 19, packed.data(), team);
        conv.run(
            in.data(), packed.data(), {weights.data(), 17 * 9, 9}, workspace.data(), out.data(),
            [&](const Rectangle& area) { add_one(out, 19, area); }, team);
      });
      expect_close(out, expected, 1e-4);
    });
  }
}

TEST(Window, DepthwiseAndPoolingMatchTheReference) {
  for (const Window& w : {window(103, 7, 3, 2, 1, 1), window(5, 6, 2, 1, 1, 0),
                          window(53, 15, 3, 2, 1, 1), window(37, 14, 3, 1, 2, 2)}) {
    const Floats in = image_for(w);
    const Floats filters = random_floats(w.taps() * w.channels);
    Doubles peaks(w.pixels() * w.channels, -INFINITY);
    Doubles sums(peaks.size());
    Doubles counts(peaks.size());
    for_taps(w, in, [&](I pixel, I, const float* x) {
      for (I c = 0, at = pixel * w.channels; c < w.channels; ++c, ++at) {
        peaks[at] = std::max<double>(peaks[at], x[c]);
        sums[at] += x[c];
        ++counts[at];
      }
    });
    on_every_target([&] {
      Floats out(peaks.size());
      depthwise(
          w, in.data(), filters.data(), out.data(),
          [&](const Rectangle& area) { add_one(out, w.channels, area); }, Team());
      expect_close(out, convolve(w, in, filters, w.channels, w.channels, {1, w.channels, 0}));
      max_pool(w, in.data(), out.data(), Team());
      expect_close(out, peaks, 0);
      for (const bool count_padding : {false, true}) {
        average_pool(w, count_padding, in.data(), out.data(), Team());
        for (size_t i = 0; i < out.size(); ++i)
          out[i] *= static_cast<float>(count_padding ? static_cast<double>(w.taps()) : counts[i]);
        expect_close(out, sums);
      }
    });
  }
}

TEST(Recurrence, BothCellsMatchTheReference) {
  constexpr I kWidth = 19;
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  for (const auto cell : {Recurrence::Cell::lstm, Recurrence::Cell::gru}) {
    Recurrence layer{cell, cell == Recurrence::Cell::gru, 3, 1, kWidth};
    const I gates = layer.gate_count();
    const Floats driven = random_floats(3 * gates), weights = random_floats(gates * kWidth);
    const Floats bias = random_floats(gates), start = random_floats(kWidth);
    Doubles expected(3 * kWidth);
    Floats hidden = start;
    Floats memory = start;
    for (const I step : layer.reverse ? Dims{2, 1, 0} : Dims{0, 1, 2}) {
      const Doubles product =
          multiply({hidden.data(), 0, 1}, {weights.data(), 1, kWidth}, 1, kWidth, gates);
      for (I i = 0; i < kWidth; ++i) {
        const auto x = [&](I gate) { return driven[step * gates + gate * kWidth + i]; };
        const auto h = [&](I gate) { return product[gate * kWidth + i] + bias[gate * kWidth + i]; };
        const double first = sigmoid(x(0) + h(0)), second = sigmoid(x(1) + h(1));
        memory[i] = static_cast<float>(second * memory[i] + first * std::tanh(x(2) + h(2)));
        expected[step * kWidth + i] =
            layer.reverse ? (1 - second) * std::tanh(x(2) + first * h(2)) + second * hidden[i]
                          : sigmoid(x(3) + h(3)) * std::tanh(memory[i]);
        hidden[i] = static_cast<float>(expected[step * kWidth + i]);
      }
    }
    on_every_target([&] {
      Floats kept = start, workspace(gates), out(expected.size());
      layer = {cell,
               layer.reverse,
               3,
               1,
               kWidth,
               driven.data(),
               weights.data(),
               bias.data(),
               start.data(),
               kept.data(),
               workspace.data(),
               out.data()};
      with_team(1, gemm_scratch_bytes(1, kWidth, gates),
                [&](const Team& team) { recur(layer, team); });
      expect_close(out, expected);
    });
  }
}

}  // namespace
}  // namespace strop::testing
