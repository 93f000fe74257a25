#include "kernels/pair_gemm.h"

#include "kernels/pair_problem.h"
#include "kernels/share.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/pair_gemm.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

/// With room for a stride of an odd number of cache lines, which keeps rows in different sets.
constexpr int64_t kRowsWords = kBlockSide * 3 * (kBlockWords[3] + kTileSide);
constexpr int64_t kStripStride = kWidestStrip + kTileSide;

/// To take over another thread's lines, a thread packs new panels only if this many are left.
constexpr int64_t kLinesWorthPanels = 3 * kBlockSide;

int64_t fallback_bytes(int64_t depth) {
  return round_up(
      fma_gemm_scratch_bytes(kBlockSide, std::min(depth, 2 * kBlockWords[1]), kWidestPanels), 64);
}

int64_t scratch_bytes(int64_t rows, int64_t depth, int64_t cols) {
  const int64_t words =
      kRowsWords + kBlockSide * kStripStride + most_panel_words(rows, depth, cols);
  return std::max(fallback_bytes(depth) + 4 * words, fma_gemm_scratch_bytes(rows, depth, cols));
}

/// The lines of a grid's part that pass its panels.
void deal(Share& share, const Rectangle& part, bool transposes, bool is_open) {
  transposes ? share.deal(part.col * kBlockSide, part.cols * kBlockSide, is_open)
             : share.deal(part.row, part.rows, is_open);
}

/// One thread's work on a product.
class Worker {
 public:
  Worker(const PairProblem& problem, bool transposes, std::byte* scratch)
      : p_(problem),
        transposes_(transposes),
        scope_(problem.unit.tiles),
        fallback_(scratch),
        rows_(reinterpret_cast<uint32_t*>(scratch + fallback_bytes(problem.depth))),
        strip_(reinterpret_cast<float*>(rows_ + kRowsWords)),
        room_(rows_ + kRowsWords + kBlockSide * kStripStride) {
    if (has_pair_dots()) multiply_ = multiply_block_by_dots<PairDots>;
    if (problem.has_tiles()) multiply_ = problem.unit.tiles->multiply_pairs;
  }

  /// Computes a part of the grid, less what other threads take from `open`, which may be null.
  void run(const Rectangle& part, Share* open) {
    if (!transposes_) {
      return for_factors(part, [&](size_t f, int64_t col, int64_t cols) {
        multiply_factor(f, {part.row, part.rows, col, cols}, open);
      });
    }
    const int64_t most = p_.panel_lines(part.rows, true);
    for (int64_t row = part.row, end = row + part.rows; row < end; row += most) {
      pack_activations(row, std::min(most, end - row));
      for_factors(part, [&](size_t f, int64_t col, int64_t cols) {
        if (col == 0 && p_.factors[f].row_sums != nullptr)
          sum_rows(panels_.source, panels_.lines, p_.factors[f].row_sums + row);
        if (!panels_.suit()) leave_to_fma(f, {row, panels_.lines, col, cols}, 0, p_.depth);
      });
      Share own;
      deal(own, part, true, false);
      if (panels_.suit()) stream_weights(open != nullptr ? *open : own);
    }
  }

  /// After `run`, takes lines from another thread's part. What does not suit stays its owner's.
  void help(const Rectangle& part, Share& open) {
    const int64_t first = transposes_ ? part.row : part.col * kBlockSide;
    const bool has_panels = first == panels_.first;
    if (open.left() < (has_panels ? 1 : kLinesWorthPanels)) return;
    if (transposes_) {
      if (!has_panels) pack_activations(first, part.rows);
      if (panels_.suit()) stream_weights(open);
    } else {
      const int64_t cols = std::min(part.cols * kBlockSide, p_.factors[0].cols - first);
      if (!has_panels) pack_weights(0, first, cols, 0, p_.depth);
      if (panels_.suit()) stream_activations(0, 0, open);
    }
  }

 private:
  struct Panels {
    Matrix source;  // Lines x depth.
    int64_t first;
    int64_t lines;
    int64_t depth;
    PairLayout layout;
    Exponents exponents;

    /// With rows of ordinary numbers.
    bool suit() const { return exponents.suit({-24, 0}); }
    int64_t blocks() const { return ceil_div(lines, kBlockSide); }
  };

