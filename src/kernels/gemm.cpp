#include "kernels/gemm.h"

#include <array>

#include "base/layout.h"
#include "kernels/pair_gemm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

/// Packed operands stay in the second-level cache, beside what streams past them.
constexpr int64_t kPackedFloats = 96 << 10;
/// Columns are dealt to threads, and transposed, in groups of a cache line.
constexpr int64_t kGroup = 16;
constexpr int64_t kPieceGroups = 24;
/// Beyond this depth, a single panel of all of it would leave the cache.
constexpr int64_t kMaxWholeDepth = 8192;

/// The floats into which a thread widens what the tile broadcasts, if that is in half precision.
int64_t widening_floats(int64_t depth) {
  const int64_t deepest = std::min(depth, kMaxWholeDepth);
  return round_up(std::max(2 * room_floats(kGroup, deepest), room_floats(128, 96)), kGroup);
}

/// One thread's part of one product.
struct Part {
  Matrix a;
  int64_t depth;
  const Factor& factor;
  Rectangle area;
  Finished finished;
  float* room;  // For widening.

  float* out(int64_t row, int64_t col) const { return factor.out + row * factor.out_stride + col; }
};

/// Rows that would fill less than half of a vector are cheaper as dot products.
int64_t dotted_rows(Matrix a, int64_t rows) {
  const int64_t rest = rows % kLanes;
  return a.col_stride == 1 && rest <= kLanes / 2 ? rest : 0;
}

/// For weights stored one output to a row, as nn.Linear's are. The tile computes the transposed
/// product: it broadcasts the weights from where they lie, once, against the packed activations.
/// Those in half precision are broadcast from a widened copy of one group.
template <class T>
void stream_weights(const Part& part, const float* packed) {
  constexpr int64_t kReported = 8 * kGroup;
  const auto [row, rows, first_col, cols] = part.area;
  const Matrix weights = part.factor.b.transposed();
  const int64_t tiled = rows - dotted_rows(part.a, rows);
  const int64_t panels = std::max<int64_t>(ceil_div(tiled, kPanelWidth), 1);
  const int64_t stride = part.factor.out_stride;
  HWY_ALIGN float square[kGroup * kPanelWidth];

  const Matrix dotted = as_floats(part.a.from(row + tiled, 0), rows - tiled, part.depth,
                                  part.room + room_floats(kGroup, part.depth));

  Tile tile;
  tile.depth = part.depth;
  tile.ahead_step = ceil_div(kTileRows * size_of(weights.type), panels);
  int64_t reported = first_col;
  std::array rooms{part.room, part.room + round_up(kGroup * (part.depth + 16), 16)};
  bool is_widened = false;
  for (int64_t col = first_col, end = first_col + cols; col < end; col += kGroup) {
    const int64_t count = std::min(kGroup, end - col);
    const Matrix group = is_widened ? Matrix{rooms[0], part.depth, 1}
                         : Short<T>
                             ? as_floats(weights.from<T>(col, 0), count, part.depth, rooms[0])
                             : weights.from<T>(col, 0);
    // While this group is multiplied, the next one arrives from memory; or it is widened, and the
    // one after it arrives.
    is_widened =
        Short<T> && tiled > 0 && weights.row_stride == part.depth && col + 2 * kGroup <= end;
    const int64_t next = col + (is_widened ? 2 : 1) * kGroup;
    const auto* ahead = reinterpret_cast<const char*>(weights.at<T>(next < end ? next : col, 0));
    int64_t fetched = 0;
    for_panels(tiled, [&](int64_t at, int64_t width) HWY_ATTR {
      // The results go to a cache line in each row, which can be fetched while they are computed.
      for (int64_t r = at; r < std::min(at + width, tiled); ++r)
        __builtin_prefetch(part.out(row + r, col), 1, 2);
      for (int64_t c = 0; c < count; c += kTileRows) {
        tile.aim(group.from<float>(c, 0), count - c);
        tile.ahead = ahead + fetched;
        fetched += tile.ahead_step * part.depth;
        const float* panel = packed + at * part.depth;
        if (is_widened && at == 0) {
          multiply<T>(tile, panel, width, square + c * width, width,
                      {weights.at<T>(col + kGroup + c, 0), rooms[1] + c * part.depth});
        } else {
          multiply(tile, panel, width, square + c * width, width);
        }
      }
      transpose(square, width, count, std::min(width, tiled - at), part.out(row + at, col), stride);
    });
    if (tiled < rows) {
      dot_rows(dotted, rows - tiled, group, count, part.depth, part.out(row + tiled, col), stride);
    }
    std::swap(rooms[0], rooms[1]);
    const int64_t done = col + count - reported;
    if (col + count == end || (done >= kReported && done * rows >= 2048)) {
      part.finished({row, rows, reported, done});
      reported += done;
    }
  }
}

