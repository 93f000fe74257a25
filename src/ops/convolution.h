#pragma once

#include <string>

#include "base/layout.h"

namespace strop {

/// How a convolution is computed, which decides how its filters are packed.
struct ConvMethod {
  std::string name;       ///< "gemm", "depthwise", "winograd2", "winograd4" or "direct".
  int64_t packed_floats;  ///< Zero if the filters are read in place.

  /// `filters` has the sizes filter x channel x height x width. `pixels` is a typical number of
  /// pixels in the result; it affects only speed.
  static ConvMethod choose(const Dims& filters, const Dims& stride, const Dims& dilation,
                           const Dims& padding, int64_t groups, int64_t pixels);
  static ConvMethod named(const std::string& name, const Dims& filters, int64_t groups);
};

}  // namespace strop
