#include "kernels/norm.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/norm.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

void normalise_rows(const Norm& norm, int64_t begin, int64_t end) {
  const int64_t cols = norm.cols;
  const auto count = static_cast<double>(cols);
  const float* weight = norm.weight;
  const float* bias = norm.bias;
  for (int64_t row = begin; row < end; ++row) {
    const float* x = norm.x + row * cols;
    float* out = norm.out + row * cols;
    if (norm.addend != nullptr) {
      const float* addend = norm.addend + row * cols;
      float* sum = norm.sum != nullptr ? norm.sum + row * cols : out;
      for_vectors(cols, [=](int64_t i, int64_t n) HWY_ATTR {
        store(hn::Add(load(x + i, n), load(addend + i, n)), sum + i, n);
      });
      x = sum;
    }
    // Two passes, because the mean of the squares cancels badly when the mean is large.
    const auto element = [=](int64_t i, int64_t n) HWY_ATTR { return load(x + i, n); };
    const V mean = splat(norm.centre ? static_cast<float>(sum_vectors(cols, element) / count) : 0);
    const double squares = sum_vectors(cols, [=](int64_t i, int64_t n) HWY_ATTR {
      const V deviation = hn::Sub(element(i, n), mean);
      return hn::Mul(deviation, deviation);
    });
    const V factor = splat(1 / std::sqrt(static_cast<float>(squares / count) + norm.epsilon));
    if (norm.means != nullptr) {
      norm.means[row] = hn::GetLane(mean);
      norm.factors[row] = hn::GetLane(factor);
    }
    for_vectors(cols, [=](int64_t i, int64_t n) HWY_ATTR {
      V y = hn::Mul(hn::Sub(element(i, n), mean), factor);
      if (weight != nullptr) y = hn::Mul(y, load(weight + i, n));
      if (bias != nullptr) y = hn::Add(y, load(bias + i, n));
      store(y, out + i, n);
    });
  }
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(normalise_rows);

void normalise(const Norm& norm, const Team& team) {
  team.split(norm.rows, 80 + 0.5 * static_cast<double>(norm.cols),
             [&](int64_t begin, int64_t end, const Team&) {
               HWY_DYNAMIC_DISPATCH(normalise_rows)(norm, begin, end);
             });
}

}  // namespace strop::kernels
#endif