  /// Up to 32 lines that are multiplied by all the panels.
  struct Strip {
    Matrix rows;
    int64_t first;
    int64_t count;  // Zero after the last strip.
    size_t factor;
  };

  template <class Body>
  void for_factors(const Rectangle& part, const Body& body) const {
    int64_t block = 0;
    for (size_t f = 0; f < p_.factors.size(); ++f) {
      const int64_t all = p_.factors[f].cols;
      const int64_t col = std::max<int64_t>(part.col - block, 0) * kBlockSide;
      const int64_t cols = std::min((part.col + part.cols - block) * kBlockSide, all) - col;
      block += ceil_div(all, kBlockSide);
      if (cols > 0) body(f, col, cols);
    }
  }

  void pack(Matrix source, int64_t first, int64_t lines, int64_t depth) {
    const int64_t piece = pair_words(depth) * kTileSide;
    const PairLayout layout{room_, true, p_.pieces * piece, piece};
    panels_ = {source, first,  lines,
               depth,  layout, pack_words(source, lines, depth, p_.pieces, p_.measures, layout)};
  }

  void pack_activations(int64_t row, int64_t rows) { pack(p_.a.from(row, 0), row, rows, p_.depth); }

  void pack_weights(size_t f, int64_t col, int64_t cols, int64_t k, int64_t depth) {
    const Factor& factor = p_.factors[f];
    if (factor.packed == nullptr) return pack(factor.b.transposed().from(col, k), col, cols, depth);
    uint32_t* words = const_cast<uint32_t*>(factor.packed) + col * pair_words(depth);
    panels_ = {{}, col, cols, depth, {words, true, pair_words(depth) * kTileSide, 0}};
  }

  /// All that the panels were packed for. It overwrites them.
  void leave_to_fma(size_t f, const Rectangle& area, int64_t k, int64_t depth) const {
    const Factor& whole = p_.factors[f];
    const Factor part{whole.b.from(k, area.col), area.cols,
                      whole.out + area.row * whole.out_stride + area.col, whole.out_stride,
                      k > 0 || whole.accumulates};
    const auto report = [&](size_t, const Rectangle& done) {
      if (k + depth == p_.depth)
        p_.finished(f, {area.row + done.row, done.rows, area.col + done.col, done.cols});
    };
    fma_gemm(p_.a.from(area.row, k), area.rows, depth, {&part, 1}, report, Team(fallback_));
  }

  void multiply_factor(size_t f, const Rectangle& area, Share* open) {
    const Factor& factor = p_.factors[f];
    const int64_t widest = p_.panel_lines(area.cols, false);
    const int64_t deepest = p_.panel_depth(false);
    if (area.col == 0 && factor.row_sums != nullptr)
      sum_rows(p_.a.from(area.row, 0), area.rows, factor.row_sums + area.row);
    for (int64_t col = area.col, end = col + area.cols; col < end; col += widest) {
      for (int64_t k = 0; k < p_.depth; k += deepest) {
        pack_weights(f, col, std::min(widest, end - col), k, std::min(deepest, p_.depth - k));
        Share own;
        deal(own, area, false, false);
        panels_.suit()
            ? stream_activations(f, k, open != nullptr ? *open : own)
            : leave_to_fma(f, {area.row, area.rows, col, panels_.lines}, k, panels_.depth);
      }
    }
  }

  /// The panels hold weights, from depth `k` on.
  void stream_activations(size_t f, int64_t k, Share& share) {
    const Factor& factor = p_.factors[f];
    const auto next = [&] {
      const auto [row, count] = share.take(kBlockSide);
      return Strip{p_.a.from(row, k), row, count, f};
    };
    const bool fetches_panels = p_.is_packed() && p_.has_tiles();
    if (fetches_panels) {
      const int64_t bytes = panels_.layout.stride * 4 * ceil_div(panels_.lines, kTileSide);
      const bool is_last = panels_.first + panels_.lines == factor.cols;
      fetch(panels_.layout.data + bytes / 4, is_last ? 0 : bytes,
            ceil_div(share.left(), kBlockSide));
    }
    for (Strip now = next(), then{}; now.count > 0; now = then) {
      then = next();
      if (!fetches_panels) fetch(then);
      multiply(now, factor.out + now.first * factor.out_stride + panels_.first, factor.out_stride,
               k > 0 || factor.accumulates);
      if (k + panels_.depth == p_.depth)
        p_.finished(f, {now.first, now.count, panels_.first, panels_.lines});
    }
  }

