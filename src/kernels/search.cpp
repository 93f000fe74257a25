#include "kernels/search.h"

#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/search.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

/// Calls `found(i, the number of sorted values below x[i])`. Many searches halve their ranges in
/// step, without branching, so that their loads overlap. The last two vectors are compared at once.
template <class T, class Found>
HWY_INLINE void search(const T* x, int64_t count, std::span<const T> sorted, const Found& found) {
  constexpr int64_t kTogether = 8;
  constexpr bool kVectors = !std::is_same_v<T, long double>;
  constexpr int64_t kWindow = std::max<int64_t>(2 * kLanes * 4 / sizeof(T), 2);
  const int64_t size = std::ssize(sorted);
  const int64_t window = kVectors && size >= kWindow ? kWindow : 1;
  for (int64_t at = 0; at < count; at += kTogether) {
    T values[kTogether];
    const T* begin[kTogether];
#pragma GCC unroll 8
    for (int64_t k = 0; k < kTogether; ++k) {
      values[k] = x[std::min(at + k, count - 1)];
      begin[k] = sorted.data();
    }
    for (int64_t left = size; left > window; left -= left / 2) {
      const int64_t half = left / 2;
#pragma GCC unroll 8
      for (int64_t k = 0; k < kTogether; ++k) {
        begin[k] += half & -static_cast<int64_t>(begin[k][half - 1] < values[k]);
        asm("" : "+r"(begin[k]));  // Gathers would be slower.
      }
    }
#pragma GCC unroll 8
    for (int64_t k = 0; k < kTogether; ++k) {
      if (at + k >= count) break;
      const T* last = std::min(begin[k], sorted.data() + size - window);
      int64_t below = last - sorted.data();
      if (window == 1) {
        below += static_cast<int64_t>(*last < values[k]);
      } else if constexpr (kVectors) {
        const hn::ScalableTag<T> tag;
        for (const T* half : {last, last + kWindow / 2})
          below += hn::CountTrue(tag, hn::Lt(hn::LoadU(tag, half), hn::Set(tag, values[k])));
      }
      found(at + k, below);
    }
  }
}

template <class T>
HWY_INLINE void find_buckets(const T* x, int64_t count, std::span<const T> borders, int32_t* out) {
  search(x, count, borders, [=](int64_t i, int64_t below) HWY_ATTR {
    const bool repeats = below + 1 < std::ssize(borders) && borders[below + 1] == x[i];
    out[i] = static_cast<int32_t>(HWY_UNLIKELY(repeats) ? below + 1 : below);
  });
}

void bucketize_floats(const float* x, int64_t count, std::span<const float> borders, int32_t* out) {
  if (std::ssize(borders) > 4 * kLanes) return find_buckets(x, count, borders, out);
  // With few borders, each meets a whole vector of values.
  for_vectors(count, [&](int64_t i, int64_t n) HWY_ATTR {
    const V value = load(x + i, n);
    V below = zero();
    V equal = zero();
    for (const float border : borders) {
      below = hn::Add(below, hn::IfThenElseZero(hn::Lt(splat(border), value), splat(1)));
      equal = hn::Add(equal, hn::IfThenElseZero(hn::Eq(splat(border), value), splat(1)));
    }
    below = hn::Add(below, hn::IfThenElseZero(hn::Gt(equal, splat(1)), splat(1)));
    store(hn::BitCast(Floats(), hn::ConvertTo(Ints(), below)), reinterpret_cast<float*>(out + i),
          n);
  });
}

void bucketize_doubles(const double* x, int64_t count, std::span<const double> borders,
                       int32_t* out) {
  find_buckets(x, count, borders, out);
}

void bucketize_integers(const int64_t* x, int64_t count, std::span<const int64_t> borders,
                        int32_t* out) {
  find_buckets(x, count, borders, out);
}

void bucketize_widest(const long double* x, int64_t count, std::span<const long double> borders,
                      int32_t* out) {
  find_buckets(x, count, borders, out);
}

void rank_all(const int64_t* ids, int64_t count, std::span<const int64_t> sorted, int64_t* out) {
  search(ids, count, sorted, [=](int64_t i, int64_t below) HWY_ATTR { out[i] = below; });
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(bucketize_floats);
HWY_EXPORT(bucketize_doubles);
HWY_EXPORT(bucketize_integers);
HWY_EXPORT(bucketize_widest);
HWY_EXPORT(rank_all);

template <class T>
void bucketize(const T* x, int64_t count, std::span<const T> borders, int32_t* out) {
  if constexpr (std::is_same_v<T, float>) {
    HWY_DYNAMIC_DISPATCH(bucketize_floats)(x, count, borders, out);
  } else if constexpr (std::is_same_v<T, double>) {
    HWY_DYNAMIC_DISPATCH(bucketize_doubles)(x, count, borders, out);
  } else if constexpr (std::is_same_v<T, int64_t>) {
    HWY_DYNAMIC_DISPATCH(bucketize_integers)(x, count, borders, out);
  } else {
    HWY_DYNAMIC_DISPATCH(bucketize_widest)(x, count, borders, out);
  }
}

template void bucketize(const float*, int64_t, std::span<const float>, int32_t*);
template void bucketize(const double*, int64_t, std::span<const double>, int32_t*);
template void bucketize(const int64_t*, int64_t, std::span<const int64_t>, int32_t*);
template void bucketize(const long double*, int64_t, std::span<const long double>, int32_t*);

void rank_ids(const int64_t* ids, int64_t count, std::span<const int64_t> sorted, int64_t* out) {
  HWY_DYNAMIC_DISPATCH(rank_all)(ids, count, sorted, out);
}

}  // namespace strop::kernels
#endif
