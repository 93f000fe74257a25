#include "kernels/quantized.h"

#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/layout.h"
#include "kernels/convert.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/quantized.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/packed_dots-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kGroup = packed::kColumns;
int64_t group_words(int64_t words) { return packed::int8_group_words(4 * words); }

constexpr int64_t kMostRows = 256;
/// Up to this many rows go by dot products, which read the weights once and in many streams.
constexpr int64_t kMostDottedRows = 8;

/// Rows are converted this many at a time, which keeps them in the second-level cache. More of them
/// share the cost of widening int4.
int64_t block_rows(int64_t depth, bool uses_tiles, bool widens) {
  const int64_t unit = uses_tiles ? kBlockSide : 12;
  return std::clamp<int64_t>(((uses_tiles ? 512
                               : widens   ? 256
                                          : 128)
                              << 10) /
                                 (depth + 1) / unit * unit,
                             unit, widens ? kMostRows / unit * unit : 96);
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

/// `room` is for one row in float32.
HWY_INLINE void convert_rows(Matrix a, int64_t rows, int64_t depth, const float* factors, int bias,
                             Converted& to, float* room) {
  const int64_t count = ceil_div(depth, 4);
  for (int64_t r = 0; r < rows; ++r) {
    const float* x = as_floats(a.from(r, 0).reals(), depth, room);
    if (factors != nullptr) {
      for_vectors(depth, [&](int64_t i, int64_t n) HWY_ATTR {
        store(hn::Mul(load(x + i, n), load(factors + i, n)), room + i, n);
      });
      x = room;
    }
    uint32_t* words = to.words + r * to.stride;
    const auto [low, high] = range_of(x, depth);
    to.scales[r] = usable(high / 255 - low / 255);
    const int zero = std::isnan(low) ? 0 : static_cast<int>(0.5F - low / to.scales[r]);
    to.zeros[r] = zero - bias;
    if (!std::isnan(low)) quantise(x, depth, to.scales[r], zero, reinterpret_cast<uint8_t*>(words));
    for (int64_t i = 0; bias != 0 && i < count; ++i) words[i] ^= 0x80808080U;
    // The weights that fill int4's last block are not zero.
    std::memset(reinterpret_cast<uint8_t*>(words) + depth, 0, round_up(depth, 64) - depth);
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

/// Turns the sums of products of bytes, `width` to a row, into results.
HWY_INLINE void store_results(const uint32_t* sums, int64_t rows, int64_t width, const Converted& a,
                              int64_t row, const Strip& strip) {
  const uint32_t* end = strip.weights + strip.words * kGroup;
  for_vectors(std::min(strip.cols, width), [&](int64_t i,
                                               int64_t n) __attribute__((always_inline)) HWY_ATTR {
    const V scales = load(reinterpret_cast<const float*>(end + i));
    const W totals = load_words(end + kGroup + i);
#pragma GCC unroll 6
    for (int64_t r = 0; r < rows; ++r) {
      const W exact = hn::Sub(load_words(sums + r * width + i),
                              hn::Mul(totals, hn::Set(Ints(), a.zeros[row + r])));
      store(hn::Mul(hn::Mul(hn::ConvertTo(Floats(), exact), scales), splat(a.scales[row + r])),
            strip.out + (row + r) * strip.out_stride + i, n);
    }
  });
}

template <class Dot, int64_t kRows>
HWY_NOINLINE void multiply_strip(const Converted& a, int64_t row, const Strip& strip) {
  constexpr int64_t kVectors = Dot::kVectors;
  W sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int64_t i = 0; i < kRows * kVectors; ++i)
    sums[i / kVectors][i % kVectors] = hn::Zero(Ints());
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
  HWY_ALIGN uint32_t raw[kRows * kVectors * kLanes];
#pragma GCC unroll 24
  for (int64_t i = 0; i < kRows * kVectors; ++i)
    hn::StoreU(sums[i / kVectors][i % kVectors], Ints(),
               reinterpret_cast<int32_t*>(raw) + i * kLanes);
  asm("" : "+m"(raw));
  store_results(raw, kRows, kVectors * kLanes, a, row, strip);
}

// Each of these multiplies up to kRows rows by a strip kWidth wide.
template <class Dot>
struct ByVectors {
  static constexpr int64_t kRows = Dot::kRows;
  static constexpr int64_t kWidth = Dot::kVectors * kLanes;
  static constexpr int kBias = Dot::kBias;

  /// Tiles of about equal height.
  static int64_t first_row(int64_t tile, int64_t tiles, int64_t rows) {
    return rows * tile / tiles;
  }

  template <int64_t kHeight = kRows>
  static HWY_INLINE void multiply(const Converted& a, int64_t row, int64_t rows,
                                  const Strip& strip) {
    if (rows == kHeight) return multiply_strip<Dot, kHeight>(a, row, strip);
    if constexpr (kHeight > 1) multiply<kHeight - 1>(a, row, rows, strip);
  }
};

struct ByTiles {
  static constexpr int64_t kRows = kBlockSide;
  static constexpr int64_t kWidth = kBlockSide;
  static constexpr int kBias = 0;

  static int64_t first_row(int64_t tile, int64_t /*tiles*/, int64_t rows) {
    return std::min(tile * kRows, rows);
  }

  /// What lies past the last row, or past a row's last word, is read and does not count.
  static void multiply(const Converted& a, int64_t row, int64_t rows, const Strip& strip) {
    const auto multiply_bytes = instructions().tiles->multiply_bytes;
    alignas(64) uint32_t sums[kBlockSide * kBlockSide];
    const int64_t whole = strip.words / kTileSide * kTileSide;
    BlockProduct block{.rows = a.words + row * a.stride,
                       .row_stride = a.stride,
                       .panel = strip.weights,
                       .panel_stride = kGroup,
                       .panel_tile_stride = kTileSide,
                       .words = whole,
                       .pieces = 1,
                       .is_tall = rows > kTileSide,
                       .is_wide = true,
                       .sums = sums,
                       .sums_stride = kBlockSide,
                       .ahead = strip.ahead,
                       .ahead_step = strip.ahead_step * kTileSide};
    multiply_bytes(block);
    if (whole < strip.words) {
      alignas(64) uint32_t rest[kTileSide * kBlockSide] = {};
      for (int64_t k = whole; k < strip.words; ++k)
        std::copy_n(strip.weights + k * kGroup, kBlockSide, rest + (k - whole) * kBlockSide);
      block.rows += whole;
      block.panel = rest;
      block.panel_stride = kBlockSide;
      block.words = kTileSide;
      block.accumulates = true;
      multiply_bytes(block);
    }
    store_results(sums, rows, kBlockSide, a, row, strip);
  }
};

struct Problem {
  Matrix a;
  int64_t depth;
  std::span<const Int8Factor> factors;
  FactorFinished finished;
  const float* input_factors;
};

/// Converts the rows of a thread's area to the front of its scratch, and returns the rest.
HWY_INLINE uint32_t* convert_area(const Problem& p, Rectangle area, int bias, Converted& to,
                                  uint32_t* scratch) {
  to.words = scratch + round_up(p.depth, 16);
  to.stride = row_words(ceil_div(p.depth, 4));
  convert_rows(p.a.from(area.row, 0), area.rows, p.depth, p.input_factors, bias, to,
               reinterpret_cast<float*>(scratch));
  return to.words + area.rows * to.stride;
}

/// Calls `body(factor, group, out, cols)` for each group of an area, whose columns count groups
/// across all the factors.
template <class Body>
HWY_INLINE void for_groups(const Problem& p, Rectangle area, const Body& body) {
  int64_t first_group = area.col;
  for (size_t f = 0; f < p.factors.size(); first_group -= ceil_div(p.factors[f++].cols, kGroup)) {
    const Int8Factor& factor = p.factors[f];
    const int64_t end = std::min((first_group + area.cols) * kGroup, factor.cols);
    for (int64_t col = std::max<int64_t>(first_group, 0) * kGroup, reported = col; col < end;
         col += kGroup) {
      const int64_t cols = std::min(kGroup, end - col);
      body(factor, col / kGroup, factor.out + area.row * factor.cols + col, cols);
      const int64_t done = col + cols - reported;
      if (reported + done == end || (done >= 2 * kGroup && done * area.rows >= 4096)) {
        p.finished(f, {area.row, area.rows, reported, done});
        reported += done;
      }
    }
  }
}

template <class By>
void multiply_area(const Problem& p, Rectangle area, uint32_t* scratch) {
  Converted converted;
  uint32_t* widened = convert_area(p, area, By::kBias, converted, scratch);
  const int64_t tiles = ceil_div(area.rows, By::kRows);
  const int64_t turns = tiles * (kGroup / By::kWidth);
  for_groups(
      p, area, [&](const Int8Factor& factor, int64_t index, float* out, int64_t cols) HWY_ATTR {
        const packed::Int4Layout layout(p.depth, factor.cols);
        const int64_t words = factor.is_int4 ? 16 * layout.pairs : ceil_div(p.depth, 4);
        const uint32_t* group =
            factor.is_int4 ? widened : factor.packed + index * group_words(words);
        if (factor.is_int4) widen_int4(factor.packed, layout, index, widened);
        // While this group is multiplied, the next one arrives from memory.
        const int64_t step =
            factor.is_int4 ? 0 : std::min<int64_t>(ceil_div(4 * kGroup, turns), 128);
        auto ahead = reinterpret_cast<uintptr_t>(group + (factor.is_int4 ? 0 : group_words(words)));
        for (int64_t at = 0; at < cols; at += By::kWidth) {
          for (int64_t t = 0; t < tiles; ++t, ahead += step * words) {
            const int64_t row = By::first_row(t, tiles, area.rows);
            By::multiply(converted, row, By::first_row(t + 1, tiles, area.rows) - row,
                         {group + at, words, out + at, factor.cols, cols - at, ahead, step});
          }
        }
      });
}

template <class Dot>
void dot_area(const Problem& p, Rectangle area, uint32_t* scratch) {
  using Byte = std::conditional_t<Dot::kBias == 0, uint8_t, int8_t>;
  constexpr int64_t kBlock = packed::Int4Layout::kBlock;
  Converted a;
  auto* block_sums = reinterpret_cast<float*>(convert_area(p, area, Dot::kBias, a, scratch));
  const bool has_int4 = std::ranges::any_of(p.factors, &Int8Factor::is_int4);
  for (int64_t r = 0; r < area.rows && has_int4; ++r) {
    const auto* bytes = reinterpret_cast<const Byte*>(a.words + r * a.stride);
    for (int64_t block = 0; block < round_up(p.depth, 2 * kBlock) / kBlock;
         ++block, bytes += kBlock)
      block_sums[r * a.stride + block] =
          static_cast<float>(std::accumulate(bytes, bytes + kBlock, 0));
  }
  const ByteRows rows{a.words, block_sums, a.stride, area.rows};
  for_groups(
      p, area, [&](const Int8Factor& factor, int64_t index, float* out, int64_t cols) HWY_ATTR {
        if (!factor.is_int4) {
          HWY_ALIGN uint32_t exact[kMostDottedRows * kGroup];
          const int64_t words = ceil_div(p.depth, 4);
          const uint32_t* group = factor.packed + index * group_words(words);
          fetch_streams(group + words * kGroup, 8, 16);
          dot_int8<Dot>(rows, group, words, exact);
          return store_results(exact, area.rows, kGroup, a, 0,
                               {group, words, out, factor.cols, cols});
        }
        HWY_ALIGN float sums[kMostDottedRows * kGroup];
        const packed::Int4Layout layout(p.depth, factor.cols);
        const uint32_t* tail = factor.packed + layout.tail(index);
        fetch_streams(tail, 4, 16);
        fetch_streams(tail + 2 * kGroup, 4, 16);
        dot_int4<Dot>(rows, factor.packed + layout.start(index), layout, sums);
        const auto* scales = reinterpret_cast<const float*>(tail);
        for (int64_t r = 0; r < area.rows; ++r) {
          for_vectors(cols, [&](int64_t i, int64_t n) HWY_ATTR {
            const V sum = hn::NegMulAdd(splat(static_cast<float>(a.zeros[r])),
                                        load(scales + 2 * kGroup + i), load(sums + r * kGroup + i));
            store(hn::Mul(hn::Mul(sum, load(scales + i)), splat(a.scales[r])),
                  out + r * factor.cols + i, n);
          });
        }
      });
}

int64_t scratch_bytes(int64_t depth) {
  return (round_up(depth, 16) +
          (block_rows(depth, true, true) + kBlockSide) * row_words(ceil_div(depth, 4)) +
          packed::int8_group_words(round_up(depth, 64))) *
         4;
}

void multiply_all(Matrix a, int64_t rows, int64_t depth, std::span<const Int8Factor> factors,
                  FactorFinished finished, const Team& team, const float* input_factors) {
  const Instructions& unit = instructions();
  const TileUnit* tiles = rows > kMostDottedRows ? unit.tiles : nullptr;
  const bool has_dots = unit.byte_dots && has_byte_dots();
  const bool is_int4 = std::ranges::all_of(factors, &Int8Factor::is_int4);
  const bool is_few = rows <= kMostDottedRows;
  auto multiply = is_few ? dot_area<WidenedBytes> : multiply_area<ByVectors<WidenedBytes>>;
  if (has_dots) multiply = is_few ? dot_area<ByteDots> : multiply_area<ByVectors<ByteDots>>;
  if (tiles != nullptr) multiply = multiply_area<ByTiles>;
  int64_t groups = 0;
  for (const Int8Factor& factor : factors) groups += ceil_div(factor.cols, kGroup);
  if (rows == 0 || groups == 0) return;
  const double cycles = static_cast<double>((rows + 4) * groups * kGroup) *
                        static_cast<double>(depth + 32) / 4 / kLanes;
  const int64_t threads = team.worth(cycles);
  // A thread that keeps to its own rows finds them in its cache from layer to layer, but then it
  // has to read all the weights.
  const int64_t fewest = is_int4 ? kMostRows : tiles != nullptr ? 48 : 24;
  const int64_t ways = std::clamp<int64_t>(rows / fewest, 1, threads);
  const int64_t unit_rows = tiles != nullptr ? kTileSide : 1;
  const int64_t units = ceil_div(rows, unit_rows);
  const int64_t down = round_up(ceil_div(rows, block_rows(depth, tiles != nullptr, is_int4)), ways);
  const int64_t across = std::min(threads / ways, groups);
  // Others can take over a slow member's pieces, but each piece converts its rows again.
  const int64_t pieces = std::clamp<int64_t>(groups / across / (is_few ? 12 : 48), 1,
                                             Team::tasks_for(threads, cycles) / threads);
  const Problem problem{a, depth, factors, finished, input_factors};
  const auto task = [&](int64_t index, const Team& member) HWY_ATTR {
    const TileScope scope(tiles);
    const int64_t i = index / pieces % down;
    const int64_t j = index / pieces / down * pieces + index % pieces;
    const int64_t row = units * i / down * unit_rows;
    const int64_t end = std::min(units * (i + 1) / down * unit_rows, rows);
    const int64_t group = groups * j / (across * pieces);
    if (row == end) return;
    multiply(problem, {row, end - row, group, groups * (j + 1) / (across * pieces) - group},
             member.scratch<uint32_t>());
  };
  team.parallel_for(down * across * pieces, threads, task);
}

/// Packs group `index`. `column` has room for the depth, and some more, as floats and then as
/// bytes.
void pack_group(Matrix weights, int64_t depth, int64_t all_cols, int64_t index,
                const float* input_factors, uint32_t* packed, float* column) {
  const int64_t count = ceil_div(depth, 4);
  auto* words = reinterpret_cast<uint32_t*>(column + depth);
  auto* bytes = reinterpret_cast<uint8_t*>(words);
  packed += index * group_words(count);
  std::fill_n(packed, group_words(count), 0);
  for (int64_t c = 0; c < std::min(kGroup, all_cols - index * kGroup); ++c) {
    convert(weights.from(0, index * kGroup + c).transposed(), 1, depth, {column, depth, 1});
    for (int64_t k = 0; k < depth && input_factors != nullptr; ++k) column[k] /= input_factors[k];
    std::fill_n(words, count, 0);
    const auto [low, high] = range_of(column, depth);
    const float scale = usable(std::max(high, -low) / 127);
    int32_t total = 0;
    if (!std::isnan(scale)) {
      quantise(column, depth, scale, 128, bytes);
      for (int64_t k = 0; k < depth; ++k) total += static_cast<int8_t>(bytes[k] ^= 0x80U);
      std::fill(bytes + depth, bytes + 4 * count, 0);
    }
    packed[count * kGroup + c] = std::bit_cast<uint32_t>(scale);
    packed[(count + 1) * kGroup + c] = total;
    for (int64_t k = 0; k < count; ++k) packed[k * kGroup + c] = words[k];
  }
}

Instructions find_dots() { return {has_byte_dots(), has_pair_dots()}; }

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(scratch_bytes);
HWY_EXPORT(multiply_all);
HWY_EXPORT(pack_group);
HWY_EXPORT(find_dots);

Instructions dot_instructions() { return HWY_DYNAMIC_DISPATCH(find_dots)(); }

int64_t quantized_words(Precision precision, int64_t depth, int64_t cols) {
  if (precision == Precision::int4) return packed::Int4Layout(depth, cols).words();
  return ceil_div(cols, packed::kColumns) *
         packed::int8_group_words(precision == Precision::int8 ? depth : 2 * depth);
}

int64_t int8_scratch_bytes(int64_t depth) { return HWY_DYNAMIC_DISPATCH(scratch_bytes)(depth); }

void pack_int8(Matrix weights, int64_t depth, int64_t cols, uint32_t* packed, const Team& team,
               const float* input_factors) {
  team.parallel_for(ceil_div(cols, HWY_NAMESPACE::kGroup), [&](int64_t group, const Team& member) {
    HWY_DYNAMIC_DISPATCH(pack_group)(weights, depth, cols, group, input_factors, packed,
                                     member.scratch<float>());
  });
}

void int8_gemm(Matrix a, int64_t rows, int64_t depth, std::span<const Int8Factor> factors,
               FactorFinished finished, const Team& team, const float* input_factors) {
  HWY_DYNAMIC_DISPATCH(multiply_all)(a, rows, depth, factors, finished, team, input_factors);
}

}  // namespace strop::kernels
#endif
