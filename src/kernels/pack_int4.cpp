// Chooses the steps and offsets of weights in four bits. Each lane works on a column of its own.
#include "kernels/convert.h"
#include "kernels/quantized.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/pack_int4.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/packed_dots-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

using packed::Int4Layout;
using packed::kColumns;

/// Fifteen of the largest step span twice this.
constexpr float kLargest = 119;

HWY_INLINE V clamped(V x, float low, V high) { return hn::Min(hn::Max(x, splat(low)), high); }

/// The weights offset + n x step, for n from 0 to 15.
struct Grid {
  V offset, step;

  /// The nearest that can be stored, and whose weights all fit a byte.
  static HWY_INLINE Grid near(V offset, V step) {
    offset = clamped(hn::Round(offset), -127, splat(126));
    const V most = hn::Floor(hn::Mul(hn::Sub(splat(127), offset), splat(16.0F / 15)));
    const V sixteenths = clamped(hn::Round(hn::Mul(step, splat(16))), 1, hn::Min(most, splat(255)));
    return {offset, hn::Mul(sixteenths, splat(1.0F / 16))};
  }
};

HWY_INLINE V level_of(V x, V offset, V inverse_step) {
  return clamped(hn::Round(hn::Mul(hn::Sub(x, offset), inverse_step)), 0, splat(15));
}

/// Tries grids that are a little wider or narrower than the block's range, refits each by weighted
/// least squares, and keeps the one with the least weighted error.
HWY_NOINLINE void fit_grid(const float* x, const float* importance, int64_t count, Grid& best) {
  const auto weight = [&](int64_t k)
                          HWY_ATTR { return splat(importance != nullptr ? importance[k] : 1); };
  V low = load(x), high = low, sum_1 = zero(), sum_x = zero();
  for (int64_t k = 0; k < count; ++k) {
    low = hn::Min(low, load(x + k * kColumns));
    high = hn::Max(high, load(x + k * kColumns));
    sum_1 = hn::Add(sum_1, weight(k));
    sum_x = hn::MulAdd(weight(k), load(x + k * kColumns), sum_x);
  }
  const V range = hn::Max(hn::Sub(high, low), splat(1e-3F));
  const V middle = hn::Mul(hn::Add(high, low), splat(0.5F));
  best = Grid::near(low, hn::Div(range, splat(15)));
  V least = splat(kInfinity);
  for (const float steps : {15.0F, 14.0F, 14.5F, 15.3F, 15.6F, 16.0F, 16.5F, 17.0F, 18.0F}) {
    const V inverse = hn::Div(splat(steps), range);
    const V start = hn::Sub(middle, hn::Div(splat(7.5F), inverse));
    V sum_n = zero(), sum_nn = zero(), sum_nx = zero();
    for (int64_t k = 0; k < count; ++k) {
      const V n = level_of(load(x + k * kColumns), start, inverse);
      const V weighted = hn::Mul(n, weight(k));
      sum_n = hn::Add(sum_n, weighted);
      sum_nn = hn::MulAdd(weighted, n, sum_nn);
      sum_nx = hn::MulAdd(weighted, load(x + k * kColumns), sum_nx);
    }
    const V spread = hn::Max(hn::NegMulAdd(sum_n, sum_n, hn::Mul(sum_1, sum_nn)), splat(1e-20F));
    const V slope =
        clamped(hn::Div(hn::NegMulAdd(sum_n, sum_x, hn::Mul(sum_1, sum_nx)), spread), 0, splat(16));
    const V offset = hn::Round(hn::Div(hn::NegMulAdd(slope, sum_n, sum_x), sum_1));
    const V step = hn::Div(hn::NegMulAdd(offset, sum_n, sum_nx), hn::Max(sum_nn, splat(1e-20F)));
    const Grid grid = Grid::near(offset, step);
    const V inverse_step = hn::Div(splat(1), grid.step);
    V error = zero();
    for (int64_t k = 0; k < count; ++k) {
      const V value = load(x + k * kColumns);
      const V miss = hn::Sub(
          hn::MulAdd(level_of(value, grid.offset, inverse_step), grid.step, grid.offset), value);
      error = hn::MulAdd(hn::Mul(miss, weight(k)), miss, error);
    }
    const auto is_better = hn::Lt(error, least);
    least = hn::IfThenElse(is_better, error, least);
    best = {hn::IfThenElse(is_better, grid.offset, best.offset),
            hn::IfThenElse(is_better, grid.step, best.step)};
  }
}

