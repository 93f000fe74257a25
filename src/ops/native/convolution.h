#pragma once

#include "kernels/window.h"
#include "ops/conv_method.h"
#include "ops/planning.h"

namespace strop {

/// The sizes of a `conv` node, checked.
struct ConvSizes {
  ConvSizes(const Planning& planning, const Node& conv);

  Dims filters;
  int64_t groups;
  ConvMethod method;
  Dims order;  ///< Of the result's dimensions.
  kernels::Window window;
};

/// The images that `window` slides over, dense with their channels innermost and their padding
/// inside, so that every window is read in the same way.
Tensor padded(Planning& planning, const Tensor& images, DType dtype, const kernels::Window& window);

}  // namespace strop