/// The rows of a transposed matrix have a cache line for each element, so a tile reads a copy.
class RowCopy {
 public:
  static constexpr int64_t kMaxDepth = 256;

  /// For the tile at `row`; tiles come in order from 0. `a` starts there, and `left` of its rows
  /// can be read. Adds the sum of each row to `sums`, unless that is null.
  Matrix of(Matrix a, int64_t row, int64_t left, int64_t depth, float* sums) {
    if (row == 0 || row == end_) {
      first_ = row;
      end_ = row + (a.row_stride == 1 && left >= kMostRows ? copy_many(a, depth)
                                                           : copy_tile(a, left, depth));
    }
    const float* tile = elements_ + (row - first_) * depth;
    if (sums != nullptr) {
      float totals[kTileRows] = {};
      for (int64_t k = 0; k < depth; ++k) {
        for (int64_t r = 0; r < kTileRows; ++r) totals[r] += tile[k * kTileRows + r];
      }
      for (int64_t r = 0; r < std::min(left, kTileRows); ++r) sums[r] += totals[r];
    }
    return {tile, 1, kTileRows};
  }

 private:
  static constexpr int64_t kMostRows = 2 * kGroup;

  int64_t copy_tile(Matrix a, int64_t rows, int64_t depth) {
    for (int64_t k = 0; k < depth; ++k) {
      float* to = elements_ + k * kTileRows;
      if (a.row_stride == 1 && rows >= kTileRows) {
        std::memcpy(to, a.at(0, k), kTileRows * sizeof(float));
      } else {
        for (int64_t r = 0; r < kTileRows; ++r) to[r] = r < rows ? *a.at(r, k) : 0;
      }
    }
    return kTileRows;
  }

  /// Lines that lie far apart evict each other, so each is read once, and with its neighbour.
  int64_t copy_many(Matrix a, int64_t depth) {
    constexpr int64_t kAhead = 24;
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t r = 0; r < kMostRows; r += kGroup)
        __builtin_prefetch(a.at(r, std::min(k + kAhead, depth - 1)));
      for (int64_t r = 0; r < kMostRows; r += kTileRows)
        std::memcpy(elements_ + r * depth + k * kTileRows, a.at(r, k), kTileRows * sizeof(float));
    }
    return kMostRows;
  }

  int64_t first_ = 0;
  int64_t end_ = 0;
  HWY_ALIGN float elements_[kMaxDepth * kMostRows];
};

HWY_INLINE void fetch_rows(const float* first, int64_t rows, int64_t stride, int64_t cols) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < cols; c += kGroup) __builtin_prefetch(first + r * stride + c, 0, 2);
  }
}

