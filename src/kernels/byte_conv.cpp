#include "kernels/byte_conv.h"

#include <cstring>

#include "kernels/division.h"
#include "kernels/instructions.h"
#include "kernels/packed_layout.h"
#include "kernels/pad_image.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/byte_conv.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/byte_sink-inl.h"
#include "kernels/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kPanel = packed::kColumns;
constexpr int64_t kMostPixels = 288;
static_assert(kPanel == ByteSink::kWidest);

/// Pixels of one image, and one panel of filters.
struct Block {
  const Convolution& conv;
  const uint32_t* in;
  const int64_t* starts;  // Of the windows; a few past the last repeat it.
  int64_t pixel;
  int64_t rows;
  const uint32_t* panel;
  int64_t cols;
  bool fetches;  // The next panel.
};

/// Leaves the sums of a tile in `out`, a panel's width to a row.
template <class Dot, int64_t kRows, int64_t kVectors>
HWY_NOINLINE void multiply_words(const Block& block, const int64_t* starts, const uint32_t* weights,
                                 uintptr_t ahead, int64_t ahead_step, int32_t* out) {
  W sums[kRows][kVectors];
  for_sums<kRows, kVectors>([&](int64_t r, int64_t v) __attribute__((always_inline))
                            HWY_ATTR { sums[r][v] = hn::Zero(Ints()); });
  const uint32_t* rows[kRows];
#pragma GCC unroll 6
  for (int64_t r = 0; r < kRows; ++r) rows[r] = block.in + starts[r];
  const int64_t length = block.conv.run_length;
  for (const int64_t run : block.conv.runs) {
    for (int64_t at = run; at < run + length; ++at, weights += kPanel, ahead += ahead_step) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);  // NOLINT(*-int-to-ptr)
      typename Dot::Ready columns[kVectors] = {};
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) {
        columns[v] =
            Dot::weights(hn::LoadU(Ints(), reinterpret_cast<const int32_t*>(weights) + v * kLanes));
      }
#pragma GCC unroll 6
      for (int64_t r = 0; r < kRows; ++r) {
        W word = hn::Set(Ints(), static_cast<int32_t>(rows[r][at]));
        if constexpr (Dot::kBias != 0)
          word = hn::Xor(word, hn::Set(Ints(), static_cast<int32_t>(0x80808080U)));
        const auto input = Dot::inputs(word);
#pragma GCC unroll 4
        for (int64_t v = 0; v < kVectors; ++v) sums[r][v] = Dot::add(sums[r][v], input, columns[v]);
      }
    }
  }
  for_sums<kRows, kVectors>([&](int64_t r, int64_t v) __attribute__((always_inline)) HWY_ATTR {
    hn::StoreU(sums[r][v], Ints(), out + r * kPanel + v * kLanes);
  });
}

template <class Dot>
struct ByDots {
  static constexpr int kBias = Dot::kBias;
  static constexpr int64_t kRows = Dot::kRows;

  static void prepare(const Block& /*block*/, uint32_t* /*scratch*/) {}

  static void multiply(const Block& block, uint32_t* /*scratch*/, ByteSink& sink) {
    constexpr int64_t kWidth = Dot::kVectors * kLanes;
    HWY_ALIGN int32_t sums[kRows * kPanel];
    const int64_t tiles = ceil_div(block.rows, kRows);
    const int64_t height = block.rows / tiles;
    const int64_t taller = block.rows % tiles;
    const int64_t words = block.conv.depth();
    const int64_t step =
        block.fetches ? std::min<int64_t>(ceil_div(4 * kPanel, tiles * (kPanel / kWidth)), 64) : 0;
    auto ahead = reinterpret_cast<uintptr_t>(block.panel) +
                 (block.fetches ? 4 * packed::int8_group_words(4 * words) : 0);
    for (int64_t t = 0, r = 0; t < tiles; ++t) {
      const int64_t rows = height + (t < taller ? 1 : 0);
      for (int64_t c = 0; c < block.cols; c += kWidth, ahead += step * words) {
        const auto tile = block.cols - c <= kWidth / 2
                              ? multiply_words<Dot, kRows, Dot::kVectors / 2>
                          : rows == kRows ? multiply_words<Dot, kRows, Dot::kVectors>
                                          : multiply_words<Dot, kRows - 1, Dot::kVectors>;
        tile(block, block.starts + r, block.panel + c, ahead, step, sums + c);
      }
      sink.take(sums, kPanel, block.pixel + r, rows);
      r += rows;
    }
  }
};

/// A tile's rows have to lie at even distances, so the windows are copied out first.
struct ByTiles {
  static constexpr int kBias = 0;
  static constexpr int64_t kRows = kBlockSide;

