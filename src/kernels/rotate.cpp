#include "kernels/rotate.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/rotate.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

HWY_INLINE V load_real(Reals from, int64_t n) {
  if (from.type == DType::f32) return load(from.as<float>(), n);
  return from.type == DType::bf16 ? load(from.as<BFloat16>(), n) : load(from.as<Float16>(), n);
}

HWY_INLINE void store_real(V v, Reals to, int64_t n) {
  if (to.type == DType::f32) return store(v, to.as<float>(), n);
  to.type == DType::bf16 ? store(v, to.as<BFloat16>(), n) : store(v, to.as<Float16>(), n);
}

void rotate_rows(Matrix x, Matrix cos, Matrix sin, int64_t rows, int64_t cols, Matrix out) {
  const int64_t half = cols / 2;
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t n = std::min(kLanes, half - i);
    V factors[4] = {};
    for (int64_t r = 0; r < rows; ++r) {
      const auto at = [&](Matrix m, int64_t col)
                          HWY_ATTR { return m.reals() + (r * m.row_stride + col); };
      if (r == 0 || cos.row_stride != 0 || sin.row_stride != 0) {
        for (int64_t f = 0; f < 4; ++f)
          factors[f] = load_real(at(f < 2 ? cos : sin, i + f % 2 * half), n);
      }
      const V low = load_real(at(x, i), n);
      const V high = load_real(at(x, i + half), n);
      store_real(hn::Sub(hn::Mul(low, factors[0]), hn::Mul(high, factors[2])), at(out, i), n);
      store_real(hn::Add(hn::Mul(high, factors[1]), hn::Mul(low, factors[3])), at(out, i + half),
                 n);
    }
  }
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(rotate_rows);

void rotate(Matrix x, Matrix cos, Matrix sin, int64_t rows, int64_t cols, Matrix out) {
  HWY_DYNAMIC_DISPATCH(rotate_rows)(x, cos, sin, rows, cols, out);
}

}  // namespace strop::kernels
#endif
