#include "kernels/narrow.h"

#include <atomic>
#include <cmath>

#include "kernels/narrow_layout.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/narrow.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kGroup = NarrowLayout::kGroup;
constexpr int64_t kMostRows = 96;

/// Rows are converted this many at a time, which keeps them in the second-level cache.
int64_t block_rows(int64_t depth) {
  return std::clamp<int64_t>((128 << 10) / (depth + 1) / 12 * 12, 12, kMostRows);
}
/// An odd number of cache lines keeps the rows out of each other's cache sets.
int64_t row_words(int64_t words) { return (ceil_div(words, 16) | 1) * 16; }

struct Range {
  float low;
  float high;
};

/// It includes zero. Both ends are NaN unless all the values are finite.
HWY_INLINE Range range_of(const float* x, int64_t count) {
  V low = zero();
  V high = zero();
  V poison = zero();
  for_vectors(count, [&](int64_t i, int64_t n) HWY_ATTR {
    const V v = load(x + i, n);
    low = hn::Min(low, v);
    high = hn::Max(high, v);
    poison = hn::Or(poison, hn::Sub(v, v));
  });
  if (!hn::AllFalse(Floats(), hn::IsNaN(poison))) return {kNaN, kNaN};
  return {-max_of(hn::Neg(low)), max_of(high)};
}

/// to[i] = round(x[i] / scale) + offset, for offsets that keep it in a byte's range or just past
/// it.
HWY_INLINE void quantise(const float* x, int64_t count, float scale, int offset, uint8_t* to) {
  const hn::Rebind<uint8_t, Ints> bytes;
  const V inverse = splat(1 / scale);
  const V shift = splat(static_cast<float>(offset));
  for_vectors(count, [&](int64_t i, int64_t n) HWY_ATTR {
    hn::StoreU(hn::DemoteTo(bytes, hn::NearestInt(hn::MulAdd(load(x + i, n), inverse, shift))),
               bytes, to + i);
  });
}

/// A scale whose reciprocal is finite.
HWY_INLINE float usable(float scale) { return scale < 1e-37F ? 1e-37F : scale; }

/// Rows of activations, as words.
struct Converted {
  uint32_t* words;
  int64_t stride;
  float scales[kMostRows];
  int32_t zeros[kMostRows];
};

template <class Dot>
HWY_INLINE void convert_rows(Matrix a, int64_t rows, int64_t depth, Converted& to) {
  for (int64_t r = 0; r < rows; ++r) {
    const float* x = a.at(r, 0);
    uint32_t* words = to.words + r * to.stride;
    if constexpr (std::is_same_v<typename Dot::Sum, V>) {
      auto* halves = reinterpret_cast<uint16_t*>(words);
      for (int64_t i = 0; i < depth; ++i) halves[i] = to_bf16(x[i]);
      if (depth % 2 != 0) halves[depth] = 0;
    } else {
      const auto [low, high] = range_of(x, depth);
      to.scales[r] = usable(high / 255 - low / 255);
      const int zero = std::isnan(low) ? 0 : static_cast<int>(0.5F - low / to.scales[r]);
      to.zeros[r] = zero - Dot::kBias;
      if (!std::isnan(low))
        quantise(x, depth, to.scales[r], zero, reinterpret_cast<uint8_t*>(words));
      for (int64_t i = 0; Dot::kBias != 0 && i < ceil_div(depth, 4); ++i) words[i] ^= 0x80808080U;
    }
  }
}

struct Strip {
  const uint32_t* weights;  // The first word of its first column.
  int64_t words;
  float* out;
  int64_t out_stride;
  int64_t cols;
  uintptr_t ahead;  // Memory to fetch for later; `ahead_step` bytes of it for each word.
  int64_t ahead_step;
};

template <class Dot, int64_t kRows>
HWY_NOINLINE void multiply_strip(const Converted& a, int64_t row, const Strip& strip) {
  constexpr int64_t kVectors = Dot::kVectors;
  constexpr bool kIsInteger = !std::is_same_v<typename Dot::Sum, V>;
  const auto load_words = [](const uint32_t* from) HWY_ATTR {
    return hn::LoadU(Ints(), reinterpret_cast<const int32_t*>(from));
  };
  typename Dot::Sum sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int64_t i = 0; i < kRows * kVectors; ++i)
    sums[i / kVectors][i % kVectors] = hn::Zero(hn::DFromV<typename Dot::Sum>());
  const uint32_t* inputs = a.words + row * a.stride;
  const uint32_t* weights = strip.weights;
  const int64_t stride = a.stride;
  const int64_t step = strip.ahead_step;
  uintptr_t ahead = strip.ahead;
  for (const uint32_t* end = inputs + strip.words; inputs != end;
       ++inputs, weights += kGroup, ahead += step) {
    // NOLINTBEGIN(*-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + step / 2), 0, 2);
    // NOLINTEND(*-int-to-ptr)
    typename Dot::Ready columns[kVectors] = {};
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v)
      columns[v] = Dot::weights(load_words(weights + v * kLanes));
