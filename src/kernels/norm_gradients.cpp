#include "kernels/norm_gradients.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/norm_gradients.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

template <class T>
void norm_slab_as(const NormGradient& p, int64_t slab, int64_t begin, int64_t end) {
  const int64_t cols = p.sizes.cols;
  const float* weight = p.weight;
  float* scales = p.partials + 2 * slab * cols;
  float* shifts = scales + cols;
  fill_floats(0, 2 * cols, scales);
  for (int64_t row = begin; row < end; ++row) {
    const T* x = p.x.as<T>() + row * cols;
    const float* grad = p.grad + row * cols;
    float* out = p.out + row * cols;
    const V mean = splat(p.means[row]);
    const V factor = splat(p.factors[row]);
    const auto normed = [=](int64_t i, int64_t n)
                            HWY_ATTR { return hn::Mul(hn::Sub(load(x + i, n), mean), factor); };
    const double along = sum_vectors(cols, [=](int64_t i, int64_t n) HWY_ATTR {
      const V g = load(grad + i, n);
      const V y = normed(i, n);
      store(hn::MulAdd(g, y, load(scales + i, n)), scales + i, n);
      store(hn::Add(g, load(shifts + i, n)), shifts + i, n);
      const V weighted = weight != nullptr ? hn::Mul(g, load(weight + i, n)) : g;
      store(weighted, out + i, n);
      return hn::Mul(weighted, y);
    });
    const double total =
        sum_vectors(cols, [=](int64_t i, int64_t n) HWY_ATTR { return load(out + i, n); });
    const V slope = splat(static_cast<float>(along / static_cast<double>(cols)));
    const V level = splat(static_cast<float>(total / static_cast<double>(cols)));
    for_vectors(cols, [=](int64_t i, int64_t n) HWY_ATTR {
      const V rest = hn::NegMulAdd(normed(i, n), slope, hn::Sub(load(out + i, n), level));
      store(hn::Mul(rest, factor), out + i, n);
    });
  }
}

void norm_slab(const NormGradient& p, int64_t slab, int64_t begin, int64_t end) {
  with_storage(p.x.type, [&]<class T>(T) { norm_slab_as<T>(p, slab, begin, end); });
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(norm_slab);

void norm_gradient(const NormGradient& problem, const Team& team) {
  problem.sizes.for_each(team, 1, [&](int64_t slab, int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(norm_slab)(problem, slab, begin, end);
  });
}

}  // namespace strop::kernels
#endif
