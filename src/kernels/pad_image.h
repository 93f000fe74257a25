#pragma once

#include "kernels/window.h"

namespace strop::kernels {

/// Images with any strides and of any real type.
struct StridedImages {
  Matrix line;  ///< The first: pixels by channels.
  int64_t line_stride;
  int64_t image_stride;
};

/// The same windows, on images that contain their padding.
Window with_padding_inside(Window window);

/// Copies the images that `window` slides over, with zeros for their padding.
void pad_images(const Window& window, const StridedImages& in, Reals out, const Team& team);

}  // namespace strop::kernels
