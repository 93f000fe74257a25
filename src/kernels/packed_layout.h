#pragma once

#include "base/layout.h"

// How quantized weights lie. They come in groups of 64 columns, and a group in rows of a word for
// each column. Files without originals hold these bytes, so they can never change.
namespace strop::kernels::packed {

inline constexpr int64_t kColumns = 64;

/// In int8, there is a row for every four bytes of the depth; then one of the columns' scales, and
/// one of the sums of their bytes.
constexpr int64_t int8_group_words(int64_t depth) { return (ceil_div(depth, 4) + 2) * kColumns; }

/// In int4, every 64 of the depth are a *pair* of blocks, which takes nine rows. The first has a
/// byte each for the first block's step, in sixteenths, for its signed offset, and for the same of
/// the second. Each block then has four rows, with its first 16 weights in the low halves of the
/// bytes.
///
/// Each of the nine has a *plane* for all the pairs of all the groups, so that they are read as
/// nine streams. After the planes, each group has a *tail*: int8's last two rows, for the weights
/// rounded to bytes, and their sums without rounding.
struct Int4Layout {
  static constexpr int64_t kBlock = 32;
  static constexpr int64_t kPlanes = 9;

  Int4Layout(int64_t depth, int64_t cols)
      : pairs(ceil_div(depth, 2 * kBlock)),
        groups(ceil_div(cols, kColumns)),
        // An odd number of rows keeps the planes out of each other's cache sets.
        plane((groups * pairs | 1) * kColumns) {}

  // In words.
  int64_t start(int64_t group) const { return group * pairs * kColumns; }
  int64_t tail(int64_t group) const { return kPlanes * plane + 3 * group * kColumns; }
  int64_t words() const { return tail(groups); }

  int64_t pairs;  ///< Of one group.
  int64_t groups;
  int64_t plane;
};

}  // namespace strop::kernels::packed
