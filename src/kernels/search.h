#pragma once

#include <cstdint>
#include <span>

namespace strop::kernels {

/// The number i of sorted `borders` below each value, or i + 1 where the value equals both border i
/// and the next. NaN gives 0. T is float, double, int64_t or long double.
template <class T>
void bucketize(const T* x, int64_t count, std::span<const T> borders, int32_t* out);

/// For each id, the number of `sorted` ids below it.
void rank_ids(const int64_t* ids, int64_t count, std::span<const int64_t> sorted, int64_t* out);

}  // namespace strop::kernels
