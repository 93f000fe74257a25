#pragma once

#include <cstdint>

#include "base/team.h"
#include "kernels/finish.h"
#include "kernels/window.h"

namespace strop::kernels {

/// 3x3 filters, each of whose nine taps for a channel are adjacent.
struct SmallFilters {
  Reals data;
  int64_t filter_stride;
  int64_t channel_stride;
  bool is_flipped = false;  ///< The taps are read from the last to the first.

  Reals taps(int64_t filter, int64_t channel) const {
    return data + (filter * filter_stride + channel * channel_stride);
  }
  SmallFilters from(int64_t filter) const {
    return {taps(filter, 0), filter_stride, channel_stride, is_flipped};
  }
  int64_t place(int64_t tap) const { return is_flipped ? 8 - tap : tap; }
};

/// A 3x3 convolution of stride 1 by Winograd's minimal filtering: squares of `patch` x `patch`
/// results (2 or 4) cost (patch + 2)^2 products a channel where the direct way costs 9 patch^2.
struct Winograd {
  Window window;  ///< Its channels, like the filters, are those of one group.
  int64_t filters;
  int64_t patch;
  int64_t groups = 1;

  /// Floats from one pixel to the next, of the image and of the result.
  int64_t in_pitch() const { return groups * window.channels; }
  int64_t out_pitch() const { return groups * filters; }

  /// These two are for one group. `run` takes those of all, one after another.
  static int64_t packed_floats(int64_t patch, int64_t channels, int64_t filters);
  /// The weights are float32.
  static void pack(int64_t patch, const SmallFilters& weights, int64_t channels, int64_t filters,
                   float* packed, const Team& team);

  /// Floats that `run` needs in `workspace`.
  int64_t workspace_floats() const;
  int64_t scratch_bytes() const;

  /// The transforms spread the rounding of a square's largest inputs over all its results. So
  /// results that this would spoil are computed from `weights`, the direct way: see
  /// winograd_direct.h.
  void run(const float* in, const float* packed, const SmallFilters& weights, float* workspace,
           float* out, const Finish& finish, const Team& team) const;

  int64_t gradient_workspace_floats() const;
  int64_t gradient_scratch_bytes() const;
  /// The gradient of one group of contiguous filters, by the transposes of the same transforms.
  /// Returns false, and leaves nothing of use, if `run` would doubt a square or the gradient is not
  /// finite.
  bool filter_gradient(const float* grad, const float* in, float* workspace, float* out,
                       const Team& team) const;
};

}  // namespace strop::kernels
