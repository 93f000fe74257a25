#pragma once

#include <cstdint>

#include "base/layout.h"
#include "kernels/finish.h"
#include "kernels/window.h"

// Activations in bytes, between convolutions in int8.
namespace strop::kernels {

/// Of one image. An element is (byte - zero) * step / its channel's factor.
struct ByteScale {
  float step;  ///< NaN if the image is not finite.
  float zero;
  /// The bits of how many steps its elements reach above and below zero.
  uint32_t above = 0;
  uint32_t below = 0;

  /// A scale that fits, if this one has cut an element off or has left most of a byte unused.
  std::optional<ByteScale> corrected() const;
};

/// A pixel's bytes are filled up to whole words.
constexpr int64_t pixel_bytes(int64_t channels) { return round_up(channels, 4); }

/// Contiguous, with the channels innermost.
struct ByteImages {
  uint8_t* data = nullptr;
  ByteScale* scales = nullptr;
  const float* factors = nullptr;
};

/// What becomes of the sums of a layer in int8.
struct ByteFinish {
  Finish finish;
  ByteImages residual;  ///< Optional, in the place of the other's.
  float* floats = nullptr;
  /// If there are no `floats`. The scale of each image is the `guess` unless that proves wrong, in
  /// which case the layer runs again for that image. So nothing is ever clipped.
  ByteImages bytes;
  ByteScale guess;
};

/// Has `layer(first, count)` compute images, again for those whose scale it had to correct.
void write_images(const ByteFinish& out, int64_t batch, FunctionRef<void(int64_t, int64_t)> layer);

/// Turns `batch` x `pixels` x `channels` floats into bytes.
void to_bytes(const float* in, int64_t batch, int64_t pixels, int64_t channels,
              const ByteFinish& out, const Team& team);

/// The result has the scales of `in`. Every window has a pixel of the image.
void max_pool_bytes(const Window& window, const uint8_t* in, uint8_t* out, const Team& team);

int64_t depthwise_scratch_bytes(const Window& window);
/// As `depthwise`. Only the activations are bytes.
void depthwise_on_bytes(const Window& window, const ByteImages& in, const float* filters,
                        const ByteFinish& out, const Team& team);

}  // namespace strop::kernels
