#pragma once

#include <cstdint>
#include <utility>

namespace strop::kernels {

/// The floor remainder by a positive number, by multiplying with its reciprocal.
class Modulus {
 public:
  explicit Modulus(int64_t divisor)
      : divisor_(static_cast<uint64_t>(divisor)), reciprocal_(~uint64_t{0} / divisor_) {}

  int64_t divisor() const { return static_cast<int64_t>(divisor_); }

  /// The quotient and the remainder of a value that is not negative.
  std::pair<int64_t, int64_t> divide(int64_t value) const {
    const auto magnitude = static_cast<uint64_t>(value);
    // Below 2^63, the estimate is short by at most one.
    const auto estimate = static_cast<uint64_t>((__uint128_t{magnitude} * reciprocal_) >> 64U);
    const uint64_t rest = magnitude - estimate * divisor_;
    return {estimate + uint64_t{rest >= divisor_}, rest >= divisor_ ? rest - divisor_ : rest};
  }

  int64_t of(int64_t value) const {
    // For a negative value, ~value is -value - 1, and the remainder runs backwards.
    const int64_t rest = divide(value < 0 ? ~value : value).second;
    return value < 0 ? divisor() - 1 - rest : rest;
  }

 private:
  uint64_t divisor_;
  uint64_t reciprocal_;
};

}  // namespace strop::kernels
