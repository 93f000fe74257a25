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

/// Folds every window of one row of the result: `step(total, value, offset of the tap's filter,
/// n)`.
template <class Step, class Finish>
HWY_INLINE void fold_row(const Window w, int64_t line, const float* in, float* out, float start,
                         const Step& step, const Finish& finish) {
  const int64_t oy = line % w.y.out;
  const Taps down(w.y, oy);
  const float* image = in + line / w.y.out * w.y.in * w.x.in * w.channels;
  for (int64_t ox = 0; ox < w.x.out; ++ox) {
    const Taps across(w.x, ox);
    float* to = out + (line * w.x.out + ox) * w.channels;
    const auto fold = [&](int64_t c, int64_t n,
                          auto count) __attribute__((always_inline)) HWY_ATTR {
      V totals[count.value];
      for (V& total : totals) total = splat(start);
      for (int64_t ky = down.begin; ky < down.end; ++ky) {
        for (int64_t kx = across.begin; kx < across.end; ++kx) {
          const float* from =
              image + (w.y.position(oy, ky) * w.x.in + w.x.position(ox, kx)) * w.channels + c;
          const int64_t tap = (ky * w.x.size + kx) * w.channels + c;
#pragma GCC unroll 4
          for (int64_t v = 0; v < count.value; ++v) {
            totals[v] = step(totals[v], load(from + v * kLanes, n), tap + v * kLanes, n);
          }
        }
      }
#pragma GCC unroll 4
      for (int64_t v = 0; v < count.value; ++v) {
        store(finish(totals[v], oy, ox, down, across), to + c + v * kLanes, n);
      }
    };
    int64_t c = 0;
    for (; c + 4 * kLanes <= w.channels; c += 4 * kLanes)
      fold(c, kLanes, std::integral_constant<int, 4>());
    for (; c + 2 * kLanes <= w.channels; c += 2 * kLanes)
      fold(c, kLanes, std::integral_constant<int, 2>());
    for (; c < w.channels; c += kLanes) fold(c, w.channels - c, std::integral_constant<int, 1>());
  }
}

void depthwise_row(const Window& w, int64_t line, const float* in, const float* filters,
                   float* out) {
  fold_row(
      w, line, in, out, 0,
      [=](V total, V x, int64_t tap, int64_t n)
          HWY_ATTR { return hn::MulAdd(x, load(filters + tap, n), total); },
      [](V total, int64_t, int64_t, Taps, Taps) HWY_ATTR { return total; });
}

void max_row(const Window& w, int64_t line, const float* in, float* out) {
  fold_row(
      w, line, in, out, -kInfinity,
      [](V total, V x, int64_t, int64_t) HWY_ATTR { return maximum(total, x); },
      [](V total, int64_t, int64_t, Taps, Taps) HWY_ATTR { return total; });
}

void average_row(const Window& w, bool count_padding, int64_t line, const float* in, float* out) {
  fold_row(
      w, line, in, out, 0,
      [](V total, V x, int64_t, int64_t) HWY_ATTR { return hn::Add(total, x); },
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

HWY_EXPORT(depthwise_row);
HWY_EXPORT(max_row);
HWY_EXPORT(average_row);

void depthwise(const Window& window, const float* in, const float* filters, float* out,
               Finished finished, const Team& team) {
  window.for_lines(window.y.out, team, [&](int64_t line) {
    HWY_DYNAMIC_DISPATCH(depthwise_row)(window, line, in, filters, out);
    finished({line * window.x.out, window.x.out, 0, window.channels});
  });
}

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
