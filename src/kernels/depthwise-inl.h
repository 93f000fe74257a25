// The register tile of a depthwise convolution: a vector of channels, for pixels side by side.
#if defined(STROP_KERNELS_DEPTHWISE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STROP_KERNELS_DEPTHWISE_INL_H
#undef STROP_KERNELS_DEPTHWISE_INL_H
#else
#define STROP_KERNELS_DEPTHWISE_INL_H
#endif

#include "kernels/finish-inl.h"
#include "kernels/window.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {

/// With seven taps and a pixel, they fit in 16 registers.
inline constexpr int64_t kDepthwisePixels = 7;

/// One line of the result. Each filter reads `read.parts` channels, and `read.part(j)(pixel, c, n)`
/// gives the j-th of them, as floats, for up to a vector of filters from c on.
template <class T, class Read>
struct DepthwiseLine {
  const Window& window;
  int64_t y;
  const T* in;
  int64_t ring;  ///< Line y of the image is line y % ring of `in`.
  const float* filters;
  Read read;
};

/// Calls `take(sums, x, channel, lanes)`. With `kTaps` across and no dilation there, each pixel is
/// loaded once for all the windows that hold it; 0 stands for any window.
template <int64_t kTaps, int64_t kStride, class Line, class Take>
HWY_NOINLINE void slide_line(const Line& line, const Take& take) {
  constexpr int64_t kPixels = kDepthwisePixels;
  const Window w = line.window;
  const Taps down(w.y, line.y);
  const int64_t channels = w.channels;
  const int64_t pitch = w.x.in * channels;
  const int64_t top = down.begin < down.end ? w.y.position(line.y, down.begin) % line.ring : 0;
  const auto reader = line.read;
  for (int64_t x = 0; x < w.x.out; x += kPixels) {
    const int64_t left = w.x.position(x, 0);
    const int64_t first = -left;  // Of the pixels from `left` on, those in the image.
    const int64_t end = w.x.in - left;
    for (int64_t next = 0; next < channels; next += kLanes) {
      const int64_t lanes = kTaps > 0 ? kLanes : std::min(kLanes, channels - next);
      const int64_t c = std::min(next, channels - lanes);  // The last may overlap the one before.
      V sums[kPixels][1];
#pragma GCC unroll 8
      for (auto& sum : sums) sum[0] = zero();
      for (int64_t part = 0; part < reader.parts; ++part) {
        const auto read = reader.part(part);
        for (int64_t ky = down.begin, row = top; ky < down.end; ++ky, row += w.y.dilation) {
          while (row >= line.ring) row -= line.ring;
          const float* filter = line.filters + (part * w.y.size + ky) * w.x.size * channels + c;
          int64_t at = row * pitch + left * channels;
          if constexpr (kTaps > 0) {
            V taps[kTaps];
#pragma GCC unroll 8
            for (int64_t k = 0; k < kTaps; ++k) taps[k] = load(filter + k * channels);
#pragma GCC unroll 32
            for (int64_t i = 0; i < (kPixels - 1) * kStride + kTaps; ++i, at += channels) {
              if (HWY_UNLIKELY((i < kTaps && i < first) || i >= end)) continue;
              const V pixel = read(line.in + at, c, kLanes);
#pragma GCC unroll 8
              for (int64_t p = 0; p < kPixels; ++p) {
                const int64_t k = i - p * kStride;
                if (k >= 0 && k < kTaps) sums[p][0] = hn::MulAdd(pixel, taps[k], sums[p][0]);
              }
            }
          } else {
            for (int64_t k = 0; k < w.x.size; ++k) {
              const V tap = load(filter + k * channels, lanes);
#pragma GCC unroll 8
              for (int64_t p = 0; p < kPixels; ++p) {
                const int64_t i = p * w.x.stride + k * w.x.dilation;
                if (i < first || i >= end) continue;
                sums[p][0] =
                    hn::MulAdd(read(line.in + (at + i * channels), c, lanes), tap, sums[p][0]);
              }
            }
          }
        }
      }
      take(sums, x, c, lanes);
    }
  }
}

template <bool kHasWideWindows = true, class Line, class Take>
HWY_INLINE void slide_any(const Line& line, const Take& take) {
  const Slide& x = line.window.x;
  if (x.dilation == 1 && x.padding <= x.size && line.window.channels >= kLanes) {
    if (x.size == 3 && x.stride == 1) return slide_line<3, 1>(line, take);
    if (x.size == 3 && x.stride == 2) return slide_line<3, 2>(line, take);
    if constexpr (kHasWideWindows) {
      if (x.size == 5 && x.stride == 1) return slide_line<5, 1>(line, take);
      if (x.size == 5 && x.stride == 2) return slide_line<5, 2>(line, take);
      if (x.size == 7 && x.stride == 1) return slide_line<7, 1>(line, take);
    }
  }
  slide_line<0, 0>(line, take);
}

}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
