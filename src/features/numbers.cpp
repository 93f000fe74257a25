// The steps on numeric features.
#include <algorithm>
#include <cmath>

#include "features/block.h"
#include "kernels/rescale.h"
#include "kernels/search.h"

namespace strop::features {
namespace {

using kernels::Rescaling;

template <class T>
T saturated(long double bound) {
  if constexpr (std::is_floating_point_v<T>) return static_cast<T>(bound);
  return static_cast<T>(std::clamp<long double>(bound, std::numeric_limits<T>::lowest(),
                                                std::numeric_limits<T>::max()));
}

/// Whether all the numbers are exactly values of T, which is float or double.
template <class T>
bool fit_in(DType dtype, const std::byte* data, int64_t count) {
  return with_type(dtype, [&]<class From>(From /*type*/) {
    if (std::is_floating_point_v<From> && sizeof(From) <= sizeof(T)) return true;
    constexpr int64_t kLargest = int64_t{1} << std::numeric_limits<T>::digits;
    int misfits = 0;
    for (const From item : std::span(reinterpret_cast<const From*>(data), count)) {
      misfits |= static_cast<int>(std::is_integral_v<From>
                                      ? item < -kLargest || item > kLargest
                                      : static_cast<From>(static_cast<T>(item)) != item);
    }
    return misfits == 0;
  });
}

}  // namespace

Rows Block::limit(const Step& step, const Rows& x, std::byte* out) {
  const bool fills = step.kind == Kind::fill_missing;
  if (fills && is_integer(x.dtype)) return x;
  return with_type(x.dtype, [&]<class T>(T /*type*/) {
    const bool whole = std::is_integral_v<T>;
    const T low = saturated<T>(fills ? step.value : whole ? std::ceil(step.min) : step.min);
    const T high = saturated<T>(whole ? std::floor(step.max) : step.max);
    const int64_t count = x.count();
    const T* from = x.as<T>();
    T* to = take<T>(count, out);
    if constexpr (std::is_same_v<T, float>) {
      kernels::rescale(fills ? Rescaling::fill_missing : Rescaling::clamp, from, count, &low, &high,
                       false, to);
    } else if (fills) {
      for (int64_t i = 0; i < count; ++i) to[i] = std::isnan(from[i]) ? low : from[i];
    } else {
      for (int64_t i = 0; i < count; ++i) to[i] = std::min(std::max(from[i], low), high);
    }
    return with_values(x, x.dtype, to);
  });
}

template <class T>
T* Block::spread(const Step& step, size_t index, const Rows& x, int64_t count) {
  const Contents& table = batch_.tables[step.tables[index]];
  const int64_t given = table.count();
  require(given == 1 || given == x.columns, step.name, ": ",
          batch_.pipeline.tables[step.tables[index]].argument, " has ", given, " numbers for ",
          x.columns, " columns");
  const T* numbers = converted<T>(table.dtype, table.data, given);
  T* all = take<T>(std::max(count, given));
  std::copy_n(numbers, given, all);
  // A column that never varied is only centred.
  if (step.kind == Kind::normalise && index == 1) std::replace(all, all + given, T{0}, T{1});
  for (int64_t done = given; done < count; done *= 2)
    std::copy_n(all, std::min(done, count - done), all + done);
  return all;
}

Rows Block::rescale(const Step& step, const Rows& x, std::byte* out) {
  const int64_t count = x.count();
  auto* to = take<float>(count, out);
  if (step.kind == Kind::log || step.kind == Kind::logit) {
    const auto a = static_cast<float>(step.value);
    const float b = 1 - a;
    kernels::rescale(step.kind == Kind::log ? Rescaling::log : Rescaling::logit,
                     converted<float>(x), count, &a, &b, false, to);
  } else if (step.kind == Kind::normalise && x.dtype != DType::f32) {
    // Timestamps and the like have digits that float32 would lose before the mean is taken off.
    const auto* from = converted<double>(x);
    const auto* mean = spread<double>(step, 0, x, count);
    const auto* std = spread<double>(step, 1, x, count);
    for (int64_t i = 0; i < count; ++i) to[i] = static_cast<float>((from[i] - mean[i]) / std[i]);
  } else {
    const bool each = x.columns > 1;
    const auto* a = spread<float>(step, 0, x, each ? count : 1);
    const auto* b = spread<float>(step, 1, x, each ? count : 1);
    kernels::rescale(step.kind == Kind::normalise ? Rescaling::normalise : Rescaling::box_cox,
                     converted<float>(x), count, a, b, each, to);
  }
  return with_values(x, DType::f32, to);
}

template <class T>
void Block::bucketize_as(const Contents& borders, const Rows& x, int32_t* out) {
  const std::span all(converted<T>(borders.dtype, borders.data, borders.count()), borders.count());
  const T* from = converted<T>(x);
  const int64_t each = borders.sizes.back();
  if (each == std::ssize(all)) return kernels::bucketize(from, x.count(), all, out);
  const int64_t count = x.count() / x.columns;
  T* column = take<T>(count);
  auto* buckets = take<int32_t>(count);
  for (int64_t c = 0; c < x.columns; ++c) {
    for (int64_t i = 0; i < count; ++i) column[i] = from[i * x.columns + c];
    kernels::bucketize<T>(column, count, all.subspan(c * each, each), buckets);
    for (int64_t i = 0; i < count; ++i) out[i * x.columns + c] = buckets[i];
  }
}

Rows Block::bucketize(const Step& step, const Rows& x, std::byte* out) {
  const Contents& borders = batch_.tables[step.tables[0]];
  require(borders.sizes.size() == 1 || borders.sizes[0] == x.columns, "bucketize: borders has ",
          borders.sizes[0], " rows for ", x.columns, " columns");
  const bool rounds = batch_.pipeline.tables[step.tables[0]].is_written &&
                      is_floating(borders.dtype) && x.dtype == DType::f32;
  const auto exact_in = [&]<class T>(T /*type*/) {
    return fit_in<T>(x.dtype, x.data, x.count()) &&
           fit_in<T>(borders.dtype, borders.data, borders.count());
  };
  // The narrowest type in which every comparison is exact.
  auto* to = take<int32_t>(x.count(), out);
  if (is_integer(x.dtype) && is_integer(borders.dtype)) {
    bucketize_as<int64_t>(borders, x, to);
  } else if (rounds || exact_in(float{})) {
    bucketize_as<float>(borders, x, to);
  } else if (exact_in(double{})) {
    bucketize_as<double>(borders, x, to);
  } else {
    bucketize_as<long double>(borders, x, to);
  }
  return with_values(x, DType::i32, to);
}

}  // namespace strop::features
