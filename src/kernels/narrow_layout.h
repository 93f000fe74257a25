#pragma once

#include <bit>

#include "base/layout.h"
#include "kernels/narrow.h"

namespace strop::kernels {

/// Packed weights are groups of 64 columns. A group has a row of words for every four bytes, or two
/// bfloat16, of the depth; then a row of the columns' scales, and one of the sums of their bytes.
struct NarrowLayout {
  static constexpr int64_t kGroup = 64;

  NarrowLayout(Precision precision, int64_t depth)
      : words(ceil_div(depth, precision == Precision::int8 ? 4 : 2)) {}
  int64_t group_words() const { return (words + 2) * kGroup; }

  int64_t words;  ///< In a column.
};

/// To the nearest, with ties to even.
[[gnu::always_inline]] inline uint16_t to_bf16(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return static_cast<uint16_t>(is_nan ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16U) & 1U)) >> 16U);
}

}  // namespace strop::kernels