  /// The panels hold activations.
  void stream_weights(Share& share) {
    constexpr int64_t kReported = 4 * kBlockSide;
    const auto next = [&] {
      const auto [first, count] = share.take(kBlockSide);
      Strip strip{};
      for_factors({0, 0, first / kBlockSide, count / kBlockSide},
                  [&](size_t f, int64_t col, int64_t cols) {
                    strip = {p_.factors[f].b.transposed().from(col, 0), col, cols, f};
                  });
      return strip;
    };
    int64_t unreported = 0;
    for (Strip now = next(), then{}; now.count > 0; now = then) {
      then = next();
      fetch(then);
      const Factor& factor = p_.factors[now.factor];
      multiply(now, strip_, kStripStride, false);
      transpose(strip_, kStripStride, now.count, panels_.lines,
                factor.out + panels_.first * factor.out_stride + now.first, factor.out_stride);
      unreported += now.count;
      const int64_t end = now.first + now.count;
      const bool goes_on = then.count > 0 && then.factor == now.factor && then.first == end;
      if (goes_on && (unreported < kReported || unreported * panels_.lines < 2048)) continue;
      p_.finished(now.factor, {panels_.first, panels_.lines, end - unreported, unreported});
      unreported = 0;
    }
  }

  /// These bytes arrive from memory while the next `strips` are multiplied.
  void fetch(const void* from, int64_t bytes, int64_t strips) {
    const int64_t steps =
        std::max<int64_t>(strips, 1) * panels_.blocks() * ceil_div(panels_.depth, kBlockSide);
    block_.ahead = bytes > 0 ? reinterpret_cast<uintptr_t>(from) : 0;
    block_.ahead_gap = p_.has_tiles() ? bytes / kStreams : bytes;
    block_.ahead_step = ceil_div(block_.ahead_gap, steps);
  }
  void fetch(const Strip& strip) {
    const bool is_dense = strip.rows.col_stride == 1 && strip.rows.row_stride == panels_.depth;
    fetch(strip.rows.data, is_dense ? strip.count * panels_.depth * size_of(strip.rows.type) : 0,
          1);
  }

  /// The cache lines that a block's results will go to arrive while it is multiplied.
  HWY_INLINE void fetch_results(const Strip& strip, int64_t line, int64_t lines) const {
    const Factor& factor = p_.factors[strip.factor];
    if (factor.cols < 2 * kBlockSide) return;  // Such as attention's, which are in the cache.
    const Rectangle block = transposes_
                                ? Rectangle{panels_.first + line, lines, strip.first, strip.count}
                                : Rectangle{strip.first, strip.count, panels_.first + line, lines};
    const float* out = factor.out + block.row * factor.out_stride + block.col;
    for (int64_t r = 0; r < block.rows; ++r, out += factor.out_stride) {
      __builtin_prefetch(out, 1);
      __builtin_prefetch(out + block.cols - 1, 1);
    }
  }

  bool is_read_in_place(Matrix rows, int64_t count, int64_t depth) const {
    if (p_.is_packed()) return true;
    const int64_t row_bytes = rows.row_stride * size_of(rows.type);
    // Rows that would split cache lines, or share cache sets, are worth a copy if it is read often.
    const bool lies_well =
        panels_.blocks() < 4 ||
        (row_bytes % 2048 != 0 && (row_bytes | reinterpret_cast<intptr_t>(rows.data)) % 64 == 0);
    return p_.is_ready(rows) && lies_well && depth % kBlockSide == 0 && count % kTileSide == 0;
  }

