#include "kernels/winograd.h"

#include <array>

#include "base/layout.h"
#include "kernels/conv.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/winograd.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/finish-inl.h"
#include "kernels/tile-inl.h"
#include "kernels/winograd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

/// Small filters stay in each core's cache, so each thread takes small batches of its own. Large
/// ones come from memory: the team shares one large batch, and reads them once for it.
bool works_alone(const Winograd& conv) {
  return points_of(conv) * conv.window.channels * conv.filters <= (160 << 10) &&
         all_squares(conv) * conv.groups >= 64;
}

constexpr int64_t kMostSquares = 128;
constexpr uint16_t kWholeSquare = 0xffff;

int64_t batch_squares(const Winograd& conv) {
  return works_alone(conv) ? 16 : std::min(round_up(all_squares(conv), 8), kMostSquares);
}

/// The marks of `mark_exact_filters` lie after the last panel, in the room left for prefetching.
template <class Byte>
std::span<Byte> marks_in(Byte* packed, int64_t patch, int64_t channels, int64_t filters) {
  return {packed + 4 * (patch + 2) * (patch + 2) * packed_floats(channels, filters),
          static_cast<size_t>(std::min(filters, 192 * channels))};
}

/// Transforms up to a vector of filters for one channel. Its points go `stride` apart.
template <int kPatch>
void pack_vector(const SmallFilters& weights, int64_t filter, int64_t count, int64_t channel,
                 float* to, int64_t stride) {
  constexpr int64_t kSide = kPatch + 2;
  HWY_ALIGN float taps[9 * kLanes];
  transpose(weights.taps(filter, channel).as<const float>(), weights.filter_stride, count, 9, taps,
            kLanes, true);
  V g[kSide * kSide];
#pragma GCC unroll 3
  for (int64_t y = 0; y < 3; ++y) {
#pragma GCC unroll 3
    for (int64_t x = 0; x < 3; ++x)
      g[y * kSide + x] = load(taps + weights.place(3 * y + x) * kLanes);
    transform_filter<kPatch>(g + y * kSide, 1);
  }
#pragma GCC unroll 6
  for (int64_t x = 0; x < kSide; ++x) {
    transform_filter<kPatch>(g + x, kSide);
#pragma GCC unroll 6
    for (int64_t y = 0; y < kSide; ++y) store(g[y * kSide + x], to + (y * kSide + x) * stride);
  }
}

void pack_all(int64_t patch, const SmallFilters& weights, int64_t channels, int64_t filters,
              float* packed, const Team& team) {
  const auto pack = patch == 2 ? pack_vector<2> : pack_vector<4>;
  const int64_t stride = packed_floats(channels, filters);
  mark_exact_filters(weights, channels, filters,
                     marks_in(reinterpret_cast<uint8_t*>(packed), patch, channels, filters));
  team.split(channels, 16 * static_cast<double>(filters),
             [&](int64_t begin, int64_t end, const Team&) HWY_ATTR {
               for_panels(filters, [&](int64_t col, int64_t width) HWY_ATTR {
                 for (int64_t c = begin; c < end; ++c) {
                   for (int64_t f = 0; f < width; f += kLanes)
                     pack(weights, col + f, std::min(kLanes, filters - col - f), c,
                          packed + col * channels + c * width + f, stride);
                 }
               });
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

/// Returns whether it has taken the steps of `given`. It leaves them where results are in doubt.
template <int kPatch>
bool gather_square(const Batch& batch, int64_t square, Doubts doubts, const Finish& given,
                   DirectPixels& direct) {
  constexpr int64_t kSide = kPatch + 2;
  const Window& w = batch.conv.window;
  const int64_t filters = batch.conv.filters;
  const Place place = place_of(batch.conv, batch.first + square);
  const int64_t rows = std::min<int64_t>(kPatch, w.y.out - place.y);
  const int64_t cols = std::min<int64_t>(kPatch, w.x.out - place.x);
  const float* from = batch.products + square * round_up(filters, 16);
  const int64_t pixel = (place.image * w.y.out + place.y) * w.x.out + place.x;
  const int64_t pitch = batch.conv.out_pitch();
  float* to = direct.out + pixel * pitch;
  const Finish finish = doubts ? Finish() : given;
  const int64_t stride = batch.product_stride;
  const int64_t line = w.x.out * pitch;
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
      V sums[kPatch][1];
#pragma GCC unroll 4
      for (int64_t x = 0; x < kPatch; ++x) {
        sums[x][0] = m[y * kSide + x];
        poison = hn::MulAdd(sums[x][0], zero(), poison);
      }
      const Rectangle area{pixel + y * w.x.out, cols, batch.first_filter + f, n};
      if (y < rows) FloatTarget{finish, pitch, to + y * line + f, area}(sums);
    }
  });
  if (!hn::AllFalse(Floats(), hn::IsNaN(poison))) doubts = {.direct = kWholeSquare};
  if (HWY_LIKELY(!doubts)) return true;
  for (int64_t i = 0; i < kPatch * kPatch; ++i) {
    if ((doubts.zeros >> i & 1) != 0)
      fill_floats(0, filters, to + i / kPatch * line + i % kPatch * pitch);
  }
  direct.add(place, doubts.direct);
  return false;
}

/// Calls `body(area, its first result)` for its squares [begin, end), a line of pixels at a time.
template <class Body>
void for_lines(const Batch& batch, int64_t begin, int64_t end, float* out, const Body& body) {
  const Winograd& conv = batch.conv;
  const Window& w = conv.window;
  while (begin < end) {
    const Place place = place_of(conv, batch.first + begin);
    const int64_t count = std::min(end - begin, squares_across(conv) - place.x / conv.patch);
    for (int64_t y = place.y; y < std::min(place.y + conv.patch, w.y.out); ++y) {
      const int64_t pixel = (place.image * w.y.out + y) * w.x.out + place.x;
      body({pixel, std::min(count * conv.patch, w.x.out - place.x), batch.first_filter,
            conv.filters},
           out + pixel * conv.out_pitch());
    }
    begin += count;
  }
}

