#pragma once

#include <cstdint>
#include <vector>

#include "base/team.h"
#include "kernels/finish.h"
#include "kernels/window.h"

namespace strop::kernels {

/// Floats that `pack_matrix` writes. The size is the same on every target; the order is not.
int64_t packed_floats(int64_t depth, int64_t cols);

/// Lays out a `depth` x `cols` matrix as the panels that the GEMM tile reads.
void pack_matrix(Matrix matrix, int64_t depth, int64_t cols, float* packed);

/// Words that `pack_pairs` writes for one group.
int64_t packed_pair_words(int64_t depth, int64_t cols);

/// A convolution as a matrix product whose rows are read straight from the image.
class Convolution {
 public:
  /// The image already contains its padding: the window's is zero.
  Convolution(const Window& window, int64_t filters, int64_t groups);

  /// `packed` holds one packed matrix for each group: (y tap, x tap, channel) x filter.
  void run(const float* in, const float* packed, float* out, const Finish& finish,
           const Team& team) const {
    run_first(window.pixels(), in, packed, out, finish, team);
  }
  /// The same for the first `pixels` alone.
  void run_first(int64_t pixels, const float* in, const float* packed, float* out,
                 const Finish& finish, const Team& team) const;
  /// The same for `count` pixels, on this thread. `out` is where the first of them goes, and `in`
  /// lacks the first `skipped` floats of the images.
  void run_pixels(int64_t first, int64_t count, const float* in, int64_t skipped,
                  const float* packed, float* out, const Finish& finish) const;

  /// The same on the unit for pairs, with what `pack_pairs` made of each group's matrix.
  void run_on_pairs(const BFloat16* in, const uint32_t* packed, float* out, Finished finished,
                    const Team& team) const;
  int64_t pair_scratch_bytes() const;

  /// Where the windows of `count` pixels start in the images.
  void locate(int64_t first, int64_t count, int64_t* starts) const;
  int64_t depth() const { return run_length * std::ssize(runs); }

  Window window;
  int64_t filters;
  int64_t groups;
  std::vector<int64_t> runs;  ///< Where a window's stretches of adjacent elements start.
  int64_t run_length;
};

}  // namespace strop::kernels
