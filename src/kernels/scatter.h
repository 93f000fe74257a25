#pragma once

#include <cstdint>
#include <span>

#include "kernels/move.h"

namespace strop::kernels {

/// The reverse of `gather`. Of several elements for one place, the last stays.
void scatter(int64_t size, int64_t rows, int64_t cols, Block from, std::span<const Lookup> lookups,
             bool wrap, Block to);

enum class Combination : uint8_t { sum, product, max, min };

/// The same for float or int64_t, but each element is combined with the one that is there. Integers
/// wrap, and a NaN wins.
template <class T>
void scatter_reduce(Combination combination, int64_t rows, int64_t cols, Block from,
                    std::span<const Lookup> lookups, bool wrap, Block to);

/// Copies the first elements of `from` to where the booleans of `mask` are true, and returns how
/// many. Throws if that would take more than `available`.
int64_t masked_scatter(int64_t size, int64_t rows, int64_t cols, const std::byte* from,
                       int64_t available, Block mask, Block to);

}  // namespace strop::kernels