#pragma GCC unroll 6
    for (int64_t r = 0; r < kRows; ++r) {
      const auto input = Dot::inputs(hn::Set(Ints(), static_cast<int32_t>(inputs[r * stride])));
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) sums[r][v] = Dot::add(sums[r][v], input, columns[v]);
    }
  }
  // Going through memory keeps what follows from taking registers away from the loop.
  HWY_ALIGN float raw[kRows][kVectors * kLanes];
#pragma GCC unroll 24
  for (int64_t i = 0; i < kRows * kVectors; ++i)
    store(hn::BitCast(Floats(), sums[i / kVectors][i % kVectors]),
          &raw[i / kVectors][i % kVectors * kLanes]);
  asm("" : "+m"(raw));
  for_vectors(std::min(strip.cols, kVectors * kLanes),
              [&](int64_t i, int64_t n) __attribute__((always_inline)) HWY_ATTR {
                const V scales = load(reinterpret_cast<const float*>(weights + i));
                const W totals = load_words(weights + kGroup + i);
#pragma GCC unroll 6
                for (int64_t r = 0; r < kRows; ++r) {
                  V result = load(raw[r] + i);
                  if constexpr (kIsInteger) {
                    const W exact = hn::Sub(hn::BitCast(Ints(), result),
                                            hn::Mul(totals, hn::Set(Ints(), a.zeros[row + r])));
                    result = hn::Mul(hn::Mul(hn::ConvertTo(Floats(), exact), scales),
                                     splat(a.scales[row + r]));
                  }
                  store(result, strip.out + (row + r) * strip.out_stride + i, n);
                }
              });
}

template <class Dot, int64_t kRows = Dot::kRows>
HWY_INLINE void multiply_rows(const Converted& a, int64_t row, int64_t rows, const Strip& strip) {
  if (rows == kRows) return multiply_strip<Dot, kRows>(a, row, strip);
  if constexpr (kRows > 1) multiply_rows<Dot, kRows - 1>(a, row, rows, strip);
}

/// The columns of `area` count groups across all the factors.
template <class Dot>
void multiply_area(NarrowLayout layout, Matrix a, int64_t depth,
                   std::span<const NarrowFactor> factors, Rectangle area,
                   FunctionRef<void(size_t, const Rectangle&)> finished, uint32_t* scratch) {
  constexpr int64_t kWidth = Dot::kVectors * kLanes;
  Converted converted;
  converted.words = scratch;
  converted.stride = row_words(layout.words);
  convert_rows<Dot>(a.from(area.row, 0), area.rows, depth, converted);
  const int64_t tiles = ceil_div(area.rows, Dot::kRows);
  const int64_t step = std::min<int64_t>(ceil_div(kGroup * 4, tiles * (kGroup / kWidth)), 128);
  int64_t first_group = area.col;
  for (size_t f = 0; f < factors.size(); first_group -= ceil_div(factors[f++].cols, kGroup)) {
    const NarrowFactor& factor = factors[f];
    const int64_t end = std::min((first_group + area.cols) * kGroup, factor.cols);
    for (int64_t col = std::max<int64_t>(first_group, 0) * kGroup, reported = col; col < end;
         col += kGroup) {
      const uint32_t* group = factor.packed + col / kGroup * layout.group_words();
      // While this group is multiplied, the next one arrives from memory.
      auto ahead = reinterpret_cast<uintptr_t>(
          group + (tiles * kGroup / kWidth > 1 ? layout.group_words() : 16 * kGroup));
      for (int64_t at = 0; at < kGroup && col + at < end; at += kWidth) {
        for (int64_t t = 0; t < tiles; ++t, ahead += step * layout.words) {
          const int64_t row = area.rows * t / tiles;
          multiply_rows<Dot>(
              converted, row, area.rows * (t + 1) / tiles - row,
              {group + at, layout.words, factor.out + area.row * factor.cols + col + at,
               factor.cols, end - col - at, ahead,
               tiles * kGroup / kWidth > 1 ? step : kGroup * 4});
        }
      }
      const int64_t done = std::min(col + kGroup, end) - reported;
      if (reported + done == end || (done >= 2 * kGroup && done * area.rows >= 4096)) {
        finished(f, {area.row, area.rows, reported, done});
        reported += done;
      }
    }
  }
}

int64_t scratch_bytes(int64_t depth) {
  return block_rows(depth) * row_words(ceil_div(depth, 2)) * 4;
}

