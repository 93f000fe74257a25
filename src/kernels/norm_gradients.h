#pragma once

#include "kernels/matrix.h"
#include "kernels/slabs.h"

namespace strop::kernels {

/// The gradients of a layer norm of contiguous rows.
struct NormGradient {
  Slabs sizes;
  const float* grad;
  Reals x;
  const float* means;
  const float* factors;
  const float* weight;  ///< Optional.
  float* out;
  /// A row for each slab, with its shares of the weight's gradient and then of the bias's.
  float* partials;
};

void norm_gradient(const NormGradient& problem, const Team& team);

}  // namespace strop::kernels
