#pragma once

#include <string>

#include "base/layout.h"
#include "kernels/window.h"

namespace strop {

/// How a convolution is computed, which decides how its filters are packed.
struct ConvMethod {
  /// "gemm", "patches", "depthwise", "grouped", "winograd2", "winograd4" or "direct".
  std::string name;
  int64_t packed_floats;  ///< Zero if the filters are read in place.

  /// `filters` has the sizes filter x channel x height x width. `pixels` is a typical number of
  /// pixels in the result; it affects only speed. So does `repacks`: that the packed filters
  /// cannot be kept between calls.
  static ConvMethod choose(const Dims& filters, const Dims& stride, const Dims& dilation,
                           const Dims& padding, int64_t groups, int64_t pixels,
                           bool repacks = false);

  /// A 1x1 convolution of enough `pixels` is faster on a packed copy of float32 filters.
  ConvMethod for_kept_filters(const Dims& filters, int64_t pixels) const {
    return name == "gemm" && pixels >= 16 && filters[0] >= 8 ? named("direct", filters, 1) : *this;
  }

  /// Whether `kernels::depthwise` computes it.
  bool slides() const { return name == "depthwise" || name == "grouped"; }

  /// The side of a Winograd method's squares; 0 for other methods.
  int64_t patch() const { return name == "winograd2" ? 2 : name == "winograd4" ? 4 : 0; }

  /// Whether, in bfloat16, direct products on this processor's unit for pairs are the faster way.
  bool yields_to_pairs() const;

  /// Throws if the method cannot slide this window.
  void check(const kernels::Window& window) const;

  static ConvMethod named(const std::string& name, const Dims& filters, int64_t groups);
};

}  // namespace strop
