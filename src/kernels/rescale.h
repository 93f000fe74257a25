#pragma once

#include <cstdint>

namespace strop::kernels {

/// A transform of numeric features, with its two parameters `a` and `b`.
enum class Rescaling : uint8_t {
  fill_missing,  ///< a where x is NaN.
  clamp,         ///< Between a and b.
  log,           ///< ln(x + a)
  logit,         ///< Of x clamped between a and b.
  normalise,     ///< (x - a) / b
  box_cox,       ///< With the exponent a and the shift b.
};

/// Applies it to `count` adjacent values. `each` gives every value parameters of its own; otherwise
/// all have the first. NaN stays NaN unless it is filled.
void rescale(Rescaling kind, const float* x, int64_t count, const float* a, const float* b,
             bool each, float* out);

}  // namespace strop::kernels
