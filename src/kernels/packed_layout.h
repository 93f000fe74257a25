#pragma once

#include "base/layout.h"

// How quantized weights lie. They come in groups of 64 columns, and a group in rows of a word for
// each column.
namespace strop::kernels::packed {

inline constexpr int64_t kColumns = 64;

/// In int8, there is a row for every four bytes of the depth; then one of the columns' scales, and
/// one of the sums of their bytes.
constexpr int64_t int8_group_words(int64_t depth) { return (ceil_div(depth, 4) + 2) * kColumns; }

/// In int4, every 64 of the depth are a *pair* of blocks. Its first row has a byte each for the
/// first block's step, in sixteenths, for its signed offset, and for the same of the second. Each
/// block then has four rows, with its first 16 weights in the low halves of the bytes. After the
/// pairs come int8's two rows, for the weights rounded to bytes, and their sums without rounding.
inline constexpr int64_t kBlock = 32;
inline constexpr int64_t kPairWords = 9 * kColumns;

constexpr int64_t pairs(int64_t depth) { return ceil_div(depth, 2 * kBlock); }
constexpr int64_t int4_group_words(int64_t depth) {
  return pairs(depth) * kPairWords + 3 * kColumns;
}

}  // namespace strop::kernels::packed
