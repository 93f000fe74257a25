#pragma once

#include <cstdint>

#include "base/team.h"
#include "kernels/matrix.h"

namespace strop::kernels {

/// How a window slides along one side of an image.
struct Slide {
  int64_t in;
  int64_t out;
  int64_t size;
  int64_t stride;
  int64_t dilation;
  int64_t padding;  ///< Before the first element; what comes after follows from `out`.

  int64_t position(int64_t at, int64_t tap) const { return at * stride + tap * dilation - padding; }
  /// The length, padding included, that the windows cover.
  int64_t reach() const { return (out - 1) * stride + (size - 1) * dilation + 1; }
};

/// Images are contiguous, with the channels innermost. A result is reported as a matrix with a row
/// for each pixel.
struct Window {
  int64_t batch;
  int64_t channels;
  Slide y;
  Slide x;

  int64_t pixels() const { return batch * y.out * x.out; }
  int64_t taps() const { return y.size * x.size; }
};

/// One filter for each channel; `filters` is taps x channels.
void depthwise(const Window& window, const float* in, const float* filters, float* out,
               Finished finished, const Team& team);

void max_pool(const Window& window, const float* in, float* out, const Team& team);

/// `count_padding` counts the padding, up to `padding` past the end, among the averaged elements.
void average_pool(const Window& window, bool count_padding, const float* in, float* out,
                  const Team& team);

}  // namespace strop::kernels
