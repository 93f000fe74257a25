#include "kernels/window_gradients.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/window_gradients.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

/// Calls `body(tap, place)` for each tap of a result's window that is inside its image.
template <class Body>
HWY_INLINE void for_taps(const Window& w, int64_t oy, int64_t ox, const Body& body) {
  const Taps down(w.y, oy);
  const Taps across(w.x, ox);
  for (int64_t ky = down.begin; ky < down.end; ++ky) {
    for (int64_t kx = across.begin; kx < across.end; ++kx)
      body(ky * w.x.size + kx, w.y.position(oy, ky) * w.x.in + w.x.position(ox, kx));
  }
}

HWY_INLINE V place_bits(int64_t place) {
  return hn::BitCast(Floats(), hn::Set(Ints(), static_cast<int32_t>(place)));
}

/// Places travel as the bits of floats.
void max_line(const Window& given, int64_t line, const float* in, float* out, float* places) {
  const Window w = given;
  const int64_t oy = line % w.y.out;
  const float* image = in + line / w.y.out * w.y.in * w.x.in * w.channels;
  for (int64_t ox = 0; ox < w.x.out; ++ox) {
    const int64_t at = (line * w.x.out + ox) * w.channels;
    const int64_t corner =
        w.y.position(oy, Taps(w.y, oy).begin) * w.x.in + w.x.position(ox, Taps(w.x, ox).begin);
    for_vectors(w.channels, [&](int64_t c, int64_t n) __attribute__((always_inline)) HWY_ATTR {
      V best = splat(-kInfinity);
      V where = place_bits(corner);
      for_taps(w, oy, ox, [&](int64_t, int64_t place) __attribute__((always_inline)) HWY_ATTR {
        const V x = load(image + place * w.channels + c, n);
        const auto wins = hn::Or(hn::Gt(x, best), hn::IsNaN(x));
        best = hn::IfThenElse(wins, x, best);
        where = hn::IfThenElse(wins, place_bits(place), where);
      });
      store(best, out + at + c, n);
      store(where, places + at + c, n);
    });
  }
}

struct Contact {
  int64_t oy, ox;
  int64_t result;  // The offset of that pixel.
  int64_t tap;
  int64_t place;
};

/// Sets one line of the image to the sum, over the windows that touch it, of `term(contact)(c, n)`.
template <class Term>
HWY_INLINE void spread_line(const Window w, int64_t line, float* out, const Term& term) {
  const int64_t y = line % w.y.in;
  float* row = out + line * w.x.in * w.channels;
  fill_floats(0, w.x.in * w.channels, row);
  for (int64_t ky = 0; ky < w.y.size; ++ky) {
    const int64_t shifted = y - w.y.position(0, ky);
    const int64_t oy = shifted / w.y.stride;
    if (shifted < 0 || shifted % w.y.stride != 0 || oy >= w.y.out) continue;
    const int64_t first_pixel = (line / w.y.in * w.y.out + oy) * w.x.out;
    for (int64_t ox = 0; ox < w.x.out; ++ox) {
      const Taps across(w.x, ox);
      for (int64_t kx = across.begin; kx < across.end; ++kx) {
        const int64_t x = w.x.position(ox, kx);
        float* to = row + x * w.channels;
        const auto part = term(
            Contact{oy, ox, (first_pixel + ox) * w.channels, ky * w.x.size + kx, y * w.x.in + x});
        for_vectors(w.channels, [=](int64_t c, int64_t n) __attribute__((always_inline)) HWY_ATTR {
          store(hn::Add(load(to + c, n), part(c, n)), to + c, n);
        });
      }
    }
  }
}

void spread_maxima(const Window& w, int64_t line, const float* grad, const float* places,
                   float* out) {
  spread_line(w, line, out, [=](const Contact& at) HWY_ATTR {
    return [=](int64_t c, int64_t n) HWY_ATTR {
      const auto won = hn::Eq(hn::BitCast(Ints(), load(places + at.result + c, n)),
                              hn::BitCast(Ints(), place_bits(at.place)));
      return hn::IfThenElseZero(hn::RebindMask(Floats(), won), load(grad + at.result + c, n));
    };
  });
}

