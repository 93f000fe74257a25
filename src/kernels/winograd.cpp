#include "kernels/winograd.h"

#include <vector>

#include "base/layout.h"
#include "kernels/conv.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/winograd.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

// The transforms of Lavin and Gray (2016) interpolate at 0, 1, -1 and infinity for patches of 2,
// and also at 2 and -2 for patches of 4. Each works on one line of values, `step` apart.
template <int kPatch>
HWY_INLINE void transform_input(V* d, int64_t step) {
  const V d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step];
  if constexpr (kPatch == 2) {
    d[0] = hn::Sub(d0, d2);
    d[step] = hn::Add(d1, d2);
    d[2 * step] = hn::Sub(d2, d1);
    d[3 * step] = hn::Sub(d1, d3);
  } else {
    const V d4 = d[4 * step], d5 = d[5 * step];
    const V two = splat(2), four = splat(4), five = splat(5);
    const V even = hn::NegMulAdd(four, d2, d4), odd = hn::NegMulAdd(four, d1, d3);
    const V far_even = hn::Sub(d4, d2), far_odd = hn::Sub(d3, d1);
    d[0] = hn::MulAdd(four, d0, hn::NegMulAdd(five, d2, d4));
    d[step] = hn::Add(even, odd);
    d[2 * step] = hn::Sub(even, odd);
    d[3 * step] = hn::MulAdd(two, far_odd, far_even);
    d[4 * step] = hn::NegMulAdd(two, far_odd, far_even);
    d[5 * step] = hn::MulAdd(four, d1, hn::NegMulAdd(five, d3, d5));
  }
}

template <int kPatch>
HWY_INLINE void transform_output(V* m, int64_t step) {
  const V sum = hn::Add(m[step], m[2 * step]), difference = hn::Sub(m[step], m[2 * step]);
  if constexpr (kPatch == 2) {
    m[0] = hn::Add(m[0], sum);
    m[step] = hn::Sub(difference, m[3 * step]);
  } else {
    const V far_sum = hn::Add(m[3 * step], m[4 * step]);
    const V far_difference = hn::Sub(m[3 * step], m[4 * step]);
    m[0] = hn::Add(hn::Add(m[0], sum), far_sum);
    m[step] = hn::MulAdd(splat(2), far_difference, difference);
    m[2 * step] = hn::MulAdd(splat(4), far_sum, sum);
    m[3 * step] = hn::Add(hn::MulAdd(splat(8), far_difference, difference), m[5 * step]);
  }
}

/// Squares that are transformed and multiplied together.
struct Batch {
  const Winograd& conv;
  int64_t first;
  int64_t count;
  float* inputs;         // point x square x channel
  float* products;       // point x square x filter
  int64_t input_stride;  // Between points.
  int64_t product_stride;
};

int64_t squares_across(const Winograd& conv) { return ceil_div(conv.window.x.out, conv.patch); }
int64_t squares_down(const Winograd& conv) { return ceil_div(conv.window.y.out, conv.patch); }
int64_t points_of(const Winograd& conv) { return (conv.patch + 2) * (conv.patch + 2); }
int64_t all_squares(const Winograd& conv) {
  return conv.window.batch * squares_down(conv) * squares_across(conv);
}

/// An extra cache line keeps the points out of each other's cache sets.
int64_t point_stride(int64_t squares, int64_t width) { return squares * round_up(width, 16) + 16; }

int64_t batch_floats(const Winograd& conv, int64_t squares) {
  return points_of(conv) *
         (point_stride(squares, conv.window.channels) + point_stride(squares, conv.filters));
}

/// Small filters stay in each core's cache, so each thread takes small batches of its own. Large
/// ones come from memory: the team shares one large batch, and reads them once for it.
bool works_alone(const Winograd& conv) {
  return points_of(conv) * conv.window.channels * conv.filters <= (160 << 10) &&
         all_squares(conv) >= 64;
}

int64_t batch_squares(const Winograd& conv) {
  return works_alone(conv) ? 16 : std::min<int64_t>(round_up(all_squares(conv), 8), 128);
}

struct Place {
  int64_t image, y, x;
};

Place place_of(const Winograd& conv, int64_t square) {
  const int64_t line = square / squares_across(conv);
  return {line / squares_down(conv), line % squares_down(conv) * conv.patch,
          square % squares_across(conv) * conv.patch};
}

