#pragma once

#include <cstdint>

namespace strop::kernels {

/// The floor remainder by a positive number, by multiplying with its reciprocal.
class Modulus {
 public:
  /// Finding the reciprocal costs a division, which only pays when `many` remainders follow.
  Modulus(int64_t divisor, bool many)
      : divisor_(static_cast<uint64_t>(divisor)), reciprocal_(many ? ~uint64_t{0} / divisor_ : 0) {}

  int64_t of(int64_t value) const {
    // For a negative value, ~value is -value - 1, and the remainder runs backwards.
    const auto magnitude = static_cast<uint64_t>(value < 0 ? ~value : value);
    uint64_t rest = 0;
    if (reciprocal_ == 0) {
      rest = magnitude % divisor_;
    } else {
      // Below 2^63, the estimated quotient is short by at most one.
      rest = magnitude -
             static_cast<uint64_t>((__uint128_t{magnitude} * reciprocal_) >> 64U) * divisor_;
      if (rest >= divisor_) rest -= divisor_;
    }
    return static_cast<int64_t>(value < 0 ? divisor_ - 1 - rest : rest);
  }

 private:
  uint64_t divisor_;
  uint64_t reciprocal_;
};

}  // namespace strop::kernels
