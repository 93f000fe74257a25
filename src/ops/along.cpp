#include "ops/along.h"

#include <algorithm>

namespace strop {

Along::Along(Planning& planning, const Tensor& tensor, const Dims& dims)
    : dims(dims), order(tensor.order()) {
  for (const int64_t dim : dims) {
    require(dim >= 0 && dim < std::ssize(order), "there is no dimension ", dim, " in ",
            tensor.sizes);
  }
  const auto on_axis = [&](int64_t dim) { return std::ranges::count(dims, dim) > 0; };
  // Whatever lies between the axis's dimensions moves outside it.
  const auto last = std::find_if(order.rbegin(), order.rend(), [&](int64_t dim) {
                      return on_axis(dim) && tensor.sizes[dim] != 1;
                    }).base();
  const auto end = last == order.begin() ? order.end() : last;
  std::stable_partition(order.begin(), end, [&](int64_t dim) { return !on_axis(dim); });
  for (auto dim = order.begin(); dim != order.end(); ++dim) {
    (on_axis(*dim) ? axis.length : dim < end ? axis.outer : axis.inner) *= tensor.sizes[*dim];
  }
  x = planning.dense(tensor, order);
}

Tensor Along::result(Planning& planning, const Value* value, int64_t length) const {
  Dims sizes = x.sizes;
  for (const int64_t dim : dims) sizes[dim] = length;
  return planning.result(value, order).expect(value->dtype(), sizes);
}

}  // namespace strop
