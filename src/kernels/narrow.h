#pragma once

#include <cstdint>
#include <span>

#include "base/team.h"
#include "kernels/matrix.h"

// Products with weights of 8 or 16 bits. Packed weights are the same bytes on every target.
namespace strop::kernels {

enum class Precision : uint8_t {
  full,
  /// Weights have a scale for each column, and activations a scale and a zero for each row.
  int8,
  /// Both are rounded to bfloat16.
  bf16,
};

/// Deeper sums of products of bytes could overflow.
inline constexpr int64_t kMaxNarrowDepth = 1 << 16;

/// In words of four bytes.
int64_t narrow_words(Precision precision, int64_t depth, int64_t cols);
/// Needs the scratch of a product.
void pack_narrow(Precision precision, Matrix weights, int64_t depth, int64_t cols, uint32_t* packed,
                 const Team& team);

struct NarrowFactor {
  const uint32_t* packed;
  int64_t cols;
  float* out;  ///< Contiguous.
};

int64_t narrow_scratch_bytes(int64_t depth);

/// As `gemm`. The elements of a row of `a` are adjacent. In int8, a row that is not finite gives
/// NaN.
void narrow_gemm(Precision precision, Matrix a, int64_t rows, int64_t depth,
                 std::span<const NarrowFactor> factors,
                 FunctionRef<void(size_t, const Rectangle&)> finished, const Team& team);

/// For tests: makes the products do without the processor's dot-product instructions.
void allow_dot_instructions(bool allowed);

}  // namespace strop::kernels
