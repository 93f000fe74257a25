#pragma once

#include <algorithm>
#include "base/layout.h"
#include "base/team.h"

namespace strop::kernels {

/// Runs of rows, each of which gives a partial sum down the columns. They do not depend on the
/// number of threads, so neither does the rounding.
struct Slabs {
  int64_t rows;
  int64_t cols;

  /// Enough for many threads, and short enough for float32 to add up well.
  int64_t count() const {
    return std::max({ceil_div(rows, 256), std::min<int64_t>(rows / 16, 32), int64_t{1}});
  }
  int64_t start(int64_t slab) const { return rows * slab / count(); }

  /// Calls `body(slab, first row, end row)` for each; `cycles` is the cost of an element.
  template <class Body>
  void for_each(const Team& team, double cycles, const Body& body) const {
    team.split(count(), cycles * static_cast<double>(start(1) * cols),
               [&](int64_t begin, int64_t end, const Team&) {
                 for (int64_t slab = begin; slab < end; ++slab)
                   body(slab, start(slab), start(slab + 1));
               });
  }
};

}  // namespace strop::kernels
