// The register tile behind every matrix product, convolution and attention.
#if defined(STROP_KERNELS_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STROP_KERNELS_TILE_INL_H
#undef STROP_KERNELS_TILE_INL_H
#else
#define STROP_KERNELS_TILE_INL_H
#endif

#include <span>

#include "base/layout.h"
#include "kernels/convert.h"
#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {

// A tile multiplies rows that are read where they lie, one broadcast float at a time, by a packed
// *panel* up to three vectors wide. With 16 registers, 4 x 3 sums, 3 panel vectors and a broadcast
// fill them all; with 32, 8 x 3 fit. Two FMA units with a latency of 4 need 8 independent sums.
// More than 8 rows would overflow a set of the first-level cache when their stride is a power of
// two.
inline constexpr int64_t kTileRows = kManyRegisters ? 8 : 4;
inline constexpr int64_t kPanelVectors = 3;
inline constexpr int64_t kPanelWidth = kPanelVectors * kLanes;

/// The width of the next panel when `left` columns remain: whole vectors, and 2 + 2 before 3 + 1.
HWY_INLINE int64_t next_panel_width(int64_t left) {
  const int64_t vectors = ceil_div(left, kLanes);
  return kLanes * (vectors == 4 ? 2 : std::min(vectors, kPanelVectors));
}

/// The first column of a panel, of those that `cols` columns make.
HWY_INLINE int64_t panel_start(int64_t index, int64_t cols) {
  const bool is_short_last = index > 0 && ceil_div(cols, kLanes) == index * kPanelVectors + 1;
  return index * kPanelWidth - (is_short_last ? kLanes : 0);
}

/// Calls `body(col, width)` for each panel of `cols` columns. Packed, a panel starts at
/// `col * depth` and holds `depth` rows of `width` floats.
template <class Body>
HWY_INLINE void for_panels(int64_t cols, const Body& body) {
  for (int64_t col = 0; col < cols;) {
    const int64_t width = next_panel_width(cols - col);
    body(col, width);
    col += width;
  }
}

/// Packs `depth` x `cols` of `source` as one panel, with zeros up to `width`.
inline HWY_NOINLINE HWY_MAYBE_UNUSED void pack_panel(Matrix source, int64_t depth, int64_t cols,
                                                     int64_t width, float* panel) {
  if (source.type != DType::f32) {
    for (int64_t k = 0; k < depth && cols < width; ++k)
      store(zero(), panel + (k + 1) * width - kLanes);
    convert(source, depth, cols, {panel, width, 1});
  } else if (source.col_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t i = 0; i < width; i += kLanes) {
        store(load(source.at(k, 0) + i, cols - i), panel + k * width + i);
      }
    }
  } else if (source.row_stride == 1) {
    transpose(source.at(0, 0), source.col_stride, cols, depth, panel, width, true);
  } else {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t i = 0; i < width; ++i) panel[k * width + i] = i < cols ? *source.at(k, i) : 0;
    }
  }
}

HWY_INLINE void pack_panels(Matrix source, int64_t depth, int64_t cols, float* packed) {
  for_panels(cols, [&](int64_t col, int64_t width) HWY_ATTR {
    pack_panel(source.from(0, col), depth, std::min(width, cols - col), width,
               packed + col * depth);
  });
}

inline constexpr int64_t kOneRun[] = {0};

struct Tile {
  const float* rows[kTileRows];
  int64_t step = 1;  ///< Between a row's elements.
  /// A row is read as runs of `depth` elements, which start at these offsets.
  std::span<const int64_t> runs = kOneRun;
  int64_t depth = 0;
  bool accumulate = false;
  /// Memory that a later tile will need: `ahead_step` bytes of it are fetched per element.
  const void* ahead = nullptr;
  int64_t ahead_step = 0;

  /// Points at `count` rows of a float32 `matrix`. Missing rows repeat the last.
  HWY_INLINE void aim(Matrix matrix, int64_t count) {
    for (int64_t r = 0; r < kTileRows; ++r) rows[r] = matrix.at(std::min(r, count - 1), 0);
    step = matrix.col_stride;
  }
};

