#pragma once

#include <vector>

#include "ops/arithmetic.h"
#include "ops/chain.h"
#include "ops/native/padding.h"
#include "ops/native/quantization.h"

namespace strop {

/// One right-hand side of `emit_products`.
struct Product {
  Tensor weight;      ///< depth x cols, with any strides.
  Epilogue epilogue;  ///< Of a contiguous result.
  Precision precision = Precision::full;
  Tensor packed;          ///< If it is not full, what `pack_weight` made of the weight.
  Address input_factors;  ///< Optional: those that it was packed with.
  Address row_sums;       ///< Optional: gets the sum of each row of `x`.
};

inline constexpr size_t kMaxProducts = 8;
/// So few rows are faster on nn.Linear's weights as they lie than on a copy that is packed in
/// panels.
inline constexpr int64_t kMostRowsInPlace = 12;

/// Multiplies `x`, whose last dimension is the depth, by each weight, in one kernel. All have
/// one precision, and the same input factors.
void emit_products(Planning& planning, const Tensor& x, std::vector<Product> products,
                   ArithmeticArgument arithmetic, const SpansArgument& spans = {});

}  // namespace strop
