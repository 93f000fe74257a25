#include "kernels/channel_sums.h"

#include <array>
#include <cmath>

#include "kernels/variance.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/channel_sums.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

/// sums[c] is the sum of `term(offset, c, n)` down the rows. Four at a time hide the latency.
template <class Term>
HWY_INLINE void sum_down(int64_t begin, int64_t end, int64_t cols, float* sums, const Term& term) {
  fill_floats(0, cols, sums);
  int64_t row = begin;
  for (; row + 4 <= end; row += 4) {
    for_vectors(cols, [=](int64_t c, int64_t n) __attribute__((always_inline)) HWY_ATTR {
      const int64_t at = row * cols + c;
      const V four = hn::Add(hn::Add(term(at, c, n), term(at + cols, c, n)),
                             hn::Add(term(at + 2 * cols, c, n), term(at + 3 * cols, c, n)));
      store(hn::Add(load(sums + c, n), four), sums + c, n);
    });
  }
  for (; row < end; ++row) {
    for_vectors(cols, [=](int64_t c, int64_t n) HWY_ATTR {
      store(hn::Add(load(sums + c, n), term(row * cols + c, c, n)), sums + c, n);
    });
  }
}

/// The slab's means, and its sums of squares about them.
void moments_slab(const float* x, int64_t begin, int64_t end, int64_t cols, float* means) {
  sum_down(begin, end, cols, means,
           [=](int64_t at, int64_t, int64_t n) HWY_ATTR { return load(x + at, n); });
  for (int64_t c = 0; c < cols; ++c) means[c] /= static_cast<float>(end - begin);
  sum_down(begin, end, cols, means + cols, [=](int64_t at, int64_t c, int64_t n) HWY_ATTR {
    const V deviation = hn::Sub(load(x + at, n), load(means + c, n));
    return hn::Mul(deviation, deviation);
  });
}

void gradient_sums_slab(const float* grad, const float* x, const float* means, int64_t begin,
                        int64_t end, int64_t cols, float* sums) {
  sum_down(begin, end, cols, sums, [=](int64_t at, int64_t c, int64_t n) HWY_ATTR {
    return hn::Mul(load(grad + at, n), hn::Sub(load(x + at, n), load(means + c, n)));
  });
  sum_down(begin, end, cols, sums + cols,
           [=](int64_t at, int64_t, int64_t n) HWY_ATTR { return load(grad + at, n); });
}