/// Adjacent elements in half precision, as many as a tile's rows have, for a later tile. A tile
/// leaves the ports that widen idle, so it does that on the way at next to no cost.
template <class T>
struct Widening {
  const T* from;
  float* to;
};

/// Gives `take` the sums of the first `kRows` rows, in registers. With `kPacks`, the panel is read
/// from `source`, and is packed on the way.
template <int64_t kRows, int64_t kVectors, bool kPacks = false, class Panel, class T = float>
HWY_INLINE void with_sums(const Tile& tile, Panel* panel, const auto& take,
                          const float* source = nullptr, int64_t source_stride = 0,
                          Widening<T> widening = {}) {
  [[maybe_unused]] int64_t widened = 0;
  V sums[kRows][kVectors];
  const float* rows[kRows];
#pragma GCC unroll 8
  for (int64_t r = 0; r < kRows; ++r) {
    rows[r] = tile.rows[r];
#pragma GCC unroll 3
    for (int64_t v = 0; v < kVectors; ++v) sums[r][v] = zero();
  }
  // An integer, because it may run past the end of what it points into.
  auto ahead = reinterpret_cast<uintptr_t>(tile.ahead != nullptr ? tile.ahead : panel);
  const int64_t ahead_step = tile.ahead_step;
  const int64_t step = tile.step;
  const auto fetch = [&](int64_t steps) __attribute__((always_inline)) HWY_ATTR {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);  // NOLINT(*-int-to-ptr)
    ahead += steps * ahead_step;
    if constexpr (Short<T>) {
      if (steps != 2) return;
#pragma GCC unroll 8
      for (int64_t i = 0; i < 2 * kTileRows; i += kLanes, widened += kLanes)
        store(load(widening.from + widened), widening.to + widened);
    }
  };
  const auto add = [&](int64_t at) __attribute__((always_inline)) HWY_ATTR {
    V columns[kVectors];
#pragma GCC unroll 3
    for (int64_t v = 0; v < kVectors; ++v) {
      columns[v] = load((kPacks ? source : panel) + v * kLanes);
      if constexpr (kPacks) store(columns[v], panel + v * kLanes);
    }
#pragma GCC unroll 8
    for (int64_t r = 0; r < kRows; ++r) {
      const V factor = splat(rows[r][at]);
#pragma GCC unroll 3
      for (int64_t v = 0; v < kVectors; ++v)
        sums[r][v] = hn::MulAdd(factor, columns[v], sums[r][v]);
    }
    panel += kVectors * kLanes;
    if constexpr (kPacks) source += source_stride;
  };
  for (int64_t at : tile.runs) {
    const float* end = panel + tile.depth * kVectors * kLanes;
    // With one vector, decoding sets the pace. An FMA takes its broadcast from memory at no cost,
    // but only if the address has no index, so the compiler is kept from making one.
    if (kVectors == 1 && step == 1 && ahead_step <= 32) {
      constexpr int64_t kUnrolled = 8;
      for (int64_t r = 0; r < kRows; ++r) rows[r] = tile.rows[r] + at;
      for (at = 0; end - panel >= kUnrolled * kLanes;) {
#pragma GCC unroll 8
        for (int64_t k = 0; k < kUnrolled; ++k) {
          if (k % 2 == 0) fetch(2);
          add(k);
        }
#pragma GCC unroll 8
        for (auto& row : rows) asm("" : "=r"(row) : "0"(row + kUnrolled));
      }
    }
    // A panel may come from the second-level cache, too fast for the processor to fetch unaided.
    if (kVectors > 1 && !kPacks && step == 1 && ahead_step <= 32 && tile.depth >= 24) {
      constexpr int64_t kStep = kVectors * kLanes;
      constexpr int64_t kLine = 16;
      while (end - panel >= 4 * kStep) {
#pragma GCC unroll 4
        for (int64_t k = 0; k < 4; ++k) {
          if (k % 2 == 0) fetch(2);
#pragma GCC unroll 3
          for (int64_t i = round_up(k * kStep, kLine) - k * kStep; i < kStep; i += kLine)
            __builtin_prefetch(panel + 8 * kStep + i);
          add(at + k);
        }
        at += 4;
      }
    }
    while (panel != end) {
      fetch(1);
      add(at);
      at += step;
    }
  }
  take(sums);
  if constexpr (Short<T>)
    copy_floats(widening.from + widened, kTileRows * tile.depth - widened, widening.to + widened);
}

