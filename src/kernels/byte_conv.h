#pragma once

#include "kernels/byte_images.h"
#include "kernels/conv.h"

namespace strop::kernels {

/// A convolution of one group, with its image and its filters in bytes.
class ByteConvolution {
 public:
  ByteConvolution(const Window& window, int64_t filters);

  /// Of the matrix that `pack_int8` is given: (y tap, x tap, byte of a pixel) x filter, with zeros
  /// where a pixel is filled up. Files fix that order.
  int64_t depth() const { return 4 * words.depth(); }
  int64_t workspace_bytes() const;
  int64_t scratch_bytes() const;

  /// The filters were packed with the factors of `in`.
  void run(const ByteImages& in, const uint32_t* packed, uint8_t* workspace, const ByteFinish& out,
           const Team& team) const;

  Window window;
  Convolution words;  ///< On the padded images, with each word as a channel.

 private:
  void pad(const ByteImages& in, uint8_t* out, const Team& team) const;
};

}  // namespace strop::kernels
