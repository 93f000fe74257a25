#pragma once

#include "kernels/reduce.h"

namespace strop::kernels {

/// The `k` largest or smallest elements of each line along the axis. NaN is the largest number.
struct TopK {
  Axis axis;
  int64_t k;
  bool largest;
  bool sorted;

  int64_t scratch_bytes() const { return 16 * (axis.length + k); }
  /// The results are `outer` x `k` x `inner`.
  void run(const float* x, float* values, int64_t* positions, const Team& team) const;
  void run(const int64_t* x, int64_t* values, int64_t* positions, const Team& team) const;
};

/// The same, for all of each line. Unless it is `stable`, equal elements come as they do in torch.
struct Sort {
  Axis axis;
  bool descending;
  bool stable;

  int64_t scratch_bytes() const { return 16 * axis.length; }
  void run(const float* x, float* values, int64_t* positions, const Team& team) const;
  void run(const int64_t* x, int64_t* values, int64_t* positions, const Team& team) const;
};

}  // namespace strop::kernels
