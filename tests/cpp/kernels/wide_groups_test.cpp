#include "kernels/channel_sums.h"
#include "kernels/windows.h"
#include "kernels/winograd.h"

namespace strop::testing::windows {
namespace {

TEST(WideGroups, WinogradMatchesTheReference) {
  constexpr I kGroups = 3, kChannels = 17, kFilters = 19, kDepth = 9 * kChannels;
  for (const auto& [patch, side] : {std::pair<I, I>(2, 3), {4, 13}}) {
    const Window all = window(kGroups * kChannels, side, 3, 1, 1, 1);
    const Winograd conv{window(kChannels, side, 3, 1, 1, 1), kFilters, patch, kGroups};
    Floats in = image_for(all);
    in[2 * all.channels + kChannels] = NAN;
    Floats weights = random_floats(kGroups * kFilters * kDepth);
    std::fill_n(weights.end() - kDepth, kDepth, 1.0F);  // It is computed directly.
    const Steps steps(all.pixels(), kGroups * kFilters, 7);
    const Doubles expected =
        steps.after(convolve(all, in, weights, kGroups * kFilters, kGroups, {kDepth, 1, 9}));
    on_every_target([&] {
      const SmallFilters filters{weights.data(), kDepth, 9};
      const I floats = Winograd::packed_floats(conv.patch, kChannels, kFilters);
      Floats packed(kGroups * floats);
      Floats workspace(conv.workspace_floats());
      Floats out(expected.size());
      with_team(2, conv.scratch_bytes(), [&](const Team& team) {
        for (I g = 0; g < kGroups; ++g)
          Winograd::pack(conv.patch, filters.from(g * kFilters), kChannels, kFilters,
                         &packed[g * floats], team);
        conv.run(in.data(), packed.data(), filters, workspace.data(), out.data(), steps.finish,
                 team);
      });
      expect_close(out, expected, 1e-4);
    });
  }
}

TEST(WideGroups, ANormsAffineMatchesTheReferenceInEitherLayout) {
  constexpr I kPixels = 50, kWidth = 19, kChannels = 2 * kWidth, kCount = kPixels * kWidth;
  for (const bool has_planes : {false, true}) {
    const GroupAffine norm{2, {kPixels, kChannels}, 2, 1e-5, has_planes};
    const auto channel_of = [&](I i) {  // Counted through the images.
      return has_planes ? i / kPixels : i / (kPixels * kChannels) * kChannels + i % kChannels;
    };
    Floats x = random_floats(4 * kCount);
    const Floats weight = random_floats(kChannels);
    Doubles means(4), variances(4), expected(x.size());
    for (I i = 0; i < 4 * kCount; ++i) {
      if (channel_of(i) / kWidth == 1) x[i] += 1e4;  // Too far out for sums in float32.
      means[channel_of(i) / kWidth] += double{x[i]} / kCount;
    }
    const auto deviation = [&](I i) { return x[i] - means[channel_of(i) / kWidth]; };
    for (I i = 0; i < 4 * kCount; ++i)
      variances[channel_of(i) / kWidth] += deviation(i) * deviation(i) / kCount;
    for (I i = 0; i < 4 * kCount; ++i)
      expected[i] = deviation(i) / std::sqrt(variances[channel_of(i) / kWidth] + 1e-5) *
                    weight[channel_of(i) % kChannels];
    on_every_target([&] {
      Floats workspace(norm.workspace_floats()), out(x.size());
      Floats centres(2 * kChannels), scales(2 * kChannels), shifts(2 * kChannels);
      norm.run(x.data(), weight.data(), nullptr, workspace.data(),
               {centres.data(), scales.data(), shifts.data()}, Team());
      for (I i = 0; i < 4 * kCount; ++i)
        out[i] = (x[i] - centres[channel_of(i)]) * scales[channel_of(i)] + shifts[channel_of(i)];
      expect_close(out, expected);
    });
  }
}

}  // namespace
}  // namespace strop::testing::windows
