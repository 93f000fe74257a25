#include "kernels/byte_images.h"

#include <bit>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/byte_images.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/byte_sink-inl.h"
#include "kernels/depthwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

/// Gives `rows` pixels of one image to a sink for each run of channels. The floats are the sums of
/// bytes if there are `factors`.
void pour(const float* sums, int64_t image, int64_t pixel, int64_t rows, int64_t channels,
          const float* factors, float step, const ByteFinish& out) {
  for (int64_t c = 0; c < channels; c += ByteSink::kWidest) {
    ByteSink(out, channels, image, c, [&](int64_t i, int64_t n) HWY_ATTR {
      return Affine{factors != nullptr ? hn::Div(splat(step), load(factors + c + i, n)) : splat(1),
                    zero()};
    }).take(sums + c, channels, pixel, rows);
  }
}

struct OwnByte {
  static constexpr int64_t parts = 1;  // NOLINT(readability-identifier-naming)
  float zero;

  HWY_INLINE OwnByte part(int64_t /*index*/) const { return *this; }
  HWY_INLINE V operator()(const uint8_t* pixel, int64_t c, int64_t n) const {
    return hn::Sub(load_bytes(pixel + c, n), splat(zero));
  }
};

void convolve_byte_line(const Window& w, int64_t line, const ByteImages& in, const float* filters,
                        const ByteFinish& out, float* sums) {
  const int64_t image = line / w.y.out;
  const int64_t channels = w.channels;
  const int64_t width = w.x.out;
  const OwnByte read{in.scales[image].zero};
  const uint8_t* pixels = in.data + image * w.y.in * w.x.in * channels;
  slide_any(DepthwiseLine<uint8_t, OwnByte>{w, line % w.y.out, pixels, w.y.in, filters, read},
            [=](auto& tile, int64_t x, int64_t c, int64_t lanes) __attribute__((always_inline))
            HWY_ATTR {
#pragma GCC unroll 8
              for (int64_t p = 0; p < kDepthwisePixels; ++p)
                store(tile[p][0], sums + (x + p) * channels + c, lanes);
            });
  pour(sums, image, line * width, width, channels, in.factors, in.scales[image].step, out);
}

void pool_byte_line(const Window& given, int64_t line, const uint8_t* in, uint8_t* out) {
  const Window w = given;
  const int64_t pitch = pixel_bytes(w.channels);
  const Taps down(w.y, line % w.y.out);
  const uint8_t* image = in + line / w.y.out * w.y.in * w.x.in * pitch;
  for (int64_t x = 0; x < w.x.out; ++x) {
    const Taps across(w.x, x);
    const auto fold = [&](auto tag, int64_t c) HWY_ATTR {
      auto most = hn::Zero(tag);
      for (int64_t ky = down.begin; ky < down.end; ++ky) {
        const uint8_t* row = image + w.y.position(line % w.y.out, ky) * w.x.in * pitch + c;
        for (int64_t kx = across.begin; kx < across.end; ++kx)
          most = hn::Max(most, hn::LoadU(tag, row + w.x.position(x, kx) * pitch));
      }
      hn::StoreU(most, tag, out + (line * w.x.out + x) * pitch + c);
    };
    constexpr hn::ScalableTag<uint8_t> kWhole;
    constexpr hn::CappedTag<uint8_t, 4> kWord;
    constexpr auto kWidth = static_cast<int64_t>(hn::MaxLanes(kWhole));
    int64_t c = 0;
    for (; c + kWidth <= pitch; c += kWidth) fold(kWhole, c);
    for (; c < pitch; c += static_cast<int64_t>(hn::MaxLanes(kWord))) fold(kWord, c);
  }
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(pour);
HWY_EXPORT(convolve_byte_line);
HWY_EXPORT(pool_byte_line);

std::optional<ByteScale> ByteScale::corrected() const {
  constexpr float kLeastUsed = 255.0F / 8;
  const auto high = std::bit_cast<float>(above);
  const auto low = std::bit_cast<float>(below);
  const bool fits = high < 255.5F - zero && low < zero + 0.5F;
  if (fits && (high + low >= kLeastUsed || high + low == 0)) return std::nullopt;
  // A step is left over, because the zero is rounded up.
  const float ratio = (high + low) / 254;
  if (!std::isfinite(ratio * step)) return ByteScale{std::nanf(""), 0};
  const float wanted = std::max(ratio * step, 1e-30F);
  return ByteScale{wanted, std::min(std::ceil(low * step / wanted), 255.0F)};
}

void write_images(const ByteFinish& out, int64_t batch, FunctionRef<void(int64_t, int64_t)> layer) {
  if (out.floats != nullptr) return layer(0, batch);
  std::fill_n(out.bytes.scales, batch, out.guess);
  layer(0, batch);
  for (int64_t image = 0; image < batch; ++image) {
    const auto corrected = out.bytes.scales[image].corrected();
    if (!corrected) continue;
    out.bytes.scales[image] = *corrected;
    if (!std::isnan(corrected->step)) layer(image, 1);
  }
}

void to_bytes(const float* in, int64_t batch, int64_t pixels, int64_t channels,
              const ByteFinish& out, const Team& team) {
  const int64_t most = std::max<int64_t>(4096 / channels, 8);
  const int64_t runs = ceil_div(pixels, most);
  write_images(out, batch, [&](int64_t first, int64_t count) {
    team.split(count * runs, static_cast<double>(most * (channels + 8)) / 4,
               [&](int64_t begin, int64_t end, const Team&) {
                 for (int64_t run = begin; run < end; ++run) {
                   const int64_t image = first + run / runs;
                   const int64_t pixel = image * pixels + run % runs * most;
                   HWY_DYNAMIC_DISPATCH(pour)(in + pixel * channels, image, pixel,
                                              std::min(most, (image + 1) * pixels - pixel),
                                              channels, nullptr, 1, out);
                 }
               });
  });
}

void max_pool_bytes(const Window& window, const uint8_t* in, uint8_t* out, const Team& team) {
  window.for_lines(window.y.out, team, [&](int64_t line) {
    HWY_DYNAMIC_DISPATCH(pool_byte_line)(window, line, in, out);
  });
}

int64_t depthwise_scratch_bytes(const Window& window) {
  return 4 * (window.x.out + HWY_NAMESPACE::kDepthwisePixels) * window.channels;
}

void depthwise_on_bytes(const Window& window, const ByteImages& in, const float* filters,
                        const ByteFinish& out, const Team& team) {
  const auto cycles = static_cast<double>(window.x.out * window.taps() * window.channels) / 8;
  write_images(out, window.batch, [&](int64_t first, int64_t count) {
    team.split(count * window.y.out, cycles, [&](int64_t begin, int64_t end, const Team& member) {
      for (int64_t line = begin; line < end; ++line) {
        HWY_DYNAMIC_DISPATCH(convolve_byte_line)(window, first * window.y.out + line, in, filters,
                                                 out, member.scratch<float>());
      }
    });
  });
}

}  // namespace strop::kernels
#endif
