#pragma once

#include <vector>

#include "ops/chain.h"

namespace strop {

/// One right-hand side of `emit_products`, with its contiguous result.
struct Product {
  Tensor weight;  ///< depth x cols, with any strides.
  Tensor out;
  Epilogue epilogue;
};

inline constexpr size_t kMaxProducts = 8;

/// Multiplies `x`, whose last dimension is the depth, by each weight, in one kernel.
void emit_products(Planning& planning, const Tensor& x, const std::vector<Product>& products);

}  // namespace strop
