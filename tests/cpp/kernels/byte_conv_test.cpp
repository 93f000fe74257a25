#include "kernels/byte_conv.h"

#include "kernels/quantized.h"
#include "kernels/windows.h"

namespace strop::testing::windows {
namespace {

/// Two images in bytes, with their factors.
struct Pictures {
  Pictures(I pixels, I channels)
      : pixels(pixels),
        channels(channels),
        bytes(pixels * pixel_bytes(channels)),
        factors(random_floats(channels)) {
    for (float& factor : factors) factor = 1.5F + factor;
  }
  Pictures(const Floats& floats, I channels) : Pictures(std::ssize(floats) / channels, channels) {
    to_bytes(floats.data(), 2, pixels / 2, channels, {.bytes = view(), .guess = {0.02F, 127}},
             Team());
  }

  ByteImages view() { return {bytes.data(), scales.data(), factors.data()}; }
  const ByteScale& scale_at(I element) const { return scales[element / channels / (pixels / 2)]; }
  float step_at(I element) const { return scale_at(element).step / factors[element % channels]; }

  Floats floats() const {
    Floats all(pixels * channels);
    for (I i = 0; i < std::ssize(all); ++i) {
      const float byte = bytes[i / channels * pixel_bytes(channels) + i % channels];
      all[i] = (byte - scale_at(i).zero) * step_at(i);
    }
    return all;
  }

  void expect_rounded_from(const Doubles& exact) const {
    const Floats all = floats();
    for (I i = 0; i < std::ssize(all); ++i) ASSERT_NEAR(all[i], exact[i], 0.51 * step_at(i)) << i;
  }

  I pixels;
  I channels;
  std::vector<uint8_t> bytes;
  std::array<ByteScale, 2> scales{};
  Floats factors;
};

/// Runs `layer` into floats, and into bytes with guesses that are too narrow and too wide.
void expect_layer(const Doubles& sums, I filters, unsigned kind,
                  const std::function<void(const ByteFinish&)>& layer) {
  const I pixels = std::ssize(sums) / filters;
  Steps steps(pixels, filters, kind);
  if (kind % 2 == 0) steps.finish.rest.reset();
  Pictures residual(random_floats(pixels * filters), filters);
  const Floats residual_floats = residual.floats();
  ByteFinish out{steps.finish};
  if (steps.finish.residual == nullptr && kind > 8) {
    out.residual = residual.view();
    steps.finish.residual = residual_floats.data();
  }
  const Doubles expected = steps.after(sums);
  Floats floats(sums.size(), NAN);
  out.floats = floats.data();
  layer(out);
  expect_close(floats, expected, 1e-4);
  Pictures bytes(pixels, filters);
  out.floats = nullptr;
  out.bytes = bytes.view();
  out.guess = {kind % 3 == 0 ? 1e-4F : 50.0F, 0};
  layer(out);
  EXPECT_LT(bytes.scales[1].step, 1);
  bytes.expect_rounded_from(expected);
}

TEST(ByteConvolution, IsExactOnItsRoundedOperandsAndClipsNothing) {
  for (const auto& [w, filters, kind] :
       {std::tuple<Window, I, unsigned>(window(3, 9, 5, 2, 1, 2), 70, 0),
        {window(18, 6, 3, 1, 2, 2), 24, 15},
        {window(128, 3, 1, 1, 1, 0), 33, 10},
        {window(8, 12, 1, 1, 1, 0), 9, 6},
        {window(8, 4, 3, 2, 1, 1), 130, 11}}) {
    const ByteConvolution conv(w, filters);
    const I depth = conv.depth();
    const I pitch = pixel_bytes(w.channels);
    Pictures in(image_for(w), w.channels);
    // Each filter is whole steps of its largest weight, so that packing rounds nothing.
    Floats weights = random_floats(filters * depth);
    Floats factors(depth, 1);
    for (I i = 0; i < std::ssize(weights); ++i) {
      const bool is_filling = i % pitch >= w.channels;
      if (!is_filling) factors[i % depth] = in.factors[i % pitch];
      const float steps = i % depth == 0 ? 127 : std::round(127 * weights[i]);
      weights[i] = is_filling ? 0 : steps / 256 * factors[i % depth];
    }
    const Doubles sums = convolve(w, in.floats(), weights, filters, 1, {depth, pitch, 1});
    std::vector<uint32_t> packed(quantized_words(Precision::int8, depth, filters));
    with_team(1, int8_scratch_bytes(depth), [&](const Team& team) {
      pack_int8({weights.data(), 1, depth}, depth, filters, packed.data(), team, factors.data());
    });
    std::vector<uint8_t> workspace(conv.workspace_bytes());
    on_every_unit([&] {
      expect_layer(sums, filters, kind, [&](const ByteFinish& out) {
        with_team(3, conv.scratch_bytes(), [&](const Team& team) {
          conv.run(in.view(), packed.data(), workspace.data(), out, team);
        });
      });
    });
  }
}

TEST(ByteImages, DepthwiseAndMaximaMatchTheReference) {
  for (const auto& [w, kind] : {std::pair<Window, unsigned>(window(68, 8, 3, 2, 1, 1), 11),
                                {window(4, 9, 5, 1, 1, 2), 6}}) {
    Pictures in(image_for(w), w.channels);
    const Floats floats = in.floats();
    const Floats filters = random_floats(w.taps() * w.channels);
    const Doubles sums = convolve(w, floats, filters, w.channels, w.channels, {1, w.channels, 0});
    Floats maxima(sums.size());
    max_pool(w, floats.data(), maxima.data(), Team());
    on_every_target([&] {
      expect_layer(sums, w.channels, kind, [&](const ByteFinish& out) {
        with_team(2, depthwise_scratch_bytes(w), [&](const Team& team) {
          depthwise_on_bytes(w, in.view(), filters.data(), out, team);
        });
      });
      Pictures pooled = in;
      pooled.pixels = w.pixels();
      max_pool_bytes(w, in.bytes.data(), pooled.bytes.data(), Team());
      EXPECT_EQ(pooled.floats(), maxima);
    });
  }
}

TEST(ByteImages, OnlyAnImageThatMissesTheGuessGetsAnotherScale) {
  on_every_target([&] {
    for (const float extreme : {1e20F, -40.0F, INFINITY, NAN}) {
      Floats floats = random_floats(I{2} * 6 * 21);
      floats.back() = extreme;
      const Pictures pictures(floats, 21);
      EXPECT_EQ(pictures.scales[0].step, 0.02F);
      EXPECT_EQ(std::isnan(pictures.scales[1].step), !std::isfinite(extreme));
      if (std::isfinite(extreme)) pictures.expect_rounded_from({floats.begin(), floats.end()});
    }
  });
}

}  // namespace
}  // namespace strop::testing::windows
