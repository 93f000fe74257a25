#include "kernels/softmax.h"

#include <cmath>

#include "base/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/softmax.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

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

void gradient_row(bool is_log, const float* grad, const float* y, int64_t cols, float* out) {
  const V total = splat(static_cast<float>(sum_vectors(cols, [=](int64_t i, int64_t n) HWY_ATTR {
    return is_log ? load(grad + i, n) : hn::Mul(load(grad + i, n), load(y + i, n));
  })));
  for_vectors(cols, [=](int64_t i, int64_t n) HWY_ATTR {
    const V g = load(grad + i, n);
    const V result = load(y + i, n);
    store(is_log ? hn::NegMulAdd(decay(result), total, g) : hn::Mul(hn::Sub(g, total), result),
          out + i, n);
  });
}

void scale_probabilities(float factor, const float* y, int64_t cols, float* out) {
  for_vectors(cols, [=](int64_t i, int64_t n) HWY_ATTR {
    store(hn::Mul(decay(load(y + i, n)), splat(factor)), out + i, n);
  });
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(softmax_row);
HWY_EXPORT(gradient_row);
HWY_EXPORT(scale_probabilities);

void softmax(Softmax kind, const float* x, int64_t rows, int64_t cols, float* out,
             const Team& team) {
  team.split(rows, 80 + 2 * static_cast<double>(cols),
             [&](int64_t begin, int64_t end, const Team&) {
               for (int64_t row = begin; row < end; ++row) {
                 HWY_DYNAMIC_DISPATCH(softmax_row)(kind, x + row * cols, cols, out + row * cols);
               }
             });
}

void softmax_gradient(bool is_log, const float* grad, const float* y, int64_t rows, int64_t cols,
                      float* out, const Team& team) {
  team.split(rows, 40 + static_cast<double>(cols), [&](int64_t begin, int64_t end, const Team&) {
    for (int64_t at = begin * cols; at < end * cols; at += cols)
      HWY_DYNAMIC_DISPATCH(gradient_row)(is_log, grad + at, y + at, cols, out + at);
  });
}

void cross_entropy_gradient(const float* values, const int64_t* targets, const float* y,
                            int64_t rows, int64_t cols, float* out, const Team& team) {
  team.split(rows, 20 + static_cast<double>(cols), [&](int64_t begin, int64_t end, const Team&) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t target = targets[row];
      require(target >= 0 && target < cols, "the target ", target, " is out of range");
      HWY_DYNAMIC_DISPATCH(scale_probabilities)(-values[row], y + row * cols, cols,
                                                out + row * cols);
      out[row * cols + target] += values[row];
    }
  });
}

}  // namespace strop::kernels
#endif
