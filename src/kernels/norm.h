#pragma once

#include <cstdint>

#include "base/team.h"

namespace strop::kernels {

/// Layer norm, or RMS norm, of contiguous rows. Pointers marked optional may be null.
struct Norm {
  int64_t rows;
  int64_t cols;
  float epsilon;
  bool centre;  ///< Subtracts the mean.
  const float* x;
  const float* addend;  ///< Optional: added to `x` first.
  const float* weight;  ///< Optional.
  const float* bias;    ///< Optional.
  float* out;
  float* sum;  ///< Optional: receives `x + addend`.
  /// Optional, together: each row's mean, and the inverse of its deviation.
  float* means = nullptr;
  float* factors = nullptr;
};

void normalise(const Norm& norm, const Team& team);

}  // namespace strop::kernels
