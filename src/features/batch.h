#pragma once

#include <span>

#include "features/pipeline.h"

namespace strop::features {

/// Some rows of a feature. The values of a row are adjacent.
struct Rows {
  DType dtype;
  const std::byte* data;
  int64_t rows;
  int64_t width = 1;    ///< Values in a row, if it is dense.
  int64_t columns = 1;  ///< Its last size, if it has several dimensions.
  /// A list's, of which the first need not be 0: it marks where `data` starts.
  const int64_t* offsets = nullptr;

  int64_t count() const { return offsets != nullptr ? offsets[rows] - offsets[0] : rows * width; }
  int64_t start(int64_t row) const {
    return offsets != nullptr ? offsets[row] - offsets[0] : row * width;
  }
  int64_t length(int64_t row) const { return start(row + 1) - start(row); }
  template <class T>
  const T* as() const {
    return reinterpret_cast<const T*>(data);
  }
};

/// One input, as a caller gives it.
struct Feed : Rows {
  /// The strides must suit `has_rows`.
  static Feed dense(DType dtype, const std::byte* data, std::span<const int64_t> sizes,
                    std::span<const int64_t> strides);
  static Feed list(DType dtype, const std::byte* values, int64_t length, const int64_t* offsets,
                   int64_t offset_count);
  /// Whether only the first dimension, if any, leaves gaps.
  static bool has_rows(std::span<const int64_t> sizes, std::span<const int64_t> strides);

  int64_t row_stride = 0;
  int64_t total = 0;  ///< Of its values.
  bool is_list = false;
};

/// A table's contents, contiguous.
struct Contents {
  DType dtype;
  const std::byte* data;
  std::span<const int64_t> sizes;

  int64_t count() const { return product(sizes); }
};

/// All that one call reads.
struct Batch {
  const Pipeline& pipeline;
  std::span<const Feed> feeds;
  std::span<const Contents> tables;
};

/// Calls `visit(T{})` with the element type.
template <class Visit>
decltype(auto) with_type(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::f32: return visit(float{});
    case DType::f64: return visit(double{});
    case DType::i32: return visit(int32_t{});
    default:
      require(dtype == DType::i64, "found ", dtype, ", expected float32, float64, int32 or int64");
      return visit(int64_t{});
  }
}

/// Throws unless the offsets and the sizes of all that the chain reads are in order. Nothing that
/// runs afterwards checks them again.
void check_feeds(const Batch& batch, const Chain& chain);

/// Throws unless these contents suit the table. The order of a vocabulary, which may be huge, is
/// only checked if `thoroughly`.
void check_table(const Table& table, const Contents& contents, bool thoroughly);

}  // namespace strop::features
