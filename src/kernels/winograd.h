#pragma once

#include <cstdint>

#include "base/team.h"
#include "kernels/matrix.h"
#include "kernels/window.h"

namespace strop::kernels {

/// A 3x3 convolution of stride 1 by Winograd's minimal filtering: squares of `patch` x `patch`
/// results (2 or 4) cost (patch + 2)^2 products a channel where the direct way costs 9 patch^2.
struct Winograd {
  Window window;
  int64_t filters;
  int64_t patch;

  static int64_t packed_floats(int64_t patch, int64_t channels, int64_t filters);
  /// `weights` is contiguous: filter x channel x 3 x 3.
  static void pack(int64_t patch, const float* weights, int64_t channels, int64_t filters,
                   float* packed, const Team& team);

  /// Floats that `run` needs in `workspace`.
  int64_t workspace_floats() const;
  int64_t scratch_bytes() const;

  /// The transforms would smear a NaN or an infinity over a whole square, so such squares are
  /// computed again from `weights`, the direct way.
  void run(const float* in, const float* packed, const float* weights, float* workspace, float* out,
           Finished finished, const Team& team) const;
};

}  // namespace strop::kernels