template <int kPatch>
void scatter_square(const Batch& batch, int64_t square, const float* in) {
  constexpr int64_t kSide = kPatch + 2;
  const Window& w = batch.conv.window;
  const Place place = place_of(batch.conv, batch.first + square);
  const float* pixels[kSide * kSide];
  for (int64_t i = 0; i < kSide * kSide; ++i) {
    const int64_t y = place.y + i / kSide - w.y.padding;
    const int64_t x = place.x + i % kSide - w.x.padding;
    const bool inside = y >= 0 && y < w.y.in && x >= 0 && x < w.x.in;
    pixels[i] = inside ? in + ((place.image * w.y.in + y) * w.x.in + x) * w.channels : nullptr;
  }
  float* to = batch.inputs + square * round_up(w.channels, 16);
  const int64_t stride = batch.input_stride;
  for_vectors(w.channels, [&](int64_t c, int64_t n) __attribute__((always_inline)) HWY_ATTR {
    V d[kSide * kSide];
#pragma GCC unroll 6
    for (int64_t y = 0; y < kSide; ++y) {
#pragma GCC unroll 6
      for (int64_t i = y * kSide; i < (y + 1) * kSide; ++i) {
        d[i] = pixels[i] != nullptr ? load(pixels[i] + c, n) : zero();
      }
      transform_input<kPatch>(d + y * kSide, 1);
    }
#pragma GCC unroll 6
    for (int64_t x = 0; x < kSide; ++x) {
      transform_input<kPatch>(d + x, kSide);
#pragma GCC unroll 6
      for (int64_t y = 0; y < kSide; ++y)
        store(d[y * kSide + x], to + (y * kSide + x) * stride + c);
    }
  });
}

void multiply_point(const Batch& batch, int64_t point, const float* packed) {
  const int64_t channels = batch.conv.window.channels;
  const int64_t filters = batch.conv.filters;
  const int64_t stride = round_up(filters, 16);
  const Matrix inputs{batch.inputs + point * batch.input_stride, round_up(channels, 16), 1};
  const float* panels = packed + point * packed_floats(channels, filters);
  Tile tile;
  tile.depth = channels;
  for_panels(filters, [&](int64_t col, int64_t width) HWY_ATTR {
    tile.ahead_step = width * 4 / ceil_div(batch.count, kTileRows);
    for (int64_t r = 0; r < batch.count; r += kTileRows) {
      tile.aim(inputs.from(r, 0), batch.count - r);
      tile.ahead =
          panels + (col + width) * channels + r / kTileRows * tile.ahead_step * channels / 4;
      multiply(tile, panels + col * channels, width,
               batch.products + point * batch.product_stride + r * stride + col, stride);
    }
  });
}

void convolve_pixel(const Winograd& conv, Place at, const float* in, const float* weights,
                    float* to) {
  const Window& w = conv.window;
  for (int64_t f = 0; f < conv.filters; ++f) {
    float sum = 0;
    for (int64_t tap = 0; tap < 9; ++tap) {
      const int64_t y = w.y.position(at.y, tap / 3);
      const int64_t x = w.x.position(at.x, tap % 3);
      const bool inside = y >= 0 && y < w.y.in && x >= 0 && x < w.x.in;
      for (int64_t c = 0; c < w.channels; ++c) {
        const float value =
            inside ? in[((at.image * w.y.in + y) * w.x.in + x) * w.channels + c] : 0;
        sum += value * weights[(f * w.channels + c) * 9 + tap];
      }
      if (sum != sum) break;
    }
    to[f] = sum;
  }
}

template <int kPatch>
void gather_square(const Batch& batch, int64_t square, const float* in, const float* weights,
                   float* out) {
  constexpr int64_t kSide = kPatch + 2;
  const Window& w = batch.conv.window;
  const int64_t filters = batch.conv.filters;
  const Place place = place_of(batch.conv, batch.first + square);
  const int64_t rows = std::min<int64_t>(kPatch, w.y.out - place.y);
  const int64_t cols = std::min<int64_t>(kPatch, w.x.out - place.x);
  const float* from = batch.products + square * round_up(filters, 16);
  float* to = out + ((place.image * w.y.out + place.y) * w.x.out + place.x) * filters;
  const int64_t stride = batch.product_stride;
  const int64_t line = w.x.out * filters;
  V poison = zero();
  for_vectors(filters, [&](int64_t f, int64_t n) __attribute__((always_inline)) HWY_ATTR {
    V m[kSide * kSide];
#pragma GCC unroll 6
    for (int64_t x = 0; x < kSide; ++x) {
#pragma GCC unroll 6
      for (int64_t y = 0; y < kSide; ++y)
        m[y * kSide + x] = load(from + (y * kSide + x) * stride + f);
      transform_output<kPatch>(m + x, kSide);
    }
#pragma GCC unroll 4
    for (int64_t y = 0; y < kPatch; ++y) {
      transform_output<kPatch>(m + y * kSide, 1);
#pragma GCC unroll 4
      for (int64_t x = 0; x < kPatch; ++x) {
        poison = hn::MulAdd(m[y * kSide + x], zero(), poison);
        if (y < rows && x < cols) store(m[y * kSide + x], to + y * line + x * filters + f, n);
      }
    }
  });
  if (HWY_LIKELY(hn::AllFalse(Floats(), hn::IsNaN(poison)))) return;
  for (int64_t y = 0; y < rows; ++y) {
    for (int64_t x = 0; x < cols; ++x) {
      convolve_pixel(batch.conv, {place.image, place.y + y, place.x + x}, in, weights,
                     to + y * line + x * filters);
    }
  }
}

