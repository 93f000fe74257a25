#include "kernels/conv_block.h"
#include "kernels/depthwise.h"
#include "kernels/pair_gemm.h"
#include "kernels/windows.h"
#include "kernels/winograd.h"

namespace strop::testing::windows {
namespace {

Floats packed_filters(const Floats& weights, I filters, I groups) {
  const I depth = std::ssize(weights) / filters;
  const I cols = filters / groups;
  Floats packed(groups * packed_floats(depth, cols) + 48 * depth);
  for (I g = 0; g < groups; ++g)
    pack_matrix({&weights[g * cols * depth], 1, depth}, depth, cols,
                &packed[g * packed_floats(depth, cols)]);
  return packed;
}

TEST(Convolution, DirectMatchesTheReference) {
  unsigned kind = 0;
  for (const auto& [w, filters, groups] :
       {std::tuple<Window, I, I>(window(3, 17, 5, 2, 1, 0), 64, 1),
        {window(6, 9, 3, 1, 2, 0), 10, 2},
        {window(20, 4, 3, 1, 1, 0), 200, 1},
        {window(2, 20, 2, 1, 1, 0), 7, 1},
        {window(130, 5, 1, 2, 1, 0), 112, 1},
        {window(9, 1, 1, 1, 1, 0), 24, 3},
        {window(300, 3, 1, 1, 1, 0), 170, 1}}) {
    const I depth = w.taps() * w.channels / groups;
    const Floats in = image_for(w);
    const Floats weights = random_floats(filters * depth);
    const Steps steps(w.pixels(), filters, kind += 15);
    const Doubles expected =
        steps.after(convolve(w, in, weights, filters, groups, {depth, w.channels / groups, 1}));
    on_every_target([&] {
      const Floats packed = packed_filters(weights, filters, groups);
      Floats out(expected.size(), NAN);
      with_team(3, 0, [&](const Team& team) {
        Convolution(w, filters, groups)
            .run(in.data(), packed.data(), out.data(), steps.finish, team);
      });
      expect_close(out, expected);
    });
  }
}

TEST(Convolution, DepthwiseMatchesTheReference) {
  unsigned kind = 0;
  for (const Window& w :
       {window(103, 7, 3, 2, 1, 1), window(5, 6, 2, 1, 1, 0), window(53, 15, 3, 2, 1, 1),
        window(37, 14, 3, 1, 2, 2), window(17, 15, 3, 1, 1, 3), window(16, 3, 7, 1, 1, 3),
        window(18, 9, 5, 1, 1, 2), window(16, 8, 5, 2, 1, 2), window(16, 2, 3, 1, 1, 5)}) {
    const Floats in = image_for(w);
    const Floats filters = random_floats(w.taps() * w.channels);
    const Steps steps(w.pixels(), w.channels, kind += 15);
    const Doubles expected =
        steps.after(convolve(w, in, filters, w.channels, w.channels, {1, w.channels, 0}));
    on_every_target([&] {
      Floats out(expected.size(), NAN);
      depthwise(w, in.data(), filters.data(), out.data(), steps.finish, Team());
      expect_close(out, expected);
    });
  }
}

TEST(Convolution, NarrowGroupsMatchTheReference) {
  for (const auto& [w, group] : {std::pair<Window, I>(window(20, 9, 3, 1, 1, 1), 4),
                                 {window(24, 15, 3, 2, 1, 1), 8},
                                 {window(6, 7, 2, 1, 2, 1), 2}}) {
    const Floats in = image_for(w);
    const Floats filters = random_floats(group * w.taps() * w.channels);
    const Steps steps(w.pixels(), w.channels, 15);
    const Doubles expected = steps.after(convolve(w, in, filters, w.channels, w.channels / group,
                                                  {1, w.channels, w.taps() * w.channels}));
    on_every_target([&] {
      Floats out(expected.size(), NAN);
      depthwise(w, in.data(), filters.data(), out.data(), steps.finish, Team(), group);
      expect_close(out, expected);
    });
  }
}

TEST(Convolution, ABlockMatchesItsLayersOnAnyNumberOfThreads) {
  const auto floats = [](const Doubles& x) { return Floats(x.begin(), x.end()); };
  for (const Window& w : {window(20, 19, 3, 1, 1, 1), window(20, 30, 3, 2, 1, 1),
                          window(20, 17, 3, 1, 2, 4), window(20, 16, 2, 3, 1, 0)}) {
    const Window before = window(4, w.y.in, 1, 1, 1, 0);
    const Window after{2, 20, {w.y.out, w.y.out, 1, 1, 1, 0}, {w.x.out, w.x.out, 1, 1, 1, 0}};
    const Floats in = image_for(before);
    const std::array weights{random_floats(80), random_floats(20 * w.taps()), random_floats(100)};
    const Steps steps[]{{before.pixels(), 20, 11}, {w.pixels(), 20, 14}, {w.pixels(), 5, 7}};
    const Floats wide = floats(steps[0].after(convolve(before, in, weights[0], 20, 1, {4, 4, 1})));
    const Doubles middle = steps[1].after(convolve(w, wide, weights[1], 20, 20, {1, 20, 0}));
    const Doubles last =
        steps[2].after(convolve(after, floats(middle), weights[2], 5, 1, {20, 20, 1}));
    on_every_target([&] {
      const std::array packed{packed_filters(weights[0], 20, 1), packed_filters(weights[2], 5, 1)};
      for (const int threads : {1, 2, 5}) {
        ConvBlock block{.depthwise = w};
        if (threads != 2) block.expand.emplace(before, 20, 1);
        if (threads != 1) block.project.emplace(after, 5, 1);
        Floats out((block.project ? last : middle).size(), NAN);
        with_team(threads, block.scratch_bytes(), [&](const Team& team) {
          block.run(block.expand ? in.data() : wide.data(),
                    {{packed[0].data(), steps[0].finish},
                     {weights[1].data(), steps[1].finish},
                     {packed[1].data(), steps[2].finish}},
                    out.data(), team);
        });
        expect_close(out, block.project ? last : middle);
      }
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
    // A filter of ones is computed directly, which takes every result's steps out of the registers.
    if (side < 10) std::fill_n(weights.begin(), 17 * 9, 1.0F);
    const Steps steps(conv.window.pixels(), 19, side % 2 == 0 ? 7 : 13);
    const Doubles expected =
        steps.after(convolve(conv.window, in, weights, 19, 1, {I{17} * 9, 1, 9}));
    on_every_target([&] {
      Floats packed(Winograd::packed_floats(patch, 17, 19));
      Floats workspace(conv.workspace_floats());
      Floats out(expected.size(), NAN);
      with_team(2, conv.scratch_bytes(), [&](const Team& team) {
        Winograd::pack(patch, {weights.data(), 17 * 9, 9}, 17, 19, packed.data(), team);
        conv.run(in.data(), packed.data(), {weights.data(), 17 * 9, 9}, workspace.data(),
                 out.data(), steps.finish, team);
      });
      expect_close(out, expected, 1e-4);
    });
  }
}

TEST(Window, PoolingMatchesTheReference) {
  for (const Window& w : {window(103, 7, 3, 2, 1, 1), window(5, 6, 2, 1, 1, 0),
                          window(53, 15, 3, 2, 1, 1), window(37, 14, 3, 1, 2, 2)}) {
    const Floats in = image_for(w);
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

}  // namespace
}  // namespace strop::testing::windows
