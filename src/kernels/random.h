#pragma once

#include <cstdint>

namespace strop::kernels {

/// What dropout multiplies each element by: 0, or 1 / (1 - rate).
///
/// A factor depends on the seed and the element's number alone. So it is the same on every target,
/// with any number of threads, and in the backward pass, which makes it again.
class Dropout {
 public:
  Dropout() = default;
  /// The rate is from 0 to 1.
  Dropout(int64_t seed, double rate);

  bool drops() const { return threshold > 0; }
  /// The factors of the elements from `first` on.
  void fill(int64_t first, int64_t count, float* out) const;

  uint64_t key = 0;
  uint32_t threshold = 0;  ///< An element is dropped if its 31 random bits are less.
  float scale = 1;
};

}  // namespace strop::kernels