  /// Returns whether the rows suit the panels.
  bool aim_at_rows(Matrix rows, int64_t count, int64_t depth) {
    block_.words = pair_words(depth);
    block_.is_tall = count > kTileSide;
    if (is_read_in_place(rows, count, depth)) {
      block_.rows = static_cast<const uint32_t*>(rows.data);
      block_.row_stride = rows.row_stride / 2;
      return true;
    }
    block_.rows = rows_;
    block_.row_stride = (block_.words / kTileSide | 1) * kTileSide;
    block_.row_piece_stride = kBlockSide * block_.row_stride;
    return pack_words(rows, count, depth, p_.pieces, p_.measures,
                      {rows_, false, block_.row_stride, block_.row_piece_stride})
        .suit(panels_.exponents);
  }

  void multiply(const Strip& strip, float* sums, int64_t stride, bool accumulates) {
    const int64_t deepest = p_.block_depth(panels_.depth);
    block_.panel_tile_stride = panels_.layout.stride;
    block_.panel_piece_stride = panels_.layout.piece_stride;
    for (int64_t k = 0; k < panels_.depth; k += deepest, accumulates = true) {
      const int64_t depth = std::min(deepest, panels_.depth - k);
      const Matrix rows = strip.rows.from(0, k);
      if (!aim_at_rows(rows, strip.count, depth)) {
        const Factor factor{panels_.source.transposed().from(k, 0), panels_.lines, sums, stride,
                            accumulates};
        fma_gemm(
            rows, strip.count, depth, {&factor, 1}, [](size_t, const Rectangle&) {},
            Team(fallback_));
        continue;
      }
      for (int64_t line = 0; line < panels_.lines; line += kBlockSide) {
        const int64_t lines = std::min(kBlockSide, panels_.lines - line);
        if (transposes_ ? k + depth == panels_.depth : k == 0) fetch_results(strip, line, lines);
        block_.panel = panels_.layout.tile(line, k / 2);
        multiply_block(strip.count, lines, sums + line, stride, accumulates);
        block_.ahead += block_.ahead_step * (block_.words / kTileSide);
      }
    }
  }

  /// Writes no more than `rows` x `cols` results, except in `strip_`, which has room for more.
  HWY_INLINE void multiply_block(int64_t rows, int64_t cols, float* sums, int64_t stride,
                                 bool accumulates) {
    const bool fits = transposes_ || (rows % kTileSide == 0 && cols % kTileSide == 0);
    block_.is_wide = cols > kTileSide;
    block_.sums = fits ? sums : strip_;
    block_.sums_stride = fits ? stride : kBlockSide;
    block_.accumulates = fits && accumulates;
    multiply_(block_);
    for (int64_t r = 0; !fits && r < rows; ++r) {
      accumulates ? add_floats(strip_ + r * kBlockSide, cols, sums + r * stride)
                  : copy_floats(strip_ + r * kBlockSide, cols, sums + r * stride);
    }
  }

  /// As a product with a row of ones, a block at a time.
  void sum_rows(Matrix a, int64_t rows, float* sums) const {
    constexpr float kOne = 1;
    constexpr int64_t kDeepest = 2 * kBlockWords[1];
    fill_floats(0, rows, sums);
    for (int64_t row = 0; row < rows; row += kWidestPanels) {
      const int64_t count = std::min(kWidestPanels, rows - row);
      for (int64_t k = 0; k < p_.depth; k += kDeepest) {
        const Factor factor{a.transposed().from(k, row), count, strip_, count};
        fma_gemm(
            {&kOne, 0, 0}, 1, std::min(kDeepest, p_.depth - k), {&factor, 1},
            [](size_t, const Rectangle&) {}, Team(fallback_));
        add_floats(strip_, count, sums + row);
      }
    }
  }

  const PairProblem& p_;
  bool transposes_;
  TileScope scope_;
  void (*multiply_)(const BlockProduct&) = multiply_block_by_dots<WidenedPairs>;
  std::byte* fallback_;
  uint32_t* rows_;
  float* strip_;  // Sums that cannot go straight to the result.
  uint32_t* room_;
  Panels panels_{};
  BlockProduct block_{.panel_stride = kTileSide, .pieces = p_.pieces};
};

