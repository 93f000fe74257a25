#include "kernels/depthwise.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/depthwise.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/depthwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

void convolve_line(const Window& w, int64_t line, const float* in, int64_t ring,
                   const float* filters, float* out, const Finish& finish) {
  const auto read = [](const float* from, int64_t n) HWY_ATTR { return load(from, n); };
  const int64_t width = w.x.out;
  const int64_t channels = w.channels;
  slide_any(DepthwiseLine<float, decltype(read)>{w, line % w.y.out, in, ring, filters, read},
            [=, &finish](auto& sums, int64_t x, int64_t c, int64_t lanes)
                __attribute__((always_inline)) HWY_ATTR {
                  FloatTarget{finish,
                              channels,
                              out + x * channels + c,
                              {line * width + x, width - x, c, lanes}}(sums);
                });
  if (finish.rest) (*finish.rest)({line * width, width, 0, channels}, out, channels);
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(convolve_line);

void depthwise_line(const Window& window, int64_t line, const float* in, int64_t ring,
                    const float* filters, float* out, const Finish& finish) {
  HWY_DYNAMIC_DISPATCH(convolve_line)(window, line, in, ring, filters, out, finish);
}

void depthwise(const Window& w, const float* in, const float* filters, float* out,
               const Finish& finish, const Team& team) {
  w.for_lines(w.y.out, team, [&](int64_t line) {
    depthwise_line(w, line, in + line / w.y.out * w.y.in * w.x.in * w.channels, w.y.in, filters,
                   out + line * w.x.out * w.channels, finish);
  });
}

}  // namespace strop::kernels
#endif