void spread_averages(const Window& w, int64_t line, bool count_padding, const float* grad,
                     float* out) {
  spread_line(w, line, out, [&](const Contact& at) HWY_ATTR {
    const float share =
        1 / static_cast<float>(Taps(w.y, at.oy).averaged(w.y, at.oy, count_padding) *
                               Taps(w.x, at.ox).averaged(w.x, at.ox, count_padding));
    return [=](int64_t c, int64_t n)
               HWY_ATTR { return hn::Mul(load(grad + at.result + c, n), splat(share)); };
  });
}

void spread_products(const Window& w, int64_t line, const float* grad, const float* filters,
                     float* out) {
  spread_line(w, line, out, [&](const Contact& at) HWY_ATTR {
    return [from = grad + at.result, filter = filters + at.tap * w.channels](int64_t c, int64_t n)
               HWY_ATTR { return hn::Mul(load(from + c, n), load(filter + c, n)); };
  });
}

void correlate_pixels(const Window& given, int64_t begin, int64_t end, const float* grad,
                      const float* in, float* sums) {
  const Window w = given;
  fill_floats(0, w.taps() * w.channels, sums);
  for (int64_t pixel = begin; pixel < end; ++pixel) {
    const int64_t line = pixel / w.x.out;
    const float* image = in + line / w.y.out * w.y.in * w.x.in * w.channels;
    const float* g = grad + pixel * w.channels;
    for_taps(w, line % w.y.out, pixel % w.x.out, [&](int64_t tap, int64_t place) HWY_ATTR {
      const float* x = image + place * w.channels;
      float* to = sums + tap * w.channels;
      for_vectors(w.channels, [=](int64_t c, int64_t n) __attribute__((always_inline)) HWY_ATTR {
        store(hn::MulAdd(load(g + c, n), load(x + c, n), load(to + c, n)), to + c, n);
      });
    });
  }
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(max_line);
HWY_EXPORT(spread_maxima);
HWY_EXPORT(spread_averages);
HWY_EXPORT(spread_products);
HWY_EXPORT(correlate_pixels);

void max_pool_with_places(const Window& window, const float* in, float* out, int32_t* places,
                          const Team& team) {
  window.for_lines(window.y.out, team, [&](int64_t line) {
    HWY_DYNAMIC_DISPATCH(max_line)(window, line, in, out, reinterpret_cast<float*>(places));
  });
}

void max_pool_gradient(const Window& window, const float* grad, const int32_t* places, float* out,
                       const Team& team) {
  window.for_lines(window.y.in, team, [&](int64_t line) {
    HWY_DYNAMIC_DISPATCH(spread_maxima)(window, line, grad, reinterpret_cast<const float*>(places),
                                        out);
  });
}

void average_pool_gradient(const Window& window, bool count_padding, const float* grad, float* out,
                           const Team& team) {
  window.for_lines(window.y.in, team, [&](int64_t line) {
    HWY_DYNAMIC_DISPATCH(spread_averages)(window, line, count_padding, grad, out);
  });
}

void depthwise_image_gradient(const Window& window, const float* grad, const float* filters,
                              float* out, const Team& team) {
  window.for_lines(window.y.in, team, [&](int64_t line) {
    HWY_DYNAMIC_DISPATCH(spread_products)(window, line, grad, filters, out);
  });
}

void depthwise_filter_gradient(const Window& window, const float* grad, const float* in,
                               float* partials, const Team& team) {
  const Slabs slabs = depthwise_slabs(window);
  slabs.for_each(team, 0.25, [&](int64_t slab, int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(correlate_pixels)(window, begin, end, grad, in,
                                           partials + slab * slabs.cols);
  });
}

}  // namespace strop::kernels
#endif
