// What batch norms and group norms sum over the pixels of each channel, which is a column.
#pragma once

#include "kernels/slabs.h"

namespace strop::kernels {

/// Each column's mean and biased variance. `partials` has two rows for each slab.
void column_moments(Slabs sizes, const float* x, float* partials, float* means, float* variances,
                    const Team& team);

/// Gives each slab a row with its sums of grad (x - mean), and then of grad.
void column_gradient_sums(Slabs sizes, const float* grad, const float* x, const float* means,
                          float* partials, const Team& team);

/// A group norm as (x - mean) * scale + shift, with three numbers for each channel of each image.
struct GroupAffine {
  int64_t images;
  Slabs sizes;  ///< Of one image.
  int64_t groups;
  double epsilon;
  bool has_planes;  ///< A channel's pixels are adjacent. Otherwise a pixel's channels are.

  int64_t workspace_floats() const {
    return has_planes ? 0 : images * sizes.count() * 2 * sizes.cols;
  }

  struct Results {
    float* means;
    float* scales;
    float* shifts;
  };
  /// The weight and the bias are optional.
  void run(const float* x, const float* weight, const float* bias, float* workspace, Results out,
           const Team& team) const;
};

}  // namespace strop::kernels