/// Reports squares [begin, end), a line of pixels at a time.
void report(const Winograd& conv, int64_t begin, int64_t end, Finished finished) {
  const Window& w = conv.window;
  while (begin < end) {
    const Place place = place_of(conv, begin);
    const int64_t count = std::min(end - begin, squares_across(conv) - place.x / conv.patch);
    for (int64_t y = place.y; y < std::min(place.y + conv.patch, w.y.out); ++y) {
      finished({(place.image * w.y.out + y) * w.x.out + place.x,
                std::min(count * conv.patch, w.x.out - place.x), 0, conv.filters});
    }
    begin += count;
  }
}

void convolve(const Winograd& conv, const float* in, const float* packed, const float* weights,
              float* workspace, float* out, Finished finished, const Team& team) {
  const int64_t squares = all_squares(conv);
  const int64_t most = batch_squares(conv);
  const int64_t points = points_of(conv);
  const auto scatter = conv.patch == 2 ? scatter_square<2> : scatter_square<4>;
  const auto gather = conv.patch == 2 ? gather_square<2> : gather_square<4>;
  const auto run_batch = [&](int64_t index, float* memory, const Team& workers) HWY_ATTR {
    const int64_t input_stride = point_stride(most, conv.window.channels);
    const Batch batch{conv,
                      index * most,
                      std::min(most, squares - index * most),
                      memory,
                      memory + points * input_stride,
                      input_stride,
                      point_stride(most, conv.filters)};
    workers.split(batch.count, static_cast<double>(points * conv.window.channels) / 2,
                  [&](int64_t begin, int64_t end, const Team&) {
                    for (int64_t s = begin; s < end; ++s) scatter(batch, s, in);
                  });
    workers.parallel_for(points,
                         [&](int64_t point, const Team&) { multiply_point(batch, point, packed); });
    workers.split(batch.count, static_cast<double>(points * conv.filters) / 2,
                  [&](int64_t begin, int64_t end, const Team&) {
                    for (int64_t s = begin; s < end; ++s) gather(batch, s, in, weights, out);
                    report(conv, batch.first + begin, batch.first + end, finished);
                  });
  };
  if (squares == 0) return;
  if (works_alone(conv)) {
    team.parallel_for(ceil_div(squares, most), [&](int64_t index, const Team& member) {
      run_batch(index, member.scratch<float>(), member);
    });
  } else {
    for (int64_t index = 0; index * most < squares; ++index) run_batch(index, workspace, team);
  }
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(convolve);

int64_t Winograd::packed_floats(int64_t patch, int64_t channels, int64_t filters) {
  // Prefetching runs up to a panel ahead of the last one.
  return (patch + 2) * (patch + 2) * kernels::packed_floats(channels, filters) + 48 * channels;
}

void Winograd::pack(int64_t patch, const float* weights, int64_t channels, int64_t filters,
                    float* packed, const Team& team) {
  using Row = std::array<double, 3>;
  static constexpr std::array<Row, 4> kSmall{
      {{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}}};
  static constexpr std::array<Row, 6> kLarge{{{1. / 4, 0, 0},
                                              {-1. / 6, -1. / 6, -1. / 6},
                                              {-1. / 6, 1. / 6, -1. / 6},
                                              {1. / 24, 1. / 12, 1. / 6},
                                              {1. / 24, -1. / 12, 1. / 6},
                                              {0, 0, 1}}};
  const int64_t side = patch + 2;
  const Row* rows = patch == 2 ? kSmall.data() : kLarge.data();
  team.parallel_for(side * side, [&](int64_t point, const Team&) {
    std::array<double, 9> factors{};
    for (size_t tap = 0; tap < 9; ++tap)
      factors[tap] = rows[point / side][tap / 3] * rows[point % side][tap % 3];
    std::vector<float> matrix(filters * channels);
    for (size_t i = 0; i < matrix.size(); ++i) {
      double sum = 0;
      for (size_t tap = 0; tap < 9; ++tap) sum += factors[tap] * weights[i * 9 + tap];
      matrix[i] = static_cast<float>(sum);
    }
    pack_matrix({matrix.data(), 1, channels}, channels, filters,
                packed + point * kernels::packed_floats(channels, filters));
  });
}

int64_t Winograd::workspace_floats() const {
  using namespace HWY_NAMESPACE;
  return works_alone(*this) ? 0 : batch_floats(*this, batch_squares(*this));
}

int64_t Winograd::scratch_bytes() const {
  using namespace HWY_NAMESPACE;
  return works_alone(*this) ? batch_floats(*this, batch_squares(*this)) * 4 : 0;
}

void Winograd::run(const float* in, const float* packed, const float* weights, float* workspace,
                   float* out, Finished finished, const Team& team) const {
  HWY_DYNAMIC_DISPATCH(convolve)(*this, in, packed, weights, workspace, out, finished, team);
}

}  // namespace strop::kernels
#endif