/// The classic order: blocks of the right-hand side are packed, and rows of `a` stream past.
void stream_activations(const Part& part, float* packed) {
  constexpr int64_t kWidest = 384;
  constexpr int64_t kReported = 4 * kTileRows;
  const auto [first_row, rows, first_col, all_cols] = part.area;
  const int64_t widest = round_up(ceil_div(all_cols, ceil_div(all_cols, kWidest)), kGroup);
  // A few rows pay little back for a block, so theirs is small enough to stay in the nearest cache.
  const bool copies_rows = part.a.col_stride != 1 || part.factor.row_sums != nullptr;
  const int64_t limit = copies_rows ? RowCopy::kMaxDepth : rows <= 64 ? 32 : kPackedFloats / widest;
  const int64_t deepest = ceil_div(part.depth, ceil_div(part.depth, limit));
  // Many rows do not stay in the cache, nor do their results.
  const bool fetches = rows > 128 && deepest >= 96;
  RowCopy copy;

  Tile tile;
  for (int64_t col = first_col; col < first_col + all_cols; col += widest) {
    const int64_t cols = std::min(widest, first_col + all_cols - col);
    for (int64_t k = 0; k < part.depth; k += deepest) {
      tile.depth = std::min(deepest, part.depth - k);
      tile.accumulate = k > 0 || part.factor.accumulates;
      float* sums = col == 0 ? part.factor.row_sums : nullptr;
      pack_panels(part.factor.b.from(k, col), tile.depth, cols, packed);
      // Each tile fetches one row of the next block.
      int64_t next = k + tile.depth;
      const int64_t next_end =
          part.factor.b.col_stride == 1 ? std::min(next + deepest, part.depth) : 0;
      const int64_t row_step = ceil_div(cols * size_of(part.factor.b.type), tile.depth);
      // A transposed matrix is widened by whole vectors of rows.
      const int64_t height = part.a.type == DType::f32 ? rows
                             : part.a.col_stride == 1  ? kTileRows
                                                       : kGroup;
      Matrix widened{};
      int64_t widened_end = 0;
      for (int64_t r = 0; r < rows; r += kTileRows) {
        if (r == widened_end) {
          widened_end = std::min(r + height, rows);
          widened =
              as_floats(part.a.from(first_row + r, k), widened_end - r, tile.depth, part.room);
        }
        const Matrix a{std::exchange(widened.data, widened.at(kTileRows, 0)), widened.row_stride,
                       widened.col_stride};
        tile.aim(copies_rows ? copy.of(a, r, widened_end - r, tile.depth,
                                       sums != nullptr ? sums + first_row + r : nullptr)
                             : a,
                 rows - r);
        for_panels(cols, [&](int64_t at, int64_t width) HWY_ATTR {
          tile.ahead = next < next_end ? part.factor.b.from(next++, col).data : nullptr;
          tile.ahead_step = tile.ahead == nullptr ? 0 : row_step;
          if (fetches && r + 2 * kTileRows <= widened_end) {
            const int64_t end = std::min(at + width, cols);
            fetch_rows(part.out(first_row + r, col + at), kTileRows, part.factor.out_stride,
                       end - at);
            // The panels share out the rows of the next tile.
            const int64_t first = kTileRows * at / cols;
            if (!copies_rows && tile.ahead == nullptr)
              fetch_rows(a.at(kTileRows + first, 0), kTileRows * end / cols - first, a.row_stride,
                         tile.depth);
          }
          multiply(tile, packed + at * tile.depth, width, part.out(first_row + r, col + at),
                   part.factor.out_stride, rows - r, cols - at);
        });
        const int64_t done = std::min(r + kTileRows, rows);
        if (k + tile.depth == part.depth && (done == rows || done % kReported == 0)) {
          const int64_t from = r / kReported * kReported;
          part.finished({first_row + from, done - from, col, cols});
        }
      }
    }
  }
}

