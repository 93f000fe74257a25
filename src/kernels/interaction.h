#pragma once

#include <cstdint>

#include "base/team.h"
#include "kernels/matrix.h"

namespace strop::kernels {

/// For each item of a batch, the dot products of chosen pairs of its rows.
struct Interaction {
  int64_t batch;
  int64_t rows;
  int64_t depth;
  int64_t pairs;
  Matrix x;  ///< The first item. The elements of a row are adjacent.
  int64_t batch_stride;
  const int64_t* first;
  const int64_t* second;  ///< If null, `first` holds first * rows + second.
  bool wrap;              ///< Negative positions count from the end.
  float* out;             ///< batch x pairs

  double cycles_each() const;
  int64_t scratch_bytes() const;
};

/// Throws on a position out of range.
void interact(const Interaction& problem, const Team& team);

}  // namespace strop::kernels
