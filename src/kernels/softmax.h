#pragma once

#include <cstdint>

#include "base/team.h"

namespace strop::kernels {

enum class Softmax : uint8_t {
  plain,
  logarithm,
  safe,  ///< A row of minus infinities gives zeros, not NaN.
};

void softmax(Softmax kind, const float* x, int64_t rows, int64_t cols, float* out,
             const Team& team);

/// From the gradient and the result of a softmax, or of a log-softmax, of contiguous rows.
void softmax_gradient(bool is_log, const float* grad, const float* y, int64_t rows, int64_t cols,
                      float* out, const Team& team);

/// The same for a log-softmax whose gradient is zero but for `values[row]` at `targets[row]`.
/// Throws on a target out of range.
void cross_entropy_gradient(const float* values, const int64_t* targets, const float* y,
                            int64_t rows, int64_t cols, float* out, const Team& team);

}  // namespace strop::kernels
