// References for the kernels that slide windows over images.
#pragma once

#include "kernels/finish.h"
#include "kernels/targets.h"
#include "kernels/window.h"

namespace strop::testing::windows {

using namespace kernels;
using I = int64_t;

inline Window window(I channels, I side, I size, I stride, I dilation, I padding) {
  const auto slide = [&](I in) {
    return Slide{in,       (in + 2 * padding - (size - 1) * dilation - 1) / stride + 1,
                 size,     stride,
                 dilation, padding};
  };
  return {2, channels, slide(side), slide(side + 1)};
}

/// Calls `visit(pixel, tap, first channel of the image there)` for each tap inside the image.
template <class Visit>
void for_taps(const Window& w, const Floats& in, const Visit& visit) {
  for (I pixel = 0; pixel < w.pixels(); ++pixel) {
    for (I tap = 0; tap < w.taps(); ++tap) {
      const I y = w.y.position(pixel / w.x.out % w.y.out, tap / w.x.size);
      const I x = w.x.position(pixel % w.x.out, tap % w.x.size);
      if (y < 0 || y >= w.y.in || x < 0 || x >= w.x.in) continue;
      visit(pixel, tap, &in[((pixel / w.x.out / w.y.out * w.y.in + y) * w.x.in + x) * w.channels]);
    }
  }
}

inline Floats image_for(const Window& w) {
  return random_floats(w.batch * w.y.in * w.x.in * w.channels);
}

/// The convolution plus one. `strides` are the weights': of a filter, a tap and a channel.
inline Doubles convolve(const Window& w, const Floats& in, const Floats& weights, I filters,
                        I groups, std::array<I, 3> strides) {
  Doubles out(w.pixels() * filters, 1);
  const I channels = w.channels / groups;
  for_taps(w, in, [&](I pixel, I tap, const float* x) {
    for (I f = 0; f < filters; ++f) {
      const float* own = x + f / (filters / groups) * channels;
      const float* filter = &weights[f * strides[0] + tap * strides[1]];
      const I step = strides[2];
      double sum = 0;
      for (I c = 0; c < channels; ++c) sum += double{own[c]} * filter[c * step];
      out[pixel * filters + f] += sum;
    }
  });
  return out;
}

/// An epilogue whose last step adds one, which shows that each result passes it exactly once.
class Steps {
 public:
  /// Each bit of `kind` asks for a step: bias, scale and shift, residual, clamp.
  Steps(I pixels, I filters, unsigned kind)
      : filters_(filters),
        vectors_(random_floats(3 * filters)),
        residual_(random_floats(pixels * filters)) {
    if ((kind & 1U) != 0) finish.bias = vectors_.data();
    if ((kind & 2U) != 0) finish.scale = &vectors_[filters];
    if ((kind & 2U) != 0) finish.shift = &vectors_[2 * filters];
    if ((kind & 4U) != 0) finish.residual = residual_.data();
    if ((kind & 8U) != 0) finish.low = -0.5F;
    if ((kind & 8U) != 0) finish.high = 1.5F;
    finish.rest.emplace(*this);
  }
  Steps(const Steps&) = delete;

  void operator()(const Rectangle& area, float* first, I stride) const {
    for (I i = 0; i < area.rows * area.cols; ++i)
      first[i / area.cols * stride + i % area.cols] += 1;
  }

  /// From what `convolve` gives.
  Doubles after(Doubles sums) const {
    const auto element = [](const float* from, I at, double otherwise) {
      return from != nullptr ? from[at] : otherwise;
    };
    for (I i = 0; i < std::ssize(sums); ++i) {
      const I c = i % filters_;
      const double x = (sums[i] - 1 + element(finish.bias, c, 0)) * element(finish.scale, c, 1) +
                       element(finish.shift, c, 0) + element(finish.residual, i, 0);
      sums[i] = std::clamp<double>(x, finish.low, finish.high) + (finish.rest ? 1 : 0);
    }
    return sums;
  }

  Finish finish;

 private:
  I filters_;
  Floats vectors_;
  Floats residual_;
};

}  // namespace strop::testing::windows
