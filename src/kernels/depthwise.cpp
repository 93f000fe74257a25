#include "kernels/depthwise.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/depthwise.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/depthwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

struct OwnChannel {
  static constexpr int64_t parts = 1;  // NOLINT(readability-identifier-naming)

  HWY_INLINE OwnChannel part(int64_t /*index*/) const { return *this; }
  HWY_INLINE V operator()(const float* pixel, int64_t c, int64_t n) const {
    return load(pixel + c, n);
  }
};

/// A vector holds whole groups, and each lane takes one channel of its own.
struct ShuffledGroups {
  int64_t parts;

  HWY_INLINE auto part(int64_t index) const {
    const auto firsts = hn::And(hn::Iota(Ints(), 0), hn::Set(Ints(), static_cast<int>(-parts)));
    const auto lanes = hn::Add(firsts, hn::Set(Ints(), static_cast<int>(index)));
    return [lanes](const float* pixel, int64_t c, int64_t n) HWY_ATTR {
      return hn::TableLookupLanes(load(pixel + c, n), hn::IndicesFromVec(Floats(), lanes));
    };
  }
};

/// A vector lies within a group.
struct SpreadGroups {
  int64_t parts;

  HWY_INLINE auto part(int64_t index) const {
    return [index, mask = -parts](const float* pixel, int64_t c, int64_t)
               HWY_ATTR { return splat(pixel[(c & mask) + index]); };
  }
};

void convolve_line(const Window& w, int64_t group, int64_t line, const float* in, int64_t ring,
                   const float* filters, float* out, const Finish& finish) {
  const int64_t width = w.x.out;
  const int64_t channels = w.channels;
  const auto put = [=, &finish](auto& sums, int64_t x, int64_t c,
                                int64_t lanes) __attribute__((always_inline)) HWY_ATTR {
    FloatTarget{
        finish, channels, out + x * channels + c, {line * width + x, width - x, c, lanes}}(sums);
  };
  const auto by = [&]<class Read>(Read read) {
    return DepthwiseLine<float, Read>{w, line % w.y.out, in, ring, filters, read};
  };
  if (group == 1) {
    slide_any(by(OwnChannel()), put);
  } else if (group < kLanes) {
    if constexpr (kLanes > 2) slide_any<false>(by(ShuffledGroups{group}), put);
  } else {
    if constexpr (kLanes <= kWidestGroup) slide_any<false>(by(SpreadGroups{group}), put);
  }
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
  HWY_DYNAMIC_DISPATCH(convolve_line)(window, 1, line, in, ring, filters, out, finish);
}

void depthwise(const Window& w, const float* in, const float* filters, float* out,
               const Finish& finish, const Team& team, int64_t group) {
  w.for_lines(w.y.out, team, [&](int64_t line) {
    HWY_DYNAMIC_DISPATCH(convolve_line)(w, group, line,
                                        in + line / w.y.out * w.y.in * w.x.in * w.channels, w.y.in,
                                        filters, out + line * w.x.out * w.channels, finish);
  });
}

}  // namespace strop::kernels
#endif
