#pragma once

#include "kernels/gemm.h"

// Products on the units that multiply pairs of bfloat16: AMX's tiles, AVX-512 BF16 and Arm's BF16.
namespace strop::kernels {

/// Whether there is such a unit, and it would be faster than float32's FMA for this product.
bool suits_pairs(Arithmetic arithmetic, int64_t rows, int64_t depth, int64_t cols);

/// Whether tiles would read these factors in place, and there is enough of them. They do that
/// faster than vectors widen them, for more than two rows.
bool streams_through_tiles(Arithmetic arithmetic, int64_t rows, int64_t depth,
                           std::span<const Factor> factors);

/// Zero if there is no such unit.
int64_t pair_gemm_scratch_bytes(int64_t rows, int64_t depth, int64_t cols);

/// As `gemm`, for a depth above 0. Unless the arithmetic is bfloat16's, a block that has numbers
/// too large or too small for the unit is left to float32's FMA.
void pair_gemm(Matrix a, int64_t rows, int64_t depth, std::span<const Factor> factors,
               FactorFinished finished, const Team& team, Arithmetic arithmetic);

/// The words that a row or a column of this depth takes, with the zeros that fill its last tile.
constexpr int64_t pair_words(int64_t depth) { return (depth + 31) / 32 * 16; }

/// Rounds `b` to bfloat16, for `Factor::packed`. Each 16 columns take 16 x `pair_words` words.
void pack_pairs(Matrix b, int64_t depth, int64_t cols, uint32_t* packed);

}  // namespace strop::kernels
