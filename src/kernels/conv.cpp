#include "kernels/conv.h"

#include "base/layout.h"
#include "kernels/division.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/conv.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/finish-inl.h"
#include "kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

void pack(Matrix matrix, int64_t depth, int64_t cols, float* packed) {
  pack_panels(matrix, depth, cols, packed);
}

template <int64_t kRows, int64_t kVectors>
HWY_NOINLINE void multiply_and_finish(const Tile& tile, const float* panel,
                                      const FloatTarget& target) {
  with_sums<kRows, kVectors>(tile, panel, target);
}

template <int64_t kRows>
constexpr std::array kByWidth{multiply_and_finish<kRows, 1>, multiply_and_finish<kRows, 2>,
                              multiply_and_finish<kRows, 3>};

constexpr int64_t kMostPixels = 256;

int64_t panels_of(const Convolution& conv) {
  return ceil_div(conv.filters / conv.groups, kPanelWidth);
}

/// The operands of a run of pixels.
struct Strip {
  const Convolution& conv;
  const float* in;
  int64_t skipped;
  const float* packed;
  const Finish& finish;
};

/// The pixels' windows stay in the cache while the panels pass. The columns of `area` count the
/// panels of all the groups.
void convolve_block(const Strip& strip, Rectangle area, float* out) {
  const Convolution& conv = strip.conv;
  const int64_t own = conv.filters / conv.groups;
  const int64_t depth = conv.depth();
  const int64_t panels = panels_of(conv);
  const int64_t tiles = ceil_div(area.rows, kTileRows);
  const int64_t height = area.rows / tiles;
  const int64_t taller = area.rows % tiles;
  const bool is_cached = depth * conv.filters <= (32 << 10);
  const bool fetches_residual = strip.finish.residual != nullptr &&
                                area.cols == conv.groups * panels &&
                                area.row + 2 * area.rows <= conv.window.pixels();
  int64_t starts[kMostPixels + kTileRows];
  conv.locate(area.row, area.rows, starts);
  std::fill_n(starts + area.rows, kTileRows, starts[area.rows - 1]);

  Tile tile;
  tile.runs = conv.runs;
  tile.depth = conv.run_length;
  FloatTarget target{strip.finish, conv.filters};
  int64_t reported = -1;
  for (int64_t index = area.col; index < area.col + area.cols; ++index) {
    const int64_t group = index / panels;
    const int64_t col = panel_start(index % panels, own);
    const int64_t width = next_panel_width(own - col);
    const float* panel = strip.packed + group * packed_floats(depth, own) + col * depth;
    const int64_t channel = group * (conv.window.channels / conv.groups) - strip.skipped;
    target.area.col = group * own + col;
    target.area.cols = std::min(width, own - col);
    // The tiles of this panel share the fetching of the next, or of the next block's residual.
    const float* ahead = is_cached ? panel : panel + width * depth;
    int64_t share = is_cached ? 0 : width * depth / tiles;
    if (is_cached && fetches_residual) {
      share = area.rows * conv.filters / (tiles * area.cols);
      ahead = strip.finish.residual + (area.row + area.rows) * conv.filters +
              (index - area.col) * tiles * share;
    }
    tile.ahead_step = ceil_div(4 * share, std::max<int64_t>(depth, 1));
    for (int64_t t = 0, r = 0; t < tiles; ++t, r += target.area.rows) {
      for (int64_t i = 0; i < kTileRows; ++i) tile.rows[i] = strip.in + (starts[r + i] + channel);
      tile.ahead = ahead + t * share;
      target.area.row = area.row + r;
      target.area.rows = height + (t < taller ? 1 : 0);
      target.out = out + r * conv.filters + target.area.col;
      const auto& by_width =
          target.area.rows == kTileRows ? kByWidth<kTileRows> : kByWidth<kTileRows - 1>;
      by_width[width / kLanes - 1](tile, panel, target);
    }
    if (!strip.finish.rest) continue;
    if (reported < 0) reported = target.area.col;
    const int64_t done = target.area.col + target.area.cols - reported;
    if (done * area.rows < 2048 && index + 1 < area.col + area.cols) continue;
    (*strip.finish.rest)({area.row, area.rows, reported, done}, out + reported, conv.filters);
    reported += done;
  }
}