/// For a few dozen rows, and weights stored one input to a row, as GPT-2's are. So few rows would
/// not pay for packing as a step of its own. The first tile packs each panel as it reads it, the
/// other tiles find it in the nearest cache, and they fetch the panel after the next.
void stream_panels(const Part& part, float* panel) {
  // A panel takes 18 KiB at most, and a block's results stay in the second-level cache.
  constexpr int64_t kDeepest = 96;
  constexpr int64_t kWidest = 1536;
  const auto [first_row, rows, first_col, all_cols] = part.area;
  const Matrix b = part.factor.b;
  const int64_t stride = part.factor.out_stride;
  const int64_t widest = round_up(ceil_div(all_cols, ceil_div(all_cols, kWidest)), kGroup);
  const int64_t deepest = ceil_div(part.depth, ceil_div(part.depth, kDeepest));
  Tile tile;
  for (int64_t col = first_col, end = first_col + all_cols; col < end; col += widest) {
    const int64_t cols = std::min(widest, end - col);
    for (int64_t k = 0; k < part.depth; k += deepest) {
      tile.depth = std::min(deepest, part.depth - k);
      tile.accumulate = k > 0;
      const Matrix next = k + deepest < part.depth ? b.from(k + deepest, col)
                                                   : b.from(0, std::min(col + cols, end - 1));
      const Matrix a = as_floats(part.a.from(first_row, k), rows, tile.depth, part.room);
      for_panels(cols, [&](int64_t at, int64_t width) HWY_ATTR {
        const bool packs =
            width == kPanelWidth && cols - at >= width && rows >= kTileRows && b.type == DType::f32;
        if (!packs)
          pack_panel(b.from(k, col + at), tile.depth, std::min(width, cols - at), width, panel);
        for (int64_t r = 0; r < rows; r += kTileRows) {
          // A tile fetches a cache line from each row. The first has enough to load.
          const int64_t line = (r / kTileRows - int64_t{rows > 3 * kTileRows}) * kGroup;
          const int64_t wanted = at + std::max(2 * kPanelWidth, 4 * kGroup) + line;
          tile.ahead = line < 0 || line >= kPanelWidth ? nullptr
                       : wanted < cols                 ? b.from(k, col + wanted).data
                                                       : next.from(0, (wanted - cols) % cols).data;
          tile.ahead_step = tile.ahead != nullptr ? b.row_stride * size_of(b.type) : 0;
          tile.aim(a.from<float>(r, 0), rows - r);
          float* out = part.out(first_row + r, col + at);
          if (r == 0 && packs) {
            multiply_vectors<kPanelVectors, true>(tile, panel, out, stride, b.at(k, col + at),
                                                  b.row_stride);
          } else {
            multiply(tile, panel, width, out, stride, rows - r, cols - at);
          }
        }
      });
    }
    part.finished({first_row, rows, col, cols});
  }
}

/// Gives `dot_rows` or `combine_rows` all the rows, or as many at a time as can be widened.
template <class Kernel>
void for_few_rows(const Part& part, Matrix b, const Kernel& kernel) {
  const auto [first_row, rows, col, cols] = part.area;
  const int64_t most = part.a.type == DType::f32 ? rows : part.depth <= kMaxWholeDepth ? kGroup : 1;
  for (int64_t r = first_row; r < first_row + rows; r += most) {
    const int64_t count = std::min(most, first_row + rows - r);
    kernel(as_floats(part.a.from(r, 0), count, part.depth, part.room), count, b, cols, part.depth,
           part.out(r, col), part.factor.out_stride);
  }
  part.finished(part.area);
}

enum class Method : uint8_t { dots, combine, panels, weights, activations };

Method choose(Matrix a, int64_t rows, int64_t depth, const Factor& factor) {
  const bool output_rows = factor.b.row_stride == 1;
  if (depth == 0) return Method::combine;
  if (factor.accumulates || factor.row_sums != nullptr) return Method::activations;
  if (a.type != DType::f32 && depth > kGroup * kMaxWholeDepth) return Method::activations;
  if (output_rows && a.col_stride == 1 &&
      (factor.cols <= 4 || rows <= std::max<int64_t>(kLanes / 2, 1))) {
    return Method::dots;
  }
  if (factor.b.col_stride == 1) {
    const bool is_short = rows > 2 * kTileRows && rows <= 128 && a.col_stride == 1;
    return rows <= 3 ? Method::combine : is_short ? Method::panels : Method::activations;
  }
  // Streaming the weights transposes the activations and the result; the classic order transposes
  // the weights. Take the one that moves less.
  const bool few_rows =
      rows * (depth + factor.cols) <= 2 * depth * factor.cols || rows <= kPanelWidth;
  return output_rows && few_rows && depth <= kMaxWholeDepth ? Method::weights : Method::activations;
}

