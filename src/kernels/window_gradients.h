#pragma once

#include "kernels/slabs.h"
#include "kernels/window.h"

namespace strop::kernels {

// `grad` has the sizes of the window's result, and `out` those of its image.

/// A maximum, and the place y * width + x in the image at which each was first found.
void max_pool_with_places(const Window& window, const float* in, float* out, int32_t* places,
                          const Team& team);
void max_pool_gradient(const Window& window, const float* grad, const int32_t* places, float* out,
                       const Team& team);
void average_pool_gradient(const Window& window, bool count_padding, const float* grad, float* out,
                           const Team& team);

/// `filters` is taps x channels.
void depthwise_image_gradient(const Window& window, const float* grad, const float* filters,
                              float* out, const Team& team);
/// Gives each of `depthwise_slabs` its share of the filters' gradient.
void depthwise_filter_gradient(const Window& window, const float* grad, const float* in,
                               float* partials, const Team& team);
inline Slabs depthwise_slabs(const Window& window) {
  return {window.pixels(), window.taps() * window.channels};
}

}  // namespace strop::kernels