template <int64_t kVectors, bool kPacks = false, class Panel, class T = float>
HWY_NOINLINE void multiply_vectors(const Tile& tile, Panel* panel, float* out, int64_t stride,
                                   const float* source = nullptr, int64_t source_stride = 0,
                                   Widening<T> widening = {}) {
  const auto put = [&](const auto& sums) __attribute__((always_inline)) HWY_ATTR {
    const bool accumulate = tile.accumulate;
#pragma GCC unroll 8
    for (int64_t r = 0; r < kTileRows; ++r) {
#pragma GCC unroll 3
      for (int64_t v = 0; v < kVectors; ++v) {
        float* to = out + r * stride + v * kLanes;
        store(accumulate ? hn::Add(sums[r][v], load(to)) : sums[r][v], to);
      }
    }
  };
  with_sums<kTileRows, kVectors, kPacks>(tile, panel, put, source, source_stride, widening);
}

/// Writes all kTileRows x `width` results.
template <class T = float>
HWY_INLINE void multiply(const Tile& tile, const float* panel, int64_t width, float* out,
                         int64_t stride, Widening<T> widening = {}) {
  if (width == 3 * kLanes)
    return multiply_vectors<3>(tile, panel, out, stride, nullptr, 0, widening);
  if (width == 2 * kLanes)
    return multiply_vectors<2>(tile, panel, out, stride, nullptr, 0, widening);
  multiply_vectors<1>(tile, panel, out, stride, nullptr, 0, widening);
}

/// Writes no more than `rows` x `cols` results.
inline HWY_MAYBE_UNUSED void multiply(const Tile& tile, const float* panel, int64_t width,
                                      float* out, int64_t stride, int64_t rows, int64_t cols) {
  if (rows >= kTileRows && cols >= width) return multiply(tile, panel, width, out, stride);
  HWY_ALIGN float whole[kTileRows * kPanelWidth];
  Tile fresh = tile;
  fresh.accumulate = false;
  multiply(fresh, panel, width, whole, width);
  for (int64_t r = 0; r < std::min(rows, kTileRows); ++r) {
    float* to = out + r * stride;
    for_vectors(std::min(cols, width), [&](int64_t i, int64_t n) HWY_ATTR {
      const V v = load(whole + r * width + i);
      store(tile.accumulate ? hn::Add(v, load(to + i, n)) : v, to + i, n);
    });
  }
}

/// out[r][c] = row r of `a` times row c of `b`, for up to kRows x kCols pairs; both are read along
/// the rows. The c are multiples of `gap`, below `cols`.
template <int64_t kRows, int64_t kCols, class T>
HWY_INLINE void dot_tile(Matrix a, int64_t rows, Matrix b, int64_t cols, int64_t gap, int64_t depth,
                         float* out, int64_t stride) {
  V sums[kRows][kCols];
  const T* weights[kCols];
  const float* inputs[kRows];
#pragma GCC unroll 8
  for (int64_t c = 0; c < kCols; ++c) {
    weights[c] = b.at<T>(c * gap < cols ? c * gap : 0, 0);
#pragma GCC unroll 4
    for (int64_t r = 0; r < kRows; ++r) {
      sums[r][c] = zero();
      inputs[r] = a.at(std::min(r, rows - 1), 0);
    }
  }
  for_vectors(depth, [&](int64_t k, int64_t n) __attribute__((always_inline)) HWY_ATTR {
    V x[kRows];
#pragma GCC unroll 4
    for (int64_t r = 0; r < kRows; ++r) x[r] = load(inputs[r] + k, n);
#pragma GCC unroll 8
    for (int64_t c = 0; c < kCols; ++c) {
      const V w = load(weights[c] + k, n);
      __builtin_prefetch(reinterpret_cast<const char*>(weights[c] + k) + 512, 0, 3);
#pragma GCC unroll 4
      for (int64_t r = 0; r < kRows; ++r) sums[r][c] = hn::MulAdd(x[r], w, sums[r][c]);
    }
  });
#pragma GCC unroll 4
  for (int64_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int64_t c = 0; c < kCols; ++c) {
      if (r < rows && c * gap < cols) out[r * stride + c * gap] = sum_of(sums[r][c]);
    }
  }
}