int64_t packed_rows(int64_t depth) {
  return std::max<int64_t>(kPackedFloats / std::max<int64_t>(depth, 1) / kPanelWidth, 1) *
         kPanelWidth;
}

int64_t scratch_bytes(int64_t rows, int64_t depth, int64_t cols) {
  const int64_t for_weights = depth <= kMaxWholeDepth
                                  ? round_up(std::min(rows, 2 * packed_rows(depth)), kLanes) * depth
                                  : 0;
  const int64_t for_activations = std::min(kPackedFloats, round_up(cols, kGroup) * depth);
  return (widening_floats(depth) + std::max(for_weights, for_activations)) *
         static_cast<int64_t>(sizeof(float));
}

/// Computes `area`, whose columns count groups across all the factors. `packed` says whether the
/// scratch holds its rows of `a`.
void multiply_area(Matrix a, int64_t all_rows, int64_t depth, std::span<const Factor> factors,
                   Rectangle area, FactorFinished finished, float* room, bool& packed) {
  float* scratch = room + widening_floats(depth);
  int64_t group = 0;
  for (size_t f = 0; f < factors.size(); ++f) {
    const Factor& factor = factors[f];
    const int64_t col = std::max<int64_t>(area.col - group, 0) * kGroup;
    const int64_t cols = std::min((area.col + area.cols - group) * kGroup, factor.cols) - col;
    group += ceil_div(factor.cols, kGroup);
    if (cols <= 0) continue;

    const auto report = [&](const Rectangle& done) { finished(f, done); };
    const Part part{a, depth, factor, {area.row, area.rows, col, cols}, report, room};
    const Matrix rows = a.from(area.row, 0);
    if (col == 0 && factor.row_sums != nullptr)
      fill_floats(0, area.rows, factor.row_sums + area.row);
    switch (choose(a, all_rows, depth, factor)) {
      case Method::dots:
        for_few_rows(part, factor.b.transposed().from(col, 0),
                     [](auto... arguments) HWY_ATTR { dot_rows(arguments...); });
        break;
      case Method::combine:
        for_few_rows(part, factor.b.from(0, col),
                     [](auto... arguments) HWY_ATTR { combine_rows(arguments...); });
        break;
      case Method::weights:
        if (!packed) {
          pack_panels(rows.transposed(), depth, area.rows - dotted_rows(a, area.rows), scratch);
        }
        packed = true;
        with_storage(factor.b.type, [&]<class T>(T) HWY_ATTR { stream_weights<T>(part, scratch); });
        break;
      case Method::panels:
        packed = false;
        stream_panels(part, scratch);
        break;
      case Method::activations:
        packed = false;
        stream_activations(part, scratch);
        break;
    }
  }
}

