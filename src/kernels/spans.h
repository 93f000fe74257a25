#pragma once

#include <cstdint>

#include "kernels/matrix.h"

namespace strop::kernels {

/// The positions from `begin` up to `end` of one sequence.
struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  bool is_empty() const { return begin >= end; }
  /// Grows to cover `other` too, and all that lies between.
  void cover(Span other);
  bool operator==(const Span&) const = default;
};

/// Where the live positions of a padded batch are, once they have been packed. With batch and
/// position taken as one index of rows, each sequence's span follows the last, from row 0 on.
///
/// The table has two numbers for each sequence: its first row, and its span's first position. Then
/// come the number of live rows, and the padded length.
struct Spans {
  const int64_t* table = nullptr;

  int64_t row(int64_t item) const { return table[2 * item]; }
  int64_t begin(int64_t item) const { return table[2 * item + 1]; }
  int64_t count(int64_t item) const { return row(item + 1) - row(item); }
};

/// The keys that can have any weight for these queries, under a `length` x `length` mask that is
/// added to their scores.
Span visible_keys(Matrix mask, int64_t length, bool causal, Span queries);

}  // namespace strop::kernels
