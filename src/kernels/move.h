#pragma once

#include <cstdint>
#include <span>

#include "base/error.h"
#include "kernels/map.h"
#include "kernels/matrix.h"

namespace strop::kernels {

/// Copies elements of `size` bytes (1, 2, 4 or 8), bit for bit.
void copy(int64_t size, int64_t rows, int64_t cols, Block from, Block to);

/// Copies `count` words of 4 bytes past the caches, which saves reading the lines that it
/// overwrites. Other threads may only look after `finish_streaming`.
void stream_words(const std::byte* from, int64_t count, std::byte* to);
void finish_streaming();

/// Positions along one dimension of a gather's source.
struct Lookup {
  Block positions;  ///< int64
  int64_t limit;
  int64_t stride;  ///< Of that dimension.

  /// In elements. Throws if the position is out of range.
  [[gnu::always_inline]] int64_t displacement(int64_t row, int64_t col, bool wrap) const {
    const int64_t given = static_cast<const int64_t*>(
        positions.data)[row * positions.row_stride + col * positions.col_stride];
    const int64_t position = wrap && given < 0 ? given + limit : given;
    if (static_cast<uint64_t>(position) >= static_cast<uint64_t>(limit)) [[unlikely]] {
      fail("index ", int64_t{given}, " is out of range for a dimension of size ", int64_t{limit});
    }
    return position * stride;
  }
};

/// to[r][c] = from[r][c], displaced by each lookup's position at [r][c]. With `wrap`, negative
/// positions count from the end. Throws on a position out of range, without reading there.
void gather(int64_t size, int64_t rows, int64_t cols, Block from, std::span<const Lookup> lookups,
            bool wrap, Block to);

/// Converts just the elements that `gather` would read, to the same places in `to`. One side is in
/// float32, and the other in half precision.
void convert_at(int64_t rows, int64_t cols, Matrix from, std::span<const Lookup> lookups, bool wrap,
                Reals to);

}  // namespace strop::kernels