/// `out` is where the area's first pixel goes.
void convolve_area(const Strip& strip, Rectangle area, float* out) {
  // Filters that stay in the second-level cache cost little to read again.
  const Convolution& conv = strip.conv;
  const int64_t depth = conv.depth();
  const bool is_small = depth * area.cols * kPanelWidth <= (48 << 10);
  const int64_t per_pixel = std::max<int64_t>(std::min(depth, 4 * conv.window.channels), 1);
  const int64_t most =
      is_small ? 96 : std::clamp<int64_t>((96 << 10) / per_pixel / 8 * 8, 56, kMostPixels);
  const int64_t tiles = ceil_div(area.rows, kTileRows);
  const int64_t blocks = ceil_div(tiles, most / kTileRows);
  for (int64_t i = 0, row = 0; i < blocks; ++i) {
    const int64_t end = area.rows * (tiles * (i + 1) / blocks) / tiles;
    convolve_block(strip, {area.row + row, end - row, area.col, area.cols},
                   out + row * conv.filters);
    row = end;
  }
}

void convolve_pixels(const Convolution& conv, int64_t first, int64_t count, const float* in,
                     int64_t skipped, const float* packed, float* out, const Finish& finish) {
  convolve_area({conv, in, skipped, packed, finish},
                {first, count, 0, conv.groups * panels_of(conv)}, out);
}

void convolve(const Convolution& conv, int64_t pixels, const float* in, const float* packed,
              float* out, const Finish& finish, const Team& team) {
  const Window& w = conv.window;
  if (pixels == 0 || conv.filters == 0) return;
  const int64_t tiles = ceil_div(pixels, kTileRows);
  const auto weights = static_cast<double>(conv.depth() * conv.filters);
  const Division::Problem problem{.tiles = tiles,
                                  .panels = conv.groups * panels_of(conv),
                                  .image_bytes = 4.0 * static_cast<double>(pixels * w.channels),
                                  .filter_bytes = 4 * weights,
                                  .cycles = static_cast<double>(pixels) * weights / (2 * kLanes)};
  Division(problem, team).run(team, [&](const Rectangle& area, const Team&) HWY_ATTR {
    const int64_t row = pixels * area.row / tiles;
    const int64_t end = pixels * (area.row + area.rows) / tiles;
    convolve_area({conv, in, 0, packed, finish}, {row, end - row, area.col, area.cols},
                  out + row * conv.filters);
  });
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(pack);
HWY_EXPORT(convolve);
HWY_EXPORT(convolve_pixels);

int64_t packed_floats(int64_t depth, int64_t cols) { return depth * round_up(cols, 16); }

void pack_matrix(Matrix matrix, int64_t depth, int64_t cols, float* packed) {
  HWY_DYNAMIC_DISPATCH(pack)(matrix, depth, cols, packed);
}

Convolution::Convolution(const Window& window, int64_t filters, int64_t groups)
    : window(window), filters(filters), groups(groups) {
  const bool whole_lines = groups == 1 && window.x.dilation == 1;
  run_length = whole_lines ? window.x.size * window.channels : window.channels / groups;
  for (int64_t y = 0; y < window.y.size; ++y) {
    for (int64_t x = 0; x < (whole_lines ? 1 : window.x.size); ++x) {
      runs.push_back((y * window.y.dilation * window.x.in + x * window.x.dilation) *
                     window.channels);
    }
  }
}

void Convolution::locate(int64_t first, int64_t count, int64_t* starts) const {
  const Window& w = window;
  const int64_t step = w.x.stride * w.channels;
  int64_t x = first % w.x.out;
  for (int64_t line = first / w.x.out; count > 0; ++line, x = 0) {
    const int64_t start =
        (line / w.y.out * w.y.in + line % w.y.out * w.y.stride) * w.x.in * w.channels + x * step;
    const int64_t here = std::min(count, w.x.out - x);
    for (int64_t i = 0; i < here; ++i) starts[i] = start + i * step;
    starts += here;
    count -= here;
  }
}

void Convolution::run_first(int64_t pixels, const float* in, const float* packed, float* out,
                            const Finish& finish, const Team& team) const {
  HWY_DYNAMIC_DISPATCH(convolve)(*this, pixels, in, packed, out, finish, team);
}

void Convolution::run_pixels(int64_t first, int64_t count, const float* in, int64_t skipped,
                             const float* packed, float* out, const Finish& finish) const {
  HWY_DYNAMIC_DISPATCH(convolve_pixels)(*this, first, count, in, skipped, packed, out, finish);
}

}  // namespace strop::kernels
#endif
