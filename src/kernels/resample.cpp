#include "kernels/resample.h"

#include <span>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/resample.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

void resample_lines(const Resampling& plan, Axis axis, const float* in, float* out, int64_t begin,
                    int64_t end) {
  const int64_t results = std::ssize(plan.starts) - 1;
  const float* from = in + begin / results * axis.length * axis.inner;
  for (int64_t line = begin, i = begin % results; line < end; ++line) {
    const std::span taps(plan.taps.data() + plan.starts[i], plan.taps.data() + plan.starts[i + 1]);
    if (axis.inner == 1) {
      float sum = 0;
      for (const auto& tap : taps) sum += tap.weight * from[tap.position];
      out[line] = sum;
    } else {
      for_vectors(axis.inner, [&](int64_t c, int64_t n) HWY_ATTR {
        V sum = zero();
        for (const auto& tap : taps) {
          sum = hn::MulAdd(splat(tap.weight), load(from + tap.position * axis.inner + c, n), sum);
        }
        store(sum, out + line * axis.inner + c, n);
      });
    }
    if (++i == results) {
      i = 0;
      from += axis.length * axis.inner;
    }
  }
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(resample_lines);

Resampling Resampling::transposed(int64_t length) const {
  std::vector<std::vector<Tap>> readers(length);
  for (int64_t i = 0; i + 1 < std::ssize(starts); ++i) {
    for (int64_t t = starts[i]; t < starts[i + 1]; ++t)
      readers[taps[t].position].push_back({i, taps[t].weight});
  }
  Resampling result;
  for (const auto& own : readers) {
    result.taps.insert(result.taps.end(), own.begin(), own.end());
    result.starts.push_back(std::ssize(result.taps));
  }
  return result;
}

void Resampling::run(Axis axis, const float* in, float* out, const Team& team) const {
  team.split(axis.outer * (std::ssize(starts) - 1), 6 + static_cast<double>(axis.inner) / 2,
             [&](int64_t begin, int64_t end, const Team&) {
               HWY_DYNAMIC_DISPATCH(resample_lines)(*this, axis, in, out, begin, end);
             });
}

}  // namespace strop::kernels
#endif
