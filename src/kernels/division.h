#pragma once

#include <cstdint>

#include "base/team.h"
#include "kernels/matrix.h"

namespace strop::kernels {

/// How a convolution's result is cut into tasks: into runs of *tiles* of pixels, by runs of
/// *panels* of filters.
class Division {
 public:
  struct Problem {
    int64_t tiles;
    int64_t panels;
    double image_bytes;
    double filter_bytes;
    double cycles;
  };

  Division(const Problem& problem, const Team& team);

  /// Calls `body(area, member)` in parallel, with areas that count tiles and panels.
  void run(const Team& team, FunctionRef<void(const Rectangle&, const Team&)> body) const;

 private:
  int64_t tiles_;
  int64_t panels_;
  int64_t members_;
  int64_t down_ = 1;  // A grid, whose cells are dealt to the members in order.
  int64_t across_ = 1;
  int64_t row_pieces_ = 1;  // A cell is several tasks.
  int64_t col_pieces_ = 1;
};

}  // namespace strop::kernels