  /// An odd number of cache lines.
  static int64_t stride(int64_t words) { return (ceil_div(words, kTileSide) | 1) * kTileSide; }

  static void prepare(const Block& block, uint32_t* windows) {
    const Convolution& conv = block.conv;
    for (int64_t r = 0; r < block.rows; ++r) {
      uint32_t* to = windows + r * stride(conv.depth());
      for (const int64_t run : conv.runs)
        to = std::copy_n(block.in + block.starts[r] + run, conv.run_length, to);
    }
  }

  /// What lies past the last row, or past a row's last word, is read and does not count.
  static void multiply(const Block& block, uint32_t* windows, ByteSink& sink) {
    const int64_t words = block.conv.depth();
    const int64_t whole = words / kTileSide * kTileSide;
    alignas(64) int32_t sums[kBlockSide * kPanel];
    alignas(64) uint32_t rest[kTileSide * kPanel];
    if (whole < words) {
      std::fill(std::copy_n(block.panel + whole * kPanel, (words - whole) * kPanel, rest),
                std::end(rest), 0);
    }
    const int64_t step = block.fetches ? ceil_div(2 * kPanel, ceil_div(block.rows, kRows)) : 0;
    auto ahead = reinterpret_cast<uintptr_t>(block.panel) + 4 * packed::int8_group_words(4 * words);
    for (int64_t r = 0; r < block.rows; r += kRows) {
      for (int64_t c = 0; c < block.cols; c += kBlockSide, ahead += step * words) {
        BlockProduct product{.rows = windows + r * stride(words),
                             .row_stride = stride(words),
                             .panel = block.panel + c,
                             .panel_stride = kPanel,
                             .panel_tile_stride = kTileSide,
                             .words = whole,
                             .pieces = 1,
                             .is_tall = block.rows - r > kTileSide,
                             .is_wide = true,
                             .sums = sums + c,
                             .sums_stride = kPanel,
                             .ahead = ahead,
                             .ahead_step = step * kTileSide};
        instructions().tiles->multiply_bytes(product);
        if (whole == words) continue;
        product.rows += whole;
        product.panel = rest + c;
        product.words = kTileSide;
        product.accumulates = true;
        instructions().tiles->multiply_bytes(product);
      }
      sink.take(sums, kPanel, block.pixel + r, std::min(kRows, block.rows - r));
    }
  }
};

/// A block's windows stay in the second-level cache, beside the filters that pass them.
int64_t most_pixels(const Convolution& conv) {
  return std::clamp<int64_t>((64 << 10) / conv.depth() / 96, 1, kMostPixels / 96) * 96;
}

struct Layer {
  const Convolution& conv;
  const uint32_t* in;
  const ByteScale* scales;
  const uint32_t* packed;
  const ByteFinish& out;
};

/// The rows of `area` are pixels of one image, and its columns are panels.
template <class By>
void convolve_block(const Layer& layer, int64_t image, Rectangle area, uint32_t* scratch) {
  const Convolution& conv = layer.conv;
  const int64_t words = conv.depth();
  const ByteScale scale{layer.scales[image].step, layer.scales[image].zero};
  int64_t starts[kMostPixels + 8];
  conv.locate(area.row, area.rows, starts);
  std::fill_n(starts + area.rows, 8, starts[area.rows - 1]);
  Block block{conv, layer.in, starts, area.row, area.rows};
  block.fetches = words * conv.filters > (16 << 10);
  By::prepare(block, scratch);
  for (int64_t index = area.col; index < area.col + area.cols; ++index) {
    block.panel = layer.packed + index * packed::int8_group_words(4 * words);
    block.cols = std::min(kPanel, conv.filters - index * kPanel);
    const uint32_t* tail = block.panel + words * kPanel;
    ByteSink sink(layer.out, conv.filters, image, index * kPanel, [&](int64_t i, int64_t) HWY_ATTR {
      const V unit = hn::Mul(load(reinterpret_cast<const float*>(tail) + i), splat(scale.step));
      const V total = hn::ConvertTo(
          Floats(), hn::LoadU(Ints(), reinterpret_cast<const int32_t*>(tail) + kPanel + i));
      return Affine{unit, hn::Mul(hn::Mul(total, splat(By::kBias - scale.zero)), unit)};
    });
    By::multiply(block, scratch, sink);
  }
}

