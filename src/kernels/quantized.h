#pragma once

#include <cstdint>
#include <span>

#include "kernels/gemm.h"
#include "kernels/instructions.h"

// Copies of weights in 4, 8 or 16 bits, and products in 8. Copies are the same bytes on every
// target.
namespace strop::kernels {

enum class Precision : uint8_t {
  full,
  /// Weights have a scale for each column, and activations a scale and a zero for each row.
  int8,
  /// Both are rounded to bfloat16, for `gemm`.
  bf16,
  /// As int8, but each byte is a step times four bits, plus an offset. A column has a step and an
  /// offset for every 32 weights, which makes 4.5 bits in all.
  int4,
};

/// What the inputs of a layer have been seen to be like. Each is optional, and has a number for
/// each place in the depth.
struct Calibration {
  /// Inputs are multiplied by these, and weights divided, to even out the inputs' range.
  const float* input_factors = nullptr;
  /// How much the square of a divided weight's error counts.
  const float* importance = nullptr;
};

/// Deeper sums of products of bytes could overflow.
inline constexpr int64_t kMaxQuantizedDepth = 1 << 16;

/// The size of a copy, in words of four bytes. Stored programs fix it.
int64_t quantized_words(Precision precision, int64_t depth, int64_t cols);

int64_t int8_scratch_bytes(int64_t depth);
/// Needs the scratch of a product.
void pack_int8(Matrix weights, int64_t depth, int64_t cols, uint32_t* packed, const Team& team,
               const float* input_factors = nullptr);

int64_t pack_int4_scratch_bytes(int64_t depth);
void pack_int4(Matrix weights, int64_t depth, int64_t cols, uint32_t* packed, const Team& team,
               Calibration calibration);

struct Int8Factor {
  const uint32_t* packed;
  int64_t cols;
  float* out;  ///< Contiguous.
  bool is_int4 = false;
};

/// As `gemm`. The elements of a row of `a` are adjacent. A row that is not finite gives NaN.
void int8_gemm(Matrix a, int64_t rows, int64_t depth, std::span<const Int8Factor> factors,
               FactorFinished finished, const Team& team, const float* input_factors = nullptr);

/// The dot products of vectors that this processor has, for the SIMD target in use.
Instructions dot_instructions();

}  // namespace strop::kernels