/// Of a run of adjacent elements, in two passes.
Moments moments_run(const float* x, int64_t length) {
  const double mean =
      sum_vectors(length, [=](int64_t i, int64_t n) HWY_ATTR { return load(x + i, n); }) /
      static_cast<double>(length);
  return {mean, sum_vectors(length, [=](int64_t i, int64_t n) HWY_ATTR {
            const V deviation = hn::Sub(load(x + i, n), splat(static_cast<float>(mean)));
            return hn::Mul(deviation, deviation);
          })};
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(moments_slab);
HWY_EXPORT(moments_run);
HWY_EXPORT(gradient_sums_slab);

namespace {

/// Joins the moments of parts about the first one's mean, which is near enough that nothing
/// cancels.
class Pooled {
 public:
  Pooled() = default;
  explicit Pooled(double origin) : origin_(std::isfinite(origin) ? origin : 0) {}

  void add(double count, Moments part) {
    const double offset = part.mean - origin_;
    sum_ += count * offset;
    squares_ += part.squares + count * offset * offset;
  }
  Moments of(double count) const {
    return {origin_ + sum_ / count, squares_ - sum_ * sum_ / count};
  }

 private:
  double origin_ = 0;
  double sum_ = 0;
  double squares_ = 0;
};

double rows_of(const Slabs& sizes, int64_t slab) {
  return static_cast<double>(sizes.start(slab + 1) - sizes.start(slab));
}

/// Of `width` columns together. `x` and the slabs' `partials` start at the first of them.
Moments moments_of_columns(const Slabs& sizes, int64_t width, const float* x,
                           const float* partials) {
  const auto count = static_cast<double>(sizes.rows * width);
  Pooled all(partials[0]);
  for (int64_t slab = 0; slab < sizes.count(); ++slab, partials += 2 * sizes.cols) {
    const double rows = rows_of(sizes, slab);
    for (int64_t c = 0; c < width; ++c) all.add(rows, {partials[c], partials[sizes.cols + c]});
  }
  if (suits_float32(all.of(count).mean, all.of(count).squares / count)) return all.of(count);
  std::array<Moments, Moments::kMostLines> room{};
  for (int64_t c = 0; c < width; c += std::ssize(room)) {
    const auto found = std::span(room).first(std::min(std::ssize(room), width - c));
    exact_moments(x + c, sizes.rows, sizes.cols, found);
    if (c == 0) all = Pooled(found[0].mean);
    for (const Moments& each : found) all.add(static_cast<double>(sizes.rows), each);
  }
  return all.of(count);
}

Moments moments_of_run(const float* x, int64_t length) {
  Moments found = HWY_DYNAMIC_DISPATCH(moments_run)(x, length);
  if (!suits_float32(found.mean, found.squares / static_cast<double>(length)))
    exact_moments(x, length, 1, {&found, 1});
  return found;
}

}  // namespace

void column_moments(Slabs sizes, const float* x, float* partials, float* means, float* variances,
                    const Team& team) {
  const int64_t cols = sizes.cols;
  sizes.for_each(team, 0.5, [&](int64_t slab, int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(moments_slab)(x, begin, end, cols, partials + 2 * slab * cols);
  });
  constexpr int64_t kWidth = Moments::kMostLines;
  const int64_t slabs = sizes.count();
  const auto rows = static_cast<double>(sizes.rows);
  team.split(ceil_div(cols, kWidth), 40 * static_cast<double>(slabs),
             [&](int64_t begin, int64_t end, const Team&) {
               for (int64_t col = begin * kWidth; col < end * kWidth; col += kWidth) {
                 const int64_t width = std::min(kWidth, cols - col);
                 std::array<Pooled, kWidth> pooled;
                 for (int64_t c = 0; c < width; ++c) pooled[c] = Pooled(partials[col + c]);
                 for (int64_t slab = 0; slab < slabs; ++slab) {
                   const float* own = partials + 2 * slab * cols + col;
                   const double count = rows_of(sizes, slab);
                   for (int64_t c = 0; c < width; ++c)
                     pooled[c].add(count, {own[c], own[cols + c]});
                 }
                 std::array<Moments, kWidth> found{};
                 bool will_do = true;
                 for (int64_t c = 0; c < width; ++c) {
                   found[c] = pooled[c].of(rows);
                   will_do = will_do && suits_float32(found[c].mean, found[c].squares / rows);
                 }
                 if (!will_do)
                   exact_moments(x + col, sizes.rows, cols, std::span(found).first(width));
                 for (int64_t c = 0; c < width; ++c) {
                   means[col + c] = static_cast<float>(found[c].mean);
                   variances[col + c] = static_cast<float>(found[c].squares / rows);
                 }
               }
             });
}

void column_gradient_sums(Slabs sizes, const float* grad, const float* x, const float* means,
                          float* partials, const Team& team) {
  sizes.for_each(team, 0.5, [&](int64_t slab, int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(gradient_sums_slab)(grad, x, means, begin, end, sizes.cols,
                                             partials + 2 * slab * sizes.cols);
  });
}

void GroupAffine::run(const float* x, const float* weight, const float* bias, float* workspace,
                      Results out, const Team& team) const {
  const int64_t cols = sizes.cols;
  const int64_t slabs = sizes.count();
  const int64_t width = cols / groups;
  const int64_t count = sizes.rows * width;
  if (!has_planes) {
    team.split(images * slabs, static_cast<double>(sizes.start(1) * cols) / 2,
               [&](int64_t begin, int64_t end, const Team&) {
                 for (int64_t i = begin; i < end; ++i) {
                   HWY_DYNAMIC_DISPATCH(moments_slab)(
                       x + i / slabs * sizes.rows * cols, sizes.start(i % slabs),
                       sizes.start(i % slabs + 1), cols, workspace + 2 * i * cols);
                 }
               });
  }
  const auto cycles = static_cast<double>(60 + (has_planes ? count / 2 : 4 * slabs * width));
  team.split(images * groups, cycles, [&](int64_t begin, int64_t end, const Team&) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t image = i / groups;
      const int64_t first = i % groups * width;
      const Moments found =
          has_planes ? moments_of_run(x + i * count, count)
                     : moments_of_columns(sizes, width, x + image * sizes.rows * cols + first,
                                          workspace + 2 * image * slabs * cols + first);
      const auto mean = static_cast<float>(found.mean);
      const double factor = 1 / std::sqrt(found.squares / static_cast<double>(count) + epsilon);
      for (int64_t c = first; c < first + width; ++c) {
        const double scale = weight != nullptr ? factor * weight[c] : factor;
        out.means[image * cols + c] = mean;
        out.scales[image * cols + c] = static_cast<float>(scale);
        // It takes in what the mean has past float32's digits.
        out.shifts[image * cols + c] =
            static_cast<float>((bias != nullptr ? bias[c] : 0) - (found.mean - mean) * scale);
      }
    }
  });
}

}  // namespace strop::kernels
#endif
