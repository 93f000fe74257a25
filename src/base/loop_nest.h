#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "base/layout.h"
#include "base/team.h"

namespace strop {

/// The loops that visit several tensors of the same sizes together, with as few levels as their
/// strides allow. The innermost two levels form a *plane* of rows and columns.
class LoopNest {
 public:
  static constexpr size_t kMaxTensors = 16;
  using Offsets = std::array<int64_t, kMaxTensors>;

  /// Visits in the memory order of the first layout.
  explicit LoopNest(std::span<const Layout> layouts);

  int64_t rows() const { return levels_[levels_.size() - 2].size; }
  int64_t cols() const { return levels_.back().size; }
  int64_t row_stride(size_t tensor) const { return levels_[levels_.size() - 2].strides[tensor]; }
  int64_t col_stride(size_t tensor) const { return levels_.back().strides[tensor]; }

  /// Calls `visit(offsets, rows, cols)` on rectangles that cover every plane once, in parallel.
  /// `cycles` is the cost of one element.
  template <class Visit>
  void for_each(const Team& team, double cycles, const Visit& visit) const {
    // Long rows are cut up, so that one row can occupy several threads.
    constexpr int64_t kPiece = 4096;
    const int64_t pieces = ceil_div(cols(), kPiece);
    const int64_t width = std::min(cols(), kPiece);
    team.split(lines_ * pieces, cycles * static_cast<double>(width),
               [&](int64_t begin, int64_t end, const Team&) {
                 while (begin < end) {
                   const int64_t line = begin / pieces;
                   const int64_t col = begin % pieces * kPiece;
                   const int64_t count =
                       pieces > 1 ? 1 : std::min(end - begin, rows() - line % rows());
                   visit(locate(line, col), count, std::min(width, cols() - col));
                   begin += count;
                 }
               });
  }

 private:
  struct Level {
    int64_t size;
    Offsets strides;
  };

  Offsets locate(int64_t line, int64_t col) const;

  std::vector<Level> levels_;  // Outermost first; at least two.
  size_t tensors_;
  int64_t lines_ = 0;  // Rows in all planes together.
};

}  // namespace strop
