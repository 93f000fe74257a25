#include "kernels/window.h"

#include "base/layout.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/window.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

template <int64_t kCount>
using Count = std::integral_constant<int64_t, kCount>;

/// Folds every window of one row of the result: `step(total, value)`.
template <class Step, class Finish>
HWY_INLINE void fold_row(const Window w, int64_t line, const float* in, float* out, float start,
                         const Step& step, const Finish& finish) {
  const int64_t oy = line % w.y.out;
  const Taps down(w.y, oy);
  const float* image = in + line / w.y.out * w.y.in * w.x.in * w.channels;
  const int64_t apart = w.x.stride * w.channels;
  const auto fold = [&](int64_t ox, Taps across, auto pixels, int64_t c, int64_t n,
                        auto vectors) __attribute__((always_inline)) HWY_ATTR {
    constexpr int64_t kCount = pixels.value * vectors.value;
    V totals[kCount];
#pragma GCC unroll 8
    for (V& total : totals) total = splat(start);
    for (int64_t ky = down.begin; ky < down.end; ++ky) {
      for (int64_t kx = across.begin; kx < across.end; ++kx) {
        const float* from =
            image + (w.y.position(oy, ky) * w.x.in + w.x.position(ox, kx)) * w.channels + c;
#pragma GCC unroll 8
        for (int64_t i = 0; i < kCount; ++i) {
          const int64_t at = i / pixels.value * kLanes;
          totals[i] = step(totals[i], load(from + i % pixels.value * apart + at, n));
        }
      }
    }
    float* to = out + (line * w.x.out + ox) * w.channels + c;
#pragma GCC unroll 8
    for (int64_t i = 0; i < kCount; ++i) {
      const int64_t pixel = i % pixels.value;
      store(finish(totals[i], oy, ox + pixel, down, across),
            to + pixel * w.channels + i / pixels.value * kLanes, n);
    }
  };
  const auto fold_channels = [&](int64_t ox, Taps across, auto pixels,
                                 auto vectors) __attribute__((always_inline)) HWY_ATTR {
    int64_t c = 0;
    for (; c + vectors.value * kLanes <= w.channels; c += vectors.value * kLanes)
      fold(ox, across, pixels, c, kLanes, vectors);
    for (; c < w.channels; c += kLanes) fold(ox, across, pixels, c, w.channels - c, Count<1>());
  };
  // Neighbours whose windows are whole are folded side by side.
  constexpr int64_t kShared = 4;
  for (int64_t ox = 0; ox < w.x.out;) {
    const Taps across(w.x, ox);
    const int64_t last = ox + kShared - 1;
    if (last < w.x.out && across.begin == 0 && w.x.position(last, w.x.size - 1) < w.x.in) {
      fold_channels(ox, across, Count<kShared>(), Count<2>());
      ox += kShared;
    } else {
      fold_channels(ox++, across, Count<1>(), Count<4>());
    }
  }
}

void max_row(const Window& w, int64_t line, const float* in, float* out) {
  fold_row(
      w, line, in, out, -kInfinity, [](V total, V x) HWY_ATTR { return maximum(total, x); },
      [](V total, int64_t, int64_t, Taps, Taps) HWY_ATTR { return total; });
}

void average_row(const Window& w, bool count_padding, int64_t line, const float* in, float* out) {
  fold_row(
      w, line, in, out, 0, [](V total, V x) HWY_ATTR { return hn::Add(total, x); },
      [&](V total, int64_t oy, int64_t ox, Taps down, Taps across) HWY_ATTR {
        return hn::Div(total, splat(static_cast<float>(down.averaged(w.y, oy, count_padding) *
                                                       across.averaged(w.x, ox, count_padding))));
      });
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(max_row);
HWY_EXPORT(average_row);

void max_pool(const Window& window, const float* in, float* out, const Team& team) {
  window.for_lines(window.y.out, team,
                   [&](int64_t line) { HWY_DYNAMIC_DISPATCH(max_row)(window, line, in, out); });
}

void average_pool(const Window& window, bool count_padding, const float* in, float* out,
                  const Team& team) {
  window.for_lines(window.y.out, team, [&](int64_t line) {
    HWY_DYNAMIC_DISPATCH(average_row)(window, count_padding, line, in, out);
  });
}

}  // namespace strop::kernels
#endif
