#pragma once

#include <optional>

#include "kernels/conv.h"

namespace strop::kernels {

/// A depthwise convolution with the one before it, the 1x1 one after it, or both, as in MobileNet.
/// Each thread takes a few lines at a time through all of them, so that what lies between them
/// stays in its cache.
struct ConvBlock {
  std::optional<Convolution> expand;
  Window depthwise;
  std::optional<Convolution> project;  ///< 1x1, with a stride of 1.

  struct Layer {
    const float* packed = nullptr;
    Finish finish;
  };

  /// Whether it is faster than the layers one after another.
  bool pays() const;
  int64_t scratch_bytes() const;
  /// `layers` are the three in their order; one that is left out is not read.
  void run(const float* in, const Layer (&layers)[3], float* out, const Team& team) const;

 private:
  class Band;
  int64_t step_lines() const;
  int64_t ring_lines() const;
  int64_t ring_floats() const;
};

}  // namespace strop::kernels
