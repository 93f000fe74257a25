#pragma once

#include "kernels/finish.h"
#include "kernels/window.h"

namespace strop::kernels {

/// A convolution with one filter for each channel. `filters` is taps x channels.
void depthwise(const Window& window, const float* in, const float* filters, float* out,
               const Finish& finish, const Team& team);

/// One line of its result, counted through the batch, into `out`. Line y of that line's image is
/// line y % `ring` of `in`.
void depthwise_line(const Window& window, int64_t line, const float* in, int64_t ring,
                    const float* filters, float* out, const Finish& finish);

}  // namespace strop::kernels
