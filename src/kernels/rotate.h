#pragma once

#include "kernels/matrix.h"

namespace strop::kernels {

/// Rotary position embedding: out = x cos + [-x2, x1] sin, for the halves x1 and x2 of each row.
/// The elements of a row are adjacent.
void rotate(Matrix x, Matrix cos, Matrix sin, int64_t rows, int64_t cols, Matrix out);

}  // namespace strop::kernels
