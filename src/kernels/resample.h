#pragma once

#include <cstdint>
#include <vector>

#include "base/team.h"
#include "kernels/reduce.h"

namespace strop::kernels {

/// Each result is a weighted sum of some elements along an axis: interpolation, or adaptive
/// pooling.
struct Resampling {
  struct Tap {
    int64_t position;
    float weight;
  };
  std::vector<Tap> taps;
  std::vector<int64_t> starts{0};  ///< Result i sums taps [starts[i], starts[i + 1]).

  /// The one that takes its gradient back to the `length` elements.
  Resampling transposed(int64_t length) const;
  void run(Axis axis, const float* in, float* out, const Team& team) const;
};

}  // namespace strop::kernels
