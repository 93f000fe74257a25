#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "kernels/matrix.h"

namespace strop::kernels {

/// A convolution's epilogue. The steps that most have are taken while its sums are in registers:
///
///     clamp((sum + bias) * scale + shift + residual, low, high)
///
/// Each is optional. The result is a contiguous matrix, with a row for each pixel.
struct Finish {
  const float* bias = nullptr;  ///< These three have a number for each column.
  const float* scale = nullptr;
  const float* shift = nullptr;
  const float* residual = nullptr;  ///< It lies as the result does.
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();

  /// Any further steps. It is given each part of the result once, while that is in the cache, and
  /// where its first element and its next row lie.
  std::optional<FunctionRef<void(const Rectangle&, float*, int64_t)>> rest;
};

}  // namespace strop::kernels
