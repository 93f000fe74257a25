#pragma once

#include <cstdint>

#include "base/function_ref.h"

namespace strop::kernels {

/// Floats addressed by row and column. The sizes travel separately.
struct Matrix {
  const float* data;
  int64_t row_stride;
  int64_t col_stride;

  const float* at(int64_t row, int64_t col) const {
    return data + row * row_stride + col * col_stride;
  }
  Matrix from(int64_t row, int64_t col) const { return {at(row, col), row_stride, col_stride}; }
  Matrix transposed() const { return {data, col_stride, row_stride}; }
};

struct Rectangle {
  int64_t row;
  int64_t rows;
  int64_t col;
  int64_t cols;
};

/// Told, on the thread that wrote it and while it is still in cache, that a part of a kernel's
/// result is complete. Each element is reported once. Epilogues hang on this.
using Finished = FunctionRef<void(const Rectangle&)>;

}  // namespace strop::kernels
