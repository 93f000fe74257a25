#pragma once

#include <cstdint>

#include <algorithm>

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

/// The taps [begin, end) that fall inside the image.
struct Taps {
  int64_t begin;
  int64_t end;

  Taps(const Slide& slide, int64_t at) : begin(0), end(slide.size) {
    while (begin < end && slide.position(at, begin) < 0) ++begin;
    while (begin < end && slide.position(at, end - 1) >= slide.in) --end;
  }

  /// How many elements an average is of.
  int64_t averaged(const Slide& slide, int64_t at, bool count_padding) const {
    return count_padding ? std::min(slide.size, slide.in + slide.padding - slide.position(at, 0))
                         : end - begin;
  }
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

  /// Calls `body(line)`, in parallel, for each line of a batch of images of this height.
  template <class Body>
  void for_lines(int64_t height, const Team& team, const Body& body) const {
    const auto cycles = static_cast<double>(x.out * taps() * (16 + channels)) / 8;
    team.split(batch * height, cycles, [&](int64_t begin, int64_t end, const Team&) {
      for (int64_t line = begin; line < end; ++line) body(line);
    });
  }
};

void max_pool(const Window& window, const float* in, float* out, const Team& team);

/// `count_padding` counts the padding, up to `padding` past the end, among the averaged elements.
void average_pool(const Window& window, bool count_padding, const float* in, float* out,
                  const Team& team);

}  // namespace strop::kernels
