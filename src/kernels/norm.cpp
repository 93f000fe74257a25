#include "kernels/norm.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/norm.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/math-inl.h"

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

void softmax_row(Softmax kind, const float* x, int64_t cols, float* out) {
  V peaks = splat(-kInfinity);
  for_vectors(cols, [&](int64_t i, int64_t n) HWY_ATTR {
    peaks = hn::IfThenElse(first(n), hn::Max(load(x + i, n), peaks), peaks);
  });
  // A NaN may or may not win the maximum; either way it reaches the total.
  const float peak = max_of(peaks);
  const V shift = splat(kind == Softmax::safe && peak == -kInfinity ? 0 : peak);
  const auto total = static_cast<float>(sum_vectors(cols, [=](int64_t i, int64_t n) HWY_ATTR {
    const V weight = exponential(hn::Sub(load(x + i, n), shift));
    store(weight, out + i, n);
    return weight;
  }));
  if (kind == Softmax::logarithm) {
    const V log_total = splat(std::log(total));
    for_vectors(cols, [=](int64_t i, int64_t n) HWY_ATTR {
      store(hn::Sub(hn::Sub(load(x + i, n), shift), log_total), out + i, n);
    });
  } else if (total != 0) {
    const V factor = splat(1 / total);
    for_vectors(cols, [=](int64_t i, int64_t n)
                          HWY_ATTR { store(hn::Mul(load(out + i, n), factor), out + i, n); });
  }
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(normalise_rows);
HWY_EXPORT(softmax_row);

void normalise(const Norm& norm, const Team& team) {
  team.split(norm.rows, 80 + 0.5 * static_cast<double>(norm.cols),
             [&](int64_t begin, int64_t end, const Team&) {
               HWY_DYNAMIC_DISPATCH(normalise_rows)(norm, begin, end);
             });
}

void softmax(Softmax kind, const float* x, int64_t rows, int64_t cols, float* out,
             const Team& team) {
  team.split(rows, 80 + 2 * static_cast<double>(cols),
             [&](int64_t begin, int64_t end, const Team&) {
               for (int64_t row = begin; row < end; ++row) {
                 HWY_DYNAMIC_DISPATCH(softmax_row)(kind, x + row * cols, cols, out + row * cols);
               }
             });
}

}  // namespace strop::kernels
#endif
