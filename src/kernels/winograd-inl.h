// What Winograd's convolution and its gradient share.
#if defined(STROP_KERNELS_WINOGRAD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STROP_KERNELS_WINOGRAD_INL_H
#undef STROP_KERNELS_WINOGRAD_INL_H
#else
#define STROP_KERNELS_WINOGRAD_INL_H
#endif

#include "base/layout.h"
#include "kernels/simd-inl.h"
#include "kernels/winograd_direct.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {

// The transforms of Lavin and Gray (2016) interpolate at 0, 1, -1 and infinity for patches of 2,
// and also at 2 and -2 for patches of 4. Each works on one line of values, `step` apart.
template <int kPatch>
HWY_INLINE void transform_input(V* d, int64_t step) {
  const V d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step];
  if constexpr (kPatch == 2) {
    d[0] = hn::Sub(d0, d2);
    d[step] = hn::Add(d1, d2);
    d[2 * step] = hn::Sub(d2, d1);
    d[3 * step] = hn::Sub(d1, d3);
  } else {
    const V d4 = d[4 * step], d5 = d[5 * step];
    const V two = splat(2), four = splat(4), five = splat(5);
    const V even = hn::NegMulAdd(four, d2, d4), odd = hn::NegMulAdd(four, d1, d3);
    const V far_even = hn::Sub(d4, d2), far_odd = hn::Sub(d3, d1);
    d[0] = hn::MulAdd(four, d0, hn::NegMulAdd(five, d2, d4));
    d[step] = hn::Add(even, odd);
    d[2 * step] = hn::Sub(even, odd);
    d[3 * step] = hn::MulAdd(two, far_odd, far_even);
    d[4 * step] = hn::NegMulAdd(two, far_odd, far_even);
    d[5 * step] = hn::MulAdd(four, d1, hn::NegMulAdd(five, d3, d5));
  }
}

template <int kPatch>
HWY_INLINE void transform_output(V* m, int64_t step) {
  const V sum = hn::Add(m[step], m[2 * step]), difference = hn::Sub(m[step], m[2 * step]);
  if constexpr (kPatch == 2) {
    m[0] = hn::Add(m[0], sum);
    m[step] = hn::Sub(difference, m[3 * step]);
  } else {
    const V far_sum = hn::Add(m[3 * step], m[4 * step]);
    const V far_difference = hn::Sub(m[3 * step], m[4 * step]);
    m[0] = hn::Add(hn::Add(m[0], sum), far_sum);
    m[step] = hn::MulAdd(splat(2), far_difference, difference);
    m[2 * step] = hn::MulAdd(splat(4), far_sum, sum);
    m[3 * step] = hn::Add(hn::MulAdd(splat(8), far_difference, difference), m[5 * step]);
  }
}

/// From three taps.
template <int kPatch>
HWY_INLINE void transform_filter(V* g, int64_t step) {
  const V g0 = g[0], g1 = g[step], g2 = g[2 * step];
  const V near = splat(kPatch == 2 ? 0.5F : -1.0F / 6);
  g[step] = hn::Mul(hn::Add(hn::Add(g0, g2), g1), near);
  g[2 * step] = hn::Mul(hn::Sub(hn::Add(g0, g2), g1), near);
  g[(kPatch + 1) * step] = g2;
  if constexpr (kPatch == 4) {
    const V even = hn::MulAdd(splat(4), g2, g0);
    g[0] = hn::Mul(g0, splat(0.25F));
    g[3 * step] = hn::Mul(hn::MulAdd(splat(2), g1, even), splat(1.0F / 24));
    g[4 * step] = hn::Mul(hn::NegMulAdd(splat(2), g1, even), splat(1.0F / 24));
  }
}

/// Squares that are transformed and multiplied together.
struct Batch {
  const Winograd& conv;
  int64_t first;
  int64_t count;
  float* inputs;         // point x square x channel
  float* products;       // point x square x filter
  int64_t input_stride;  // Between points.
  int64_t product_stride;
  int64_t first_filter = 0;  // Of its group.
};