/// A tile's rows of `b` lie far apart, so that each goes on through memory as a stream of its own.
/// A core gets half as much again from eight streams as from one.
template <int64_t kRows, int64_t kCols, class T>
HWY_NOINLINE void dot_streams(Matrix a, int64_t rows, Matrix b, int64_t cols, int64_t depth,
                              float* out, int64_t stride) {
  const int64_t gap = ceil_div(cols, kCols);
  for (int64_t c = 0; c < gap; ++c) {
    for (int64_t r = 0; r < rows; r += kRows) {
      dot_tile<kRows, kCols, T>(a.from<float>(r, 0), rows - r, b.from<T>(c, 0), cols - c, gap,
                                depth, out + r * stride + c, stride);
    }
  }
}

template <class T>
HWY_INLINE void dot_rows_as(Matrix a, int64_t rows, Matrix b, int64_t cols, int64_t depth,
                            float* out, int64_t stride) {
  const auto dot = rows == 1   ? dot_streams<1, 8, T>
                   : rows == 2 ? dot_streams<2, 6, T>
                               : dot_streams<kTileRows / 2, 6, T>;
  dot(a, rows, b, cols, depth, out, stride);
}

template <class T>
HWY_NOINLINE void combine_rows_as(Matrix a, int64_t rows, Matrix b, int64_t cols, int64_t depth,
                                  float* out, int64_t stride) {
  constexpr int64_t kGroup = 8;
  for (int64_t r = 0; r < rows; ++r) fill_floats(0, cols, out + r * stride);
  const auto add = [&](int64_t k, auto group) HWY_ATTR {
    for (int64_t r = 0; r < rows; ++r) {
      V factors[group.value];
#pragma GCC unroll 8
      for (int64_t g = 0; g < group.value; ++g) factors[g] = splat(*a.at(r, k + g));
      float* to = out + r * stride;
      const T* from = b.at<T>(k, 0);
      const int64_t step = b.row_stride;
      for_vectors(cols, [&](int64_t i, int64_t n) __attribute__((always_inline)) HWY_ATTR {
        V sum = hn::Mul(factors[0], load(from + i, n));
#pragma GCC unroll 8
        for (int64_t g = 1; g < group.value; ++g) {
          sum = hn::MulAdd(factors[g], load(from + g * step + i, n), sum);
        }
        store(hn::Add(sum, load(to + i, n)), to + i, n);
      });
    }
  };
  int64_t k = 0;
  for (; k + kGroup <= depth; k += kGroup) add(k, std::integral_constant<int64_t, kGroup>());
  for (; k < depth; ++k) add(k, std::integral_constant<int64_t, 1>());
}

/// out = a b^T by dot products, with nothing packed: for few rows or few columns. `a` is float32.
HWY_INLINE void dot_rows(Matrix a, int64_t rows, Matrix b, int64_t cols, int64_t depth, float* out,
                         int64_t stride) {
  with_storage(b.type, [&]<class T>(T) { dot_rows_as<T>(a, rows, b, cols, depth, out, stride); });
}

/// out = a b as sums of scaled rows of `b`, which is read once, in order: for few rows of `a`,
/// which is float32.
HWY_INLINE void combine_rows(Matrix a, int64_t rows, Matrix b, int64_t cols, int64_t depth,
                             float* out, int64_t stride) {
  with_storage(b.type,
               [&]<class T>(T) { combine_rows_as<T>(a, rows, b, cols, depth, out, stride); });
}

}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
