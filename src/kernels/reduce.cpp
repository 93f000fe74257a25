#include "kernels/reduce.h"

#include <cmath>
#include <type_traits>

#include "base/layout.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

HWY_INLINE V extreme(Reduction kind, V a, V b) {
  return kind == Reduction::max ? maximum(a, b) : minimum(a, b);
}

float reduce_row(Reduction kind, const float* x, int64_t length) {
  if (kind == Reduction::sum) {
    return static_cast<float>(
        sum_vectors(length, [=](int64_t i, int64_t n) HWY_ATTR { return load(x + i, n); }));
  }
  V best = splat(x[0]);
  for_vectors(length, [&](int64_t i, int64_t n) HWY_ATTR {
    best = hn::IfThenElse(first(n), extreme(kind, best, load(x + i, n)), best);
  });
  if (!hn::AllFalse(Floats(), hn::IsNaN(best))) return kNaN;
  return kind == Reduction::max ? max_of(best) : -max_of(hn::Neg(best));
}

/// Sums `n` columns by halves, so that the error grows with the logarithm of the length.
V sum_columns(const float* x, int64_t length, int64_t stride, int64_t n) {  // NOLINT(*-recursion)
  if (length > 32) {
    const int64_t half = length / 2;
    return hn::Add(sum_columns(x, half, stride, n),
                   sum_columns(x + half * stride, length - half, stride, n));
  }
  V sum = zero();
  for (int64_t r = 0; r < length; ++r) sum = hn::Add(sum, load(x + r * stride, n));
  return sum;
}

void reduce_floats(Reduction kind, Axis axis, const float* x, float* out, const Team& team) {
  const int64_t vectors = ceil_div(axis.inner, kLanes);
  const double cycles =
      20 + static_cast<double>(axis.inner == 1 ? axis.length / 4 : 2 * axis.length);
  team.split(axis.outer * vectors, cycles, [&](int64_t begin, int64_t end, const Team&) HWY_ATTR {
    for (int64_t item = begin; item < end; ++item) {
      if (axis.inner == 1) {
        out[item] = reduce_row(kind, x + item * axis.length, axis.length);
        continue;
      }
      const int64_t col = item % vectors * kLanes;
      const int64_t n = axis.inner - col;
      const float* from = x + item / vectors * axis.length * axis.inner + col;
      V result;
      if (kind == Reduction::sum) {
        result = sum_columns(from, axis.length, axis.inner, n);
      } else {
        result = load(from, n);
        for (int64_t r = 1; r < axis.length; ++r) {
          result = extreme(kind, result, load(from + r * axis.inner, n));
        }
      }
      store(result, out + item / vectors * axis.inner + col, n);
    }
  });
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

namespace {

/// Calls `body(line, start)` for each line along the axis; its elements are `inner` apart.
template <class Body>
void for_lines(Axis axis, const Team& team, const Body& body) {
  team.split(axis.outer * axis.inner, 10 + 3 * static_cast<double>(axis.length),
             [&](int64_t begin, int64_t end, const Team&) {
               for (int64_t line = begin; line < end; ++line) {
                 body(line, line / axis.inner * axis.length * axis.inner + line % axis.inner);
               }
             });
}

template <class T>
int64_t best_position(Reduction kind, Axis axis, const T* x) {
  int64_t position = 0;
  T best = x[0];
  for (int64_t i = 1; i < axis.length && !std::isnan(best); ++i) {
    const T value = x[i * axis.inner];
    if (!(kind == Reduction::max ? value <= best : value >= best)) {
      best = value;
      position = i;
    }
  }
  return position;
}

template <class T>
void locate_all(Reduction kind, Axis axis, const T* x, int64_t* out, const Team& team) {
  for_lines(axis, team,
            [&](int64_t line, int64_t start) { out[line] = best_position(kind, axis, x + start); });
}

/// Floats add up in double, as torch's do, and integers wrap.
template <class T>
void running_sums(Axis axis, const T* x, T* out, const Team& team) {
  using Total = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;
  for_lines(axis, team, [&](int64_t, int64_t start) {
    Total total = 0;
    for (int64_t i = 0; i < axis.length; ++i) {
      total += static_cast<Total>(x[start + i * axis.inner]);
      out[start + i * axis.inner] = static_cast<T>(total);
    }
  });
}

}  // namespace

HWY_EXPORT(reduce_floats);

void reduce(Reduction kind, Axis axis, const float* x, float* out, const Team& team) {
  HWY_DYNAMIC_DISPATCH(reduce_floats)(kind, axis, x, out, team);
}

void reduce(Reduction kind, Axis axis, const int64_t* x, int64_t* out, const Team& team) {
  for_lines(axis, team, [&](int64_t line, int64_t start) {
    if (kind != Reduction::sum) {
      out[line] = x[start + best_position(kind, axis, x + start) * axis.inner];
      return;
    }
    uint64_t total = 0;
    for (int64_t i = 0; i < axis.length; ++i)
      total += static_cast<uint64_t>(x[start + i * axis.inner]);
    out[line] = static_cast<int64_t>(total);
  });
}

void locate(Reduction kind, Axis axis, const float* x, int64_t* out, const Team& team) {
  locate_all(kind, axis, x, out, team);
}

void locate(Reduction kind, Axis axis, const int64_t* x, int64_t* out, const Team& team) {
  locate_all(kind, axis, x, out, team);
}

void running_sum(Axis axis, const float* x, float* out, const Team& team) {
  running_sums(axis, x, out, team);
}

void running_sum(Axis axis, const int64_t* x, int64_t* out, const Team& team) {
  running_sums(axis, x, out, team);
}

}  // namespace strop::kernels
#endif