void multiply_all(Precision precision, bool may_use_dots, Matrix a, int64_t rows, int64_t depth,
                  std::span<const NarrowFactor> factors,
                  FunctionRef<void(size_t, const Rectangle&)> finished, const Team& team) {
  static const bool kHasByteDots = has_byte_dots();
  static const bool kHasPairDots = has_pair_dots();
  const bool is_int8 = precision == Precision::int8;
  auto multiply = is_int8 ? multiply_area<WidenedBytes> : multiply_area<WidenedPairs>;
  if (may_use_dots && (is_int8 ? kHasByteDots : kHasPairDots))
    multiply = is_int8 ? multiply_area<ByteDots> : multiply_area<PairDots>;
  const NarrowLayout layout(precision, depth);
  int64_t groups = 0;
  for (const NarrowFactor& factor : factors) groups += ceil_div(factor.cols, kGroup);
  if (rows == 0 || groups == 0) return;
  const int64_t threads = team.worth(static_cast<double>((rows + 4) * groups * kGroup) *
                                     static_cast<double>(layout.words + 8) / kLanes);
  // A thread that keeps to its own rows finds them in its cache from layer to layer, but then it
  // has to read all the weights.
  const int64_t ways = std::clamp<int64_t>(rows / 24, 1, threads);
  const int64_t down = round_up(ceil_div(rows, block_rows(depth)), ways);
  const int64_t across = std::min(threads / ways, groups);
  team.parallel_for(down * across, [&](int64_t task, const Team& member) HWY_ATTR {
    const int64_t row = rows * (task % down) / down;
    const int64_t group = groups * (task / down) / across;
    multiply(layout, a, depth, factors,
             {row, rows * (task % down + 1) / down - row, group,
              groups * (task / down + 1) / across - group},
             finished, member.scratch<uint32_t>());
  });
}

/// `column` has room for the depth, and some more, as floats and then as bytes.
void pack_group(Precision precision, Matrix weights, int64_t depth, int64_t cols, uint32_t* packed,
                float* column) {
  const NarrowLayout layout(precision, depth);
  auto* words = reinterpret_cast<uint32_t*>(column + depth);
  std::fill_n(packed, layout.group_words(), 0);
  for (int64_t c = 0; c < cols; ++c) {
    const float* x = weights.at(0, c);
    if (weights.row_stride != 1) {
      for (int64_t k = 0; k < depth; ++k) column[k] = *weights.at(k, c);
      x = column;
    }
    std::fill_n(words, layout.words, 0);
    if (precision == Precision::bf16) {
      for (int64_t k = 0; k < depth; ++k) reinterpret_cast<uint16_t*>(words)[k] = to_bf16(x[k]);
    } else {
      const auto [low, high] = range_of(x, depth);
      const float scale = usable(std::max(high, -low) / 127);
      auto* bytes = reinterpret_cast<uint8_t*>(words);
      int32_t total = 0;
      if (!std::isnan(scale)) {
        quantise(x, depth, scale, 128, bytes);
        for (int64_t k = 0; k < depth; ++k) total += static_cast<int8_t>(bytes[k] ^= 0x80U);
        std::fill(bytes + depth, bytes + 4 * layout.words, 0);
      }
      packed[layout.words * kGroup + c] = std::bit_cast<uint32_t>(scale);
      packed[(layout.words + 1) * kGroup + c] = total;
    }
    for (int64_t k = 0; k < layout.words; ++k) packed[k * kGroup + c] = words[k];
  }
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

namespace {
std::atomic<bool> dots_allowed{true};
}

HWY_EXPORT(scratch_bytes);
HWY_EXPORT(multiply_all);
HWY_EXPORT(pack_group);

void allow_dot_instructions(bool allowed) { dots_allowed = allowed; }

int64_t narrow_words(Precision precision, int64_t depth, int64_t cols) {
  return ceil_div(cols, NarrowLayout::kGroup) * NarrowLayout(precision, depth).group_words();
}

int64_t narrow_scratch_bytes(int64_t depth) { return HWY_DYNAMIC_DISPATCH(scratch_bytes)(depth); }

void pack_narrow(Precision precision, Matrix weights, int64_t depth, int64_t cols, uint32_t* packed,
                 const Team& team) {
  constexpr int64_t kGroup = NarrowLayout::kGroup;
  team.parallel_for(ceil_div(cols, kGroup), [&](int64_t group, const Team& member) {
    HWY_DYNAMIC_DISPATCH(pack_group)(
        precision, weights.from(0, group * kGroup), depth, std::min(kGroup, cols - group * kGroup),
        packed + group * NarrowLayout(precision, depth).group_words(), member.scratch<float>());
  });
}

void narrow_gemm(Precision precision, Matrix a, int64_t rows, int64_t depth,
                 std::span<const NarrowFactor> factors,
                 FunctionRef<void(size_t, const Rectangle&)> finished, const Team& team) {
  HWY_DYNAMIC_DISPATCH(multiply_all)(precision, dots_allowed.load(std::memory_order_relaxed), a,
                                     rows, depth, factors, finished, team);
}

}  // namespace strop::kernels
#endif