template <class By>
void convolve_images(const Layer& layer, int64_t first, int64_t count, const Team& team) {
  const Convolution& conv = layer.conv;
  const int64_t pixels = conv.window.y.out * conv.window.x.out;
  const int64_t tiles = ceil_div(pixels, By::kRows);
  const auto weights = static_cast<double>(conv.depth() * conv.filters);
  const Division::Problem problem{
      .tiles = count * tiles,
      .panels = ceil_div(conv.filters, kPanel),
      .image_bytes = 4.0 * static_cast<double>(count * pixels * conv.window.channels),
      .filter_bytes = 4 * weights,
      .cycles = static_cast<double>(count * pixels) *
                (weights + 8 * static_cast<double>(conv.filters)) / (2 * kLanes)};
  // Filters that stay in the second-level cache cost little to read again.
  const int64_t most = (weights <= (32 << 10) ? 96 : most_pixels(conv)) / By::kRows;
  const auto pixel_of = [&](int64_t tile) {
    return By::kRows == kBlockSide ? std::min(tile * By::kRows, pixels) : pixels * tile / tiles;
  };
  Division(problem, team).run(team, [&](const Rectangle& area, const Team& member) HWY_ATTR {
    const TileScope scope(By::kRows == kBlockSide ? instructions().tiles : nullptr);
    for (int64_t tile = area.row, end = area.row + area.rows; tile < end;) {
      const int64_t image = first + tile / tiles;
      const int64_t left = std::min(end - tile, tiles - tile % tiles);
      const int64_t taken = ceil_div(left, ceil_div(left, most));
      const int64_t row = pixel_of(tile % tiles);
      convolve_block<By>(
          layer, image,
          {image * pixels + row, pixel_of(tile % tiles + taken) - row, area.col, area.cols},
          member.scratch<uint32_t>());
      tile += taken;
    }
  });
}

void convolve_bytes(const Convolution& conv, const uint32_t* in, const ByteScale* scales,
                    const uint32_t* packed, const ByteFinish& out, const Team& team) {
  const Instructions& unit = instructions();
  auto convolve = convolve_images<ByDots<WidenedBytes>>;
  if (unit.byte_dots && has_byte_dots()) convolve = convolve_images<ByDots<ByteDots>>;
  if (unit.tiles != nullptr && conv.depth() >= kTileSide) convolve = convolve_images<ByTiles>;
  write_images(out, conv.window.batch, [&](int64_t first, int64_t count) {
    convolve({conv, in, scales, packed, out}, first, count, team);
  });
}

int64_t window_bytes(const Convolution& conv) {
  return 4 * most_pixels(conv) * ByTiles::stride(conv.depth());
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(convolve_bytes);
HWY_EXPORT(window_bytes);

namespace {

Window in_words(Window window) {
  window.channels = pixel_bytes(window.channels) / 4;
  return with_padding_inside(window);
}

}  // namespace

ByteConvolution::ByteConvolution(const Window& window, int64_t filters)
    : window(window), words(in_words(window), filters, 1) {}

int64_t ByteConvolution::workspace_bytes() const {
  const Window& w = words.window;
  const bool is_padded = w.y.in != window.y.in || w.x.in != window.x.in;
  return is_padded ? product(std::array{w.batch, w.y.in, w.x.in, 4 * w.channels}) : 0;
}

int64_t ByteConvolution::scratch_bytes() const {
  return instructions().tiles != nullptr ? HWY_DYNAMIC_DISPATCH(window_bytes)(words) : 0;
}

void ByteConvolution::pad(const ByteImages& in, uint8_t* out, const Team& team) const {
  const Window& whole = words.window;
  const int64_t pixel = 4 * whole.channels;
  const int64_t pitch = whole.x.in * pixel;
  const int64_t before = window.x.padding * pixel;
  const int64_t inside = window.x.in * pixel;
  team.split(whole.batch * whole.y.in, static_cast<double>(pitch) / 4,
             [&](int64_t begin, int64_t end, const Team&) {
               for (int64_t line = begin; line < end; ++line) {
                 const int64_t image = line / whole.y.in;
                 const int64_t y = line % whole.y.in - window.y.padding;
                 const auto zero = static_cast<uint8_t>(in.scales[image].zero);
                 uint8_t* to = out + line * pitch;
                 if (y < 0 || y >= window.y.in) {
                   std::memset(to, zero, pitch);
                   continue;
                 }
                 std::memset(to, zero, before);
                 std::memcpy(to + before, in.data + (image * window.y.in + y) * inside, inside);
                 std::memset(to + before + inside, zero, pitch - before - inside);
               }
             });
}

void ByteConvolution::run(const ByteImages& in, const uint32_t* packed, uint8_t* workspace,
                          const ByteFinish& out, const Team& team) const {
  const bool pads = workspace_bytes() > 0;
  if (pads) pad(in, workspace, team);
  const auto* image = reinterpret_cast<const uint32_t*>(pads ? workspace : in.data);
  HWY_DYNAMIC_DISPATCH(convolve_bytes)(words, image, in.scales, packed, out, team);
}

}  // namespace strop::kernels
#endif