void multiply_all(Matrix a, int64_t rows, int64_t depth, std::span<const Factor> factors,
                  FactorFinished finished, const Team& team) {
  int64_t groups = 0;
  bool packs_rows = false;
  for (const Factor& factor : factors) {
    groups += ceil_div(factor.cols, kGroup);
    packs_rows = packs_rows || choose(a, rows, depth, factor) == Method::weights;
  }
  if (rows == 0 || groups == 0) return;

  // Even a single row has to read all the weights, which costs as much as a few rows' arithmetic.
  const auto columns = static_cast<double>(groups * kGroup);
  const double cycles =
      static_cast<double>(rows + 2) * columns * static_cast<double>(depth + 8) / kLanes;
  const int64_t threads = team.worth(cycles);
  const int64_t unit = packs_rows ? kLanes : kTileRows;
  const int64_t units = ceil_div(rows, unit);
  // A thread reads its rows of `a` and its columns of the factors. Of the grids that use every
  // thread, take the one in which the slowest thread has the least to do. Rows cost more than
  // columns: a thread that keeps to its own rows from layer to layer finds them in its own cache.
  const int64_t fewest = packs_rows ? ceil_div(units * unit, 2 * packed_rows(depth)) : 1;
  int64_t down = 1;
  int64_t across = 1;
  double best = kInfinity;
  for (int64_t ways = 1; ways <= threads; ++ways) {
    const int64_t tall = std::min(round_up(fewest, ways), units);
    // With fewer rows than this, a thread waits for the weights that it streams.
    if (ways > 1 && rows / ways < 48 && threads / ways < groups) break;
    const int64_t wide = std::min(threads / ways, groups);
    const auto height = static_cast<double>(ceil_div(units, tall) * unit);
    const auto width = static_cast<double>(ceil_div(groups, wide) * kGroup);
    const double cost =
        static_cast<double>(ceil_div(tall, ways)) * (height * width + 128 * height + 8 * width);
    if (cost < best) {
      best = cost;
      down = tall;
      across = wide;
    }
  }

  // Others can take over a slow member's pieces. Narrower ones would start their streams too often.
  const int64_t members = std::min(threads, down * across);
  const int64_t pieces = std::clamp<int64_t>(groups / across / kPieceGroups, 1,
                                             Team::tasks_for(members, cycles) / members);
  std::array<int64_t, Team::kMaxSize> packed_rows_of;
  std::fill_n(packed_rows_of.begin(), members, -1);
  const auto task = [&](int64_t index, const Team& member) HWY_ATTR {
    const int64_t i = index / pieces % down;
    const int64_t j = index / pieces / down * pieces + index % pieces;
    const int64_t row = units * i / down * unit;
    const int64_t group = groups * j / (across * pieces);
    const Rectangle area{row, std::min(units * (i + 1) / down * unit, rows) - row, group,
                         groups * (j + 1) / (across * pieces) - group};
    bool packed = packed_rows_of[member.index()] == i;
    multiply_area(a, rows, depth, factors, area, finished, member.scratch<float>(), packed);
    packed_rows_of[member.index()] = packed ? i : -1;
  };
  team.parallel_for(down * across * pieces, members, task);
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(scratch_bytes);
HWY_EXPORT(multiply_all);

int64_t fma_gemm_scratch_bytes(int64_t rows, int64_t depth, int64_t cols) {
  return HWY_DYNAMIC_DISPATCH(scratch_bytes)(rows, depth, cols);
}

void fma_gemm(Matrix a, int64_t rows, int64_t depth, std::span<const Factor> factors,
              FactorFinished finished, const Team& team) {
  HWY_DYNAMIC_DISPATCH(multiply_all)(a, rows, depth, factors, finished, team);
}

int64_t gemm_scratch_bytes(int64_t rows, int64_t depth, int64_t cols) {
  return std::max(fma_gemm_scratch_bytes(rows, depth, cols),
                  pair_gemm_scratch_bytes(rows, depth, cols));
}

void gemm(Matrix a, int64_t rows, int64_t depth, std::span<const Factor> factors,
          FactorFinished finished, const Team& team, Arithmetic arithmetic) {
  int64_t cols = 0;
  for (const Factor& factor : factors) cols += factor.cols;
  if (suits_pairs(arithmetic, rows, depth, cols) ||
      streams_through_tiles(arithmetic, rows, depth, factors))
    return pair_gemm(a, rows, depth, factors, finished, team, arithmetic);
  fma_gemm(a, rows, depth, factors, finished, team);
}

}  // namespace strop::kernels
#endif
