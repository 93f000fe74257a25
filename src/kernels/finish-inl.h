// The steps of a `Finish`, on a tile of sums in registers.
#if defined(STROP_KERNELS_FINISH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STROP_KERNELS_FINISH_INL_H
#undef STROP_KERNELS_FINISH_INL_H
#else
#define STROP_KERNELS_FINISH_INL_H
#endif

#include "kernels/finish.h"
#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {

/// Calls `body(row, vector)` for each of a tile's sums, unrolled.
template <int64_t kRows, int64_t kVectors, class Body>
HWY_INLINE void for_sums(const Body& body) {
#pragma GCC unroll 16
  for (int64_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) body(r, v);
  }
}

/// A bias, a scale and a shift as one fused multiply-add.
struct Affine {
  V scale;
  V shift;

  static HWY_INLINE Affine of(const Finish& finish, int64_t col, int64_t n) {
    const V scale = finish.scale != nullptr ? load(finish.scale + col, n) : splat(1);
    // Adding minus zero keeps the sign of either zero.
    const V shift = finish.shift != nullptr ? load(finish.shift + col, n) : splat(-0.0F);
    if (finish.bias == nullptr) return {scale, shift};
    return {scale, hn::MulAdd(load(finish.bias + col, n), scale, shift)};
  }
};

/// Where a tile's results go. A tile with more rows or columns than these drops the others, of
/// which there may be less than a vector's columns.
struct FloatTarget {
  const Finish& finish;
  int64_t stride;  ///< The columns of the whole result.
  float* out;      ///< The tile's first element.
  Rectangle area;  ///< The tile's place in the whole result.

  template <int64_t kRows, int64_t kVectors>
  HWY_INLINE void operator()(V (&sums)[kRows][kVectors]) const {
    if (HWY_LIKELY(area.rows >= kRows && area.cols >= kVectors * kLanes))
      return put(sums, kRows, kLanes);
    put(sums, area.rows, area.cols - (kVectors - 1) * kLanes);
  }

 private:
  template <int64_t kRows, int64_t kVectors>
  HWY_INLINE void put(V (&sums)[kRows][kVectors], int64_t rows, int64_t last) const {
    const auto lanes = [=](int64_t v) { return v + 1 < kVectors ? kLanes : last; };
    const int64_t step = stride;
    float* to = out;
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) {
      const Affine affine = Affine::of(finish, area.col + v * kLanes, lanes(v));
#pragma GCC unroll 16
      for (int64_t r = 0; r < kRows; ++r)
        sums[r][v] = hn::MulAdd(sums[r][v], affine.scale, affine.shift);
    }
    if (finish.residual != nullptr) {
      const float* from = finish.residual + area.row * step + area.col;
      for_sums<kRows, kVectors>([&](int64_t r, int64_t v) __attribute__((always_inline)) HWY_ATTR {
        if (r < rows)
          sums[r][v] = hn::Add(sums[r][v], load(from + r * step + v * kLanes, lanes(v)));
      });
    }
    const V low = splat(finish.low);
    const V high = splat(finish.high);
    for_sums<kRows, kVectors>([&](int64_t r, int64_t v) __attribute__((always_inline)) HWY_ATTR {
      if (r < rows) store(clamped(sums[r][v], low, high), to + r * step + v * kLanes, lanes(v));
    });
  }
};

}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