/// Scales the columns to a byte's range. One that is not finite becomes zeros, with NaN for a
/// scale.
HWY_INLINE V normalise(float* x, int64_t depth, const float* input_factors) {
  V largest = zero(), poison = zero();
  for (int64_t k = 0; k < depth; ++k) {
    const V value =
        hn::Div(load(x + k * kColumns), splat(input_factors != nullptr ? input_factors[k] : 1));
    store(value, x + k * kColumns);
    largest = hn::Max(largest, hn::Abs(value));
    poison = hn::Or(poison, hn::Sub(value, value));
  }
  const auto is_bad = hn::IsNaN(poison);
  const V scale = hn::Max(hn::Div(largest, splat(kLargest)), splat(1e-37F));
  const V inverse = hn::Div(splat(1), scale);
  for (int64_t k = 0; k < depth; ++k)
    store(hn::IfThenZeroElse(is_bad, hn::Mul(load(x + k * kColumns), inverse)), x + k * kColumns);
  return hn::IfThenElse(is_bad, splat(kNaN), scale);
}

void pack_columns(float* x, int64_t depth, Calibration calibration, int64_t plane, uint32_t* to,
                  uint32_t* tail) {
  const auto add_bits = [](V number, int shift, uint32_t* word) HWY_ATTR {
    const W bits = hn::And(hn::NearestInt(number), splat_word(255));
    store_words(hn::Or(load_words(word), hn::ShiftLeftSame(bits, shift)), word);
  };
  store(normalise(x, depth, calibration.input_factors), reinterpret_cast<float*>(tail));
  W rounded = hn::Zero(Ints());
  W sixteenths = hn::Zero(Ints());
  for (int64_t first = 0, block = 0; first < depth; first += Int4Layout::kBlock, ++block) {
    const int64_t count = std::min(Int4Layout::kBlock, depth - first);
    const float* values = x + first * kColumns;
    Grid grid = {};
    fit_grid(values, calibration.importance != nullptr ? calibration.importance + first : nullptr,
             count, grid);
    uint32_t* pair = to + block / 2 * kColumns;
    const int which = static_cast<int>(block % 2);
    add_bits(hn::Mul(grid.step, splat(16)), 16 * which, pair);
    add_bits(grid.offset, 16 * which + 8, pair);
    const V inverse = hn::Div(splat(1), grid.step);
    for (int k = 0; k < count; ++k) {
      const V n = level_of(load(values + k * kColumns), grid.offset, inverse);
      add_bits(n, k % 4 * 8 + k / 16 * 4, pair + (1 + 4 * which + k % 16 / 4) * plane);
      const W exact = hn::NearestInt(hn::Mul(hn::MulAdd(n, grid.step, grid.offset), splat(16)));
      sixteenths = hn::Add(sixteenths, exact);
      rounded = hn::Add(rounded, hn::ShiftRight<4>(hn::Add(exact, splat_word(8))));
    }
  }
  store_words(rounded, tail + kColumns);
  store(hn::Mul(hn::ConvertTo(Floats(), sixteenths), splat(1.0F / 16)),
        reinterpret_cast<float*>(tail + 2 * kColumns));
}

void pack_int4_group(Matrix weights, int64_t depth, int64_t all_cols, int64_t group,
                     Calibration calibration, uint32_t* to, float* room) {
  const Int4Layout layout(depth, all_cols);
  const int64_t cols = std::min(kColumns, all_cols - group * kColumns);
  uint32_t* first = to + layout.start(group);
  for (int64_t i = 0; i < Int4Layout::kPlanes; ++i)
    std::fill_n(first + i * layout.plane, layout.pairs * kColumns, 0);
  if (cols < kColumns) fill_floats(0, depth * kColumns, room);
  convert(weights.from(0, group * kColumns), depth, cols, {room, kColumns, 1});
  for (int64_t col = 0; col < kColumns; col += kLanes)
    pack_columns(room + col, depth, calibration, layout.plane, first + col,
                 to + layout.tail(group) + col);
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(pack_int4_group);

int64_t pack_int4_scratch_bytes(int64_t depth) { return depth * packed::kColumns * 4; }

void pack_int4(Matrix weights, int64_t depth, int64_t cols, uint32_t* packed, const Team& team,
               Calibration calibration) {
  team.parallel_for(ceil_div(cols, packed::kColumns), [&](int64_t group, const Team& member) {
    HWY_DYNAMIC_DISPATCH(pack_int4_group)(weights, depth, cols, group, calibration, packed,
                                          member.scratch<float>());
  });
}

}  // namespace strop::kernels
#endif
