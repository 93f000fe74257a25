#pragma once

#include <cstdint>
#include <vector>

#include "base/team.h"
#include "kernels/matrix.h"
#include "kernels/window.h"

namespace strop::kernels {

/// Floats that `pack_matrix` writes. The size is the same on every target; the order is not.
int64_t packed_floats(int64_t depth, int64_t cols);

/// Lays out a `depth` x `cols` matrix as the panels that the GEMM tile reads.
void pack_matrix(Matrix matrix, int64_t depth, int64_t cols, float* packed);

/// A convolution as a matrix product whose rows are read straight from the image.
class Convolution {
 public:
  /// The image already contains its padding: the window's is zero.
  Convolution(const Window& window, int64_t filters, int64_t groups);

  /// `packed` holds one packed matrix for each group: (y tap, x tap, channel) x filter.
  void run(const float* in, const float* packed, float* out, Finished finished,
           const Team& team) const;

  Window window;
  int64_t filters;
  int64_t groups;
  std::vector<int64_t> runs;  ///< Where a window's stretches of adjacent floats start.
  int64_t run_length;
};

}  // namespace strop::kernels