// Code of no target calls these too, so they are not forced inline.
inline int64_t squares_across(const Winograd& conv) {
  return ceil_div(conv.window.x.out, conv.patch);
}
inline int64_t squares_down(const Winograd& conv) {
  return ceil_div(conv.window.y.out, conv.patch);
}
inline int64_t points_of(const Winograd& conv) { return (conv.patch + 2) * (conv.patch + 2); }
inline int64_t all_squares(const Winograd& conv) {
  return conv.window.batch * squares_down(conv) * squares_across(conv);
}

/// An extra cache line keeps the points out of each other's cache sets.
inline int64_t point_stride(int64_t squares, int64_t width) {
  return squares * round_up(width, 16) + 16;
}

inline int64_t batch_floats(const Winograd& conv, int64_t squares) {
  return points_of(conv) *
         (point_stride(squares, conv.window.channels) + point_stride(squares, conv.filters));
}

HWY_INLINE Place place_of(const Winograd& conv, int64_t square) {
  const int64_t line = square / squares_across(conv);
  return {line / squares_down(conv), line % squares_down(conv) * conv.patch,
          square % squares_across(conv) * conv.patch};
}

template <int kPatch>
Doubts scatter_square(const Batch& batch, int64_t square, const float* in) {
  constexpr int64_t kSide = kPatch + 2;
  constexpr int64_t kMiddle = kPatch / 2;  // Every window holds one of the middle pixels.
  const Window& w = batch.conv.window;
  const Place place = place_of(batch.conv, batch.first + square);
  const int64_t pitch = batch.conv.in_pitch();
  const float* pixels[kSide * kSide];
  for (int64_t i = 0; i < kSide * kSide; ++i) {
    const int64_t y = place.y + i / kSide - w.y.padding;
    const int64_t x = place.x + i % kSide - w.x.padding;
    const bool inside = y >= 0 && y < w.y.in && x >= 0 && x < w.x.in;
    pixels[i] = inside ? in + ((place.image * w.y.in + y) * w.x.in + x) * pitch : nullptr;
  }
  float* to = batch.inputs + square * round_up(w.channels, 16);
  const int64_t stride = batch.input_stride;
  V energy = zero();
  V middles[kMiddle * kMiddle];
  for (V& middle : middles) middle = zero();
  for_vectors(w.channels, [&](int64_t c, int64_t n) __attribute__((always_inline)) HWY_ATTR {
    V d[kSide * kSide];
#pragma GCC unroll 6
    for (int64_t y = 0; y < kSide; ++y) {
      V line = zero();
#pragma GCC unroll 6
      for (int64_t x = 0; x < kSide; ++x) {
        const int64_t i = y * kSide + x;
        d[i] = pixels[i] != nullptr ? load(pixels[i] + c, n) : zero();
        const bool is_middle = y / kMiddle == 1 && x / kMiddle == 1;
        V& sum = is_middle ? middles[y % kMiddle * kMiddle + x % kMiddle] : line;
        sum = hn::MulAdd(d[i], d[i], sum);
      }
      energy = hn::Add(energy, line);
      transform_input<kPatch>(d + y * kSide, 1);
    }
#pragma GCC unroll 6
    for (int64_t x = 0; x < kSide; ++x) {
      transform_input<kPatch>(d + x, kSide);
#pragma GCC unroll 6
      for (int64_t y = 0; y < kSide; ++y)
        store(d[y * kSide + x], to + (y * kSide + x) * stride + c);
    }
  });
  float total = sum_of(energy);
  float least = kInfinity;
  for (const V& middle : middles) {
    const float own = sum_of(middle);
    total += own;
    least = std::min(least, own);
  }
  return HWY_LIKELY(is_clear(least, total)) ? Doubts() : doubts_about(batch.conv, place, pixels);
}

}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
