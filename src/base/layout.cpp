#include "base/layout.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/error.h"

namespace strop {

int64_t product(std::span<const int64_t> sizes) {
  int64_t total = 1;
  for (const int64_t size : sizes) {
    require(!__builtin_mul_overflow(total, size, &total), "a tensor has too many elements");
  }
  return total;
}

Dims natural_order(size_t rank) {
  Dims order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Layout Layout::dense(const Dims& sizes, const Dims& order) {
  Layout layout{sizes, Dims(sizes.size())};
  int64_t stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    layout.strides[order[i]] = stride;
    require(!__builtin_mul_overflow(stride, std::max<int64_t>(sizes[order[i]], 1), &stride),
            "a tensor of sizes ", sizes, " has too many elements");
  }
  return layout;
}

Layout Layout::contiguous(const Dims& sizes) { return dense(sizes, natural_order(sizes.size())); }

int64_t Layout::extent() const {
  if (count() == 0) return 0;
  int64_t last = 0;
  for (size_t d = 0; d < rank(); ++d) {
    const int64_t reach = product(std::array{sizes[d] - 1, strides[d]});
    require(reach < INT64_MAX / 2 - last, "the strides ", strides, " reach too far");
    last += reach;
  }
  return last + 1;
}

Dims Layout::order() const {
  Dims order = natural_order(rank());
  const auto moves = [&](int64_t d) { return sizes[d] > 1 && strides[d] != 0; };
  for (size_t i = 0; i < rank(); ++i) {
    for (size_t j = i + 1; j < rank(); ++j) {
      if (moves(order[i]) && moves(order[j]) && strides[order[j]] > strides[order[i]]) {
        std::swap(order[i], order[j]);
      }
    }
  }
  return order;
}

bool Layout::is_dense() const { return same_as(dense(sizes, order())); }

bool Layout::same_as(const Layout& other) const {
  if (sizes != other.sizes) return false;
  if (count() == 0) return true;
  for (size_t d = 0; d < rank(); ++d) {
    if (sizes[d] > 1 && strides[d] != other.strides[d]) return false;
  }
  return true;
}

Layout Layout::permuted(const Dims& dims) const {
  const Dims all = natural_order(rank());
  require(std::is_permutation(dims.begin(), dims.end(), all.begin(), all.end()), dims,
          " is not an order of ", rank(), " dimensions");
  Layout result = *this;
  for (size_t d = 0; d < rank(); ++d) {
    result.sizes[d] = sizes[dims[d]];
    result.strides[d] = strides[dims[d]];
  }
  return result;
}

Layout Layout::broadcast_to(const Dims& target) const {
  require(rank() <= target.size(), "sizes ", sizes, " do not broadcast to ", target);
  Layout result{target, Dims(target.size(), 0)};
  const size_t lead = target.size() - rank();
  for (size_t d = 0; d < rank(); ++d) {
    if (sizes[d] == 1) continue;
    require(sizes[d] == target[lead + d], "sizes ", sizes, " do not broadcast to ", target);
    result.strides[lead + d] = strides[d];
  }
  return result;
}

std::optional<Layout> Layout::reshaped(const Dims& target) const {
  require(product(target) == count(), "sizes ", sizes, " cannot be reshaped to ", target);
  Layout result = contiguous(target);
  if (count() <= 1) return result;
  // Deal the target's dimensions, innermost first, from runs of evenly spaced source elements.
  size_t source = rank();
  int64_t left = 1;
  int64_t stride = 1;
  for (size_t d = target.size(); d-- > 0;) {
    while (left % target[d] != 0) {
      --source;
      if (sizes[source] == 1) continue;
      if (left == 1) {
        stride = strides[source];
      } else if (strides[source] != stride * left) {
        return std::nullopt;
      }
      left *= sizes[source];
    }
    result.strides[d] = stride;
    stride *= target[d];
    left /= target[d];
  }
  return result;
}

}  // namespace strop
