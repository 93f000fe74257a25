#pragma once

#include "kernels/reduce.h"
#include "ops/planning.h"

namespace strop {

/// A tensor made dense, in an order in which some of its dimensions lie together as one axis.
struct Along {
  /// Keeps the order that `tensor` already has if it can.
  Along(Planning& planning, const Tensor& tensor, const Dims& dims);

  /// Defines a result that lies in the same order, and is `length` long on the axis.
  Tensor result(Planning& planning, const Value* value, int64_t length) const;

  Tensor x;
  Dims dims;
  Dims order;
  kernels::Axis axis{1, 1, 1};
};

}  // namespace strop
