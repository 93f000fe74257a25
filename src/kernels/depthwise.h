#pragma once

#include "kernels/finish.h"
#include "kernels/window.h"

namespace strop::kernels {

inline constexpr int64_t kWidestGroup = 8;

/// A convolution with one filter for each channel. Each reads the `group` channels that it belongs
/// to: a power of two, too few to fill the vectors of a product. `filters` is group x taps x
/// channels.
void depthwise(const Window& window, const float* in, const float* filters, float* out,
               const Finish& finish, const Team& team, int64_t group = 1);

/// For groups of one: a line of its result, counted through the batch, into `out`. Line y of that
/// line's image is line y % `ring` of `in`.
void depthwise_line(const Window& window, int64_t line, const float* in, int64_t ring,
                    const float* filters, float* out, const Finish& finish);

}  // namespace strop::kernels
