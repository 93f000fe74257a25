#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace strop {

using Dims = std::vector<int64_t>;

/// Tensors with more dimensions than this are opaque to the engine.
inline constexpr size_t kMaxRank = 10;

/// No size, stride or count of elements is larger, so that arithmetic on a few cannot overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 40;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

/// The product of `sizes`. Throws on overflow.
int64_t product(std::span<const int64_t> sizes);

/// 0, 1, ..., rank - 1. An *order* lists dimensions from the outermost in memory to the innermost.
Dims natural_order(size_t rank);

/// Where a tensor's elements lie, relative to its first. Strides count elements.
struct Layout {
  Dims sizes;
  Dims strides;

  static Layout dense(const Dims& sizes, const Dims& order);
  static Layout contiguous(const Dims& sizes);

  size_t rank() const { return sizes.size(); }
  int64_t count() const { return product(sizes); }
  /// Elements from the first to just past the last.
  int64_t extent() const;
  /// The order in which the dimensions lie. Those that do not move in memory keep their place.
  Dims order() const;
  /// Whether the elements fill their extent, each once.
  bool is_dense() const;
  /// Whether `other` addresses the same elements. The stride of a dimension of size 1 is free.
  bool same_as(const Layout& other) const;

  Layout permuted(const Dims& dims) const;
  /// Throws if the sizes do not broadcast.
  Layout broadcast_to(const Dims& target) const;
  /// The same elements in row-major order under new sizes, if strides can express that.
  std::optional<Layout> reshaped(const Dims& target) const;
};

}  // namespace strop
