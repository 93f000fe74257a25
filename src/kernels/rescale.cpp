#include "kernels/rescale.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/rescale.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

HWY_FLATTEN void rescale_all(Rescaling kind, const float* x, int64_t count, const float* first,
                             const float* second, bool each, float* out) {
  const auto sweep = [=](const auto& function) HWY_ATTR {
    const V a = splat(*first);
    const V b = splat(*second);
    for_vectors(count, [=](int64_t i, int64_t n) HWY_ATTR {
      __builtin_prefetch(x + i + 512);
      store(function(load(x + i, n), each ? load(first + i, n) : a, each ? load(second + i, n) : b),
            out + i, n);
    });
  };
  switch (kind) {
    case Rescaling::fill_missing:
      return sweep([](V v, V a, V) HWY_ATTR { return hn::IfThenElse(hn::IsNaN(v), a, v); });
    case Rescaling::clamp:
      return sweep([](V v, V a, V b) HWY_ATTR { return at_most(at_least(v, a), b); });
    case Rescaling::log:
      if (*first != 1) return sweep([](V v, V a, V) HWY_ATTR { return logarithm(hn::Add(v, a)); });
      return sweep([](V v, V, V) HWY_ATTR { return log_one_plus(v); });
    case Rescaling::logit:
      return sweep([](V v, V a, V b) HWY_ATTR {
        const V p = at_most(at_least(v, a), b);
        return logarithm(hn::Div(p, hn::Sub(splat(1), p)));
      });
    case Rescaling::normalise:
      return sweep([](V v, V a, V b) HWY_ATTR { return hn::Div(hn::Sub(v, a), b); });
    case Rescaling::box_cox:
      return sweep([](V v, V a, V b) HWY_ATTR {
        const V log = logarithm(at_least(hn::Add(v, b), splat(1e-6F)));
        return hn::IfThenElse(hn::Eq(a, zero()), log, hn::Div(exp_minus_one(hn::Mul(a, log)), a));
      });
  }
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(rescale_all);

void rescale(Rescaling kind, const float* x, int64_t count, const float* a, const float* b,
             bool each, float* out) {
  if (count > 0) HWY_DYNAMIC_DISPATCH(rescale_all)(kind, x, count, a, b, each, out);
}

}  // namespace strop::kernels
#endif