/// For up to four pixels whose sums are in memory.
void finish_stored(const Finish& finish, const Rectangle& area, float* out, int64_t pitch) {
  for (int64_t f = 0; f < area.cols; f += kLanes) {
    V sums[4][1];
    for (int64_t r = 0; r < 4; ++r)
      sums[r][0] = r < area.rows ? load(out + r * pitch + f, area.cols - f) : zero();
    FloatTarget{finish, pitch, out + f, {area.row, area.rows, area.col + f, area.cols - f}}(sums);
  }
}

/// All but `finish` are those of the batch's group.
void convolve_batch(const Batch& batch, const float* in, const float* packed,
                    const SmallFilters& weights, float* out, const Finish& finish,
                    const Team& team) {
  const Winograd& conv = batch.conv;
  const int64_t points = points_of(conv);
  const int64_t pitch = conv.out_pitch();
  const auto scatter = conv.patch == 2 ? scatter_square<2> : scatter_square<4>;
  const auto gather = conv.patch == 2 ? gather_square<2> : gather_square<4>;
  const auto marks = marks_in(reinterpret_cast<const uint8_t*>(packed), conv.patch,
                              conv.window.channels, conv.filters);
  const bool has_marks = std::ranges::count(marks, 0) < std::ssize(marks);
  std::array<Doubts, kMostSquares> doubts;
  team.split(batch.count, static_cast<double>(points * conv.window.channels) / 2,
             [&](int64_t begin, int64_t end, const Team&) {
               for (int64_t s = begin; s < end; ++s) doubts[s] = scatter(batch, s, in);
             });
  team.parallel_for(points,
                    [&](int64_t point, const Team&) { multiply_point(batch, point, packed); });
  team.split(
      batch.count, static_cast<double>(points * conv.filters) / 2,
      [&](int64_t begin, int64_t end, const Team&) {
        DirectPixels doubted(conv, in, weights, out);
        DirectPixels marked(conv, in, weights, out, marks);
        std::array<bool, kMostSquares> is_finished;
        for (int64_t s = begin; s < end; ++s) {
          is_finished[s] = gather(batch, s, doubts[s], has_marks ? Finish() : finish, doubted);
          if (has_marks) marked.add(place_of(conv, batch.first + s), kWholeSquare);
        }
        doubted.flush();
        marked.flush();
        for (int64_t s = begin; s < end; ++s) {
          if (is_finished[s] && !has_marks) continue;
          for_lines(batch, s, s + 1, out, [&](const Rectangle& area, float* at) {
            finish_stored(finish, area, at, pitch);
          });
        }
        if (!finish.rest) return;
        for_lines(batch, begin, end, out,
                  [&](const Rectangle& area, float* at) { (*finish.rest)(area, at, pitch); });
      });
}

void convolve(const Winograd& conv, const float* in, const float* packed,
              const SmallFilters& weights, float* workspace, float* out, const Finish& finish,
              const Team& team) {
  const int64_t squares = all_squares(conv);
  if (squares == 0) return;
  const int64_t channels = conv.window.channels;
  const int64_t most = batch_squares(conv);
  const int64_t batches = ceil_div(squares, most);
  const auto run_batch = [&](int64_t index, float* memory, const Team& workers) HWY_ATTR {
    const int64_t group = index / batches;
    const int64_t first = index % batches * most;
    const int64_t input_stride = point_stride(most, channels);
    const Batch batch{conv,
                      first,
                      std::min(most, squares - first),
                      memory,
                      memory + points_of(conv) * input_stride,
                      input_stride,
                      point_stride(most, conv.filters),
                      group * conv.filters};
    convolve_batch(batch, in + group * channels,
                   packed + group * Winograd::packed_floats(conv.patch, channels, conv.filters),
                   weights.from(batch.first_filter), out + batch.first_filter, finish, workers);
  };
  if (works_alone(conv)) {
    team.parallel_for(conv.groups * batches, [&](int64_t index, const Team& member) {
      run_batch(index, member.scratch<float>(), member);
    });
  } else {
    for (int64_t index = 0; index < conv.groups * batches; ++index)
      run_batch(index, workspace, team);
  }
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(convolve);
HWY_EXPORT(pack_all);

int64_t Winograd::packed_floats(int64_t patch, int64_t channels, int64_t filters) {
  // Prefetching runs up to a panel ahead of the last one.
  return (patch + 2) * (patch + 2) * kernels::packed_floats(channels, filters) + 48 * channels;
}

void Winograd::pack(int64_t patch, const SmallFilters& weights, int64_t channels, int64_t filters,
                    float* packed, const Team& team) {
  HWY_DYNAMIC_DISPATCH(pack_all)(patch, weights, channels, filters, packed, team);
}

int64_t Winograd::workspace_floats() const {
  using namespace HWY_NAMESPACE;
  return works_alone(*this) ? 0 : batch_floats(*this, batch_squares(*this));
}

int64_t Winograd::scratch_bytes() const {
  using namespace HWY_NAMESPACE;
  return works_alone(*this) ? batch_floats(*this, batch_squares(*this)) * 4 : 0;
}

void Winograd::run(const float* in, const float* packed, const SmallFilters& weights,
                   float* workspace, float* out, const Finish& finish, const Team& team) const {
  HWY_DYNAMIC_DISPATCH(convolve)(*this, in, packed, weights, workspace, out, finish, team);
}

}  // namespace strop::kernels
#endif