void multiply_all(Matrix a, int64_t rows, int64_t depth, std::span<const Factor> factors,
                  FactorFinished finished, const Team& team, int pieces, bool measures) {
  const PairProblem problem{a, depth, factors, finished, instructions(), pieces, measures};
  int64_t blocks = 0;
  for (const Factor& factor : factors) blocks += ceil_div(factor.cols, kBlockSide);
  if (rows == 0 || blocks == 0) return;
  const PairGrid grid = problem.grid(rows, blocks, team);
  const int64_t parts = grid.parts();
  if (parts == 1 || !grid.packs_once) {
    return team.parallel_for(parts, [&](int64_t i, const Team& member) HWY_ATTR {
      Worker(problem, grid.transposes, member.scratch<std::byte>()).run(grid.part(i), nullptr);
    });
  }
  // Tiles run at a quarter of their speed while their core's other hyperthread is busy, so equal
  // parts do not take equal times.
  std::array<Share, Team::kMaxSize> shares;
  for (int64_t i = 0; i < parts; ++i) deal(shares[i], grid.part(i), grid.transposes, true);
  team.parallel_for(parts, [&](int64_t i, const Team& member) HWY_ATTR {
    Worker worker(problem, grid.transposes, member.scratch<std::byte>());
    worker.run(grid.part(i), &shares[i]);
    for (int64_t j = (i + 1) % parts; j != i; j = (j + 1) % parts)
      worker.help(grid.part(j), shares[j]);
  });
}

void pack_all(Matrix b, int64_t depth, int64_t cols, uint32_t* packed) {
  pack_words(b.transposed(), cols, depth, 1, false,
             {packed, true, pair_words(depth) * kTileSide, 0});
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(scratch_bytes);
HWY_EXPORT(multiply_all);
HWY_EXPORT(pack_all);

namespace {

/// Two pieces hold all of a float16, and three all of a float32.
int pieces_of(Arithmetic arithmetic) {
  using enum Arithmetic;
  return arithmetic == highest ? 3 : arithmetic == high || arithmetic == f16 ? 2 : 1;
}

}  // namespace

bool suits_pairs(Arithmetic arithmetic, int64_t rows, int64_t depth, int64_t cols) {
  const int pieces = pieces_of(arithmetic);
  // Each element has to be used often enough to pay for its packing, and for its tile's zeros.
  constexpr std::array<int64_t, 4> kLeastSide{0, 5, 24, 96};
  constexpr std::array<int64_t, 4> kLeastDepth{0, 16, 32, 128};
  if (std::min(rows, cols) < kLeastSide[pieces] || depth < kLeastDepth[pieces]) return false;
  const Instructions& unit = instructions();
  if (unit.tiles == nullptr && !(unit.pair_dots && pieces == 1)) return false;
  const bool is_ready = arithmetic == Arithmetic::bf16 && unit.tiles != nullptr;
  return is_ready || std::min(rows, cols) >= 10;
}

bool streams_through_tiles(Arithmetic arithmetic, int64_t rows, int64_t depth,
                           std::span<const Factor> factors) {
  if (arithmetic != Arithmetic::bf16 || rows <= 2 || depth % kBlockSide != 0) return false;
  int64_t count = 0;
  for (const Factor& factor : factors) {
    if (!is_in_words(factor.b.transposed()) || factor.accumulates || factor.cols < kBlockSide)
      return false;
    count += depth * factor.cols;
  }
  return rows * count >= 256 << 10 && instructions().tiles != nullptr;
}

int64_t pair_gemm_scratch_bytes(int64_t rows, int64_t depth, int64_t cols) {
  const Instructions& unit = instructions();
  if (unit.tiles == nullptr && !unit.pair_dots) return 0;
  return HWY_DYNAMIC_DISPATCH(scratch_bytes)(rows, depth, cols);
}

void pair_gemm(Matrix a, int64_t rows, int64_t depth, std::span<const Factor> factors,
               FactorFinished finished, const Team& team, Arithmetic arithmetic) {
  HWY_DYNAMIC_DISPATCH(multiply_all)(a, rows, depth, factors, finished, team, pieces_of(arithmetic),
                                     arithmetic != Arithmetic::bf16);
}

void pack_pairs(Matrix b, int64_t depth, int64_t cols, uint32_t* packed) {
  HWY_DYNAMIC_DISPATCH(pack_all)(b, depth, cols, packed);
}

}  // namespace strop::kernels
#endif
