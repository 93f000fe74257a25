// A step is divided into areas of items x units. For each, the product with the state goes to the
// nearest cache, and the gates are computed from there. A *block* of units is one panel wide, and
// has a packed panel of weights for each gate.
#include "kernels/recurrent.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/recurrent.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/math-inl.h"
#include "kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

/// So many items share each reading of a panel. Their sums for four gates take 24 KiB at most.
constexpr int64_t kAreaRows = 32;
constexpr int64_t kAreaFloats = kAreaRows * kPanelWidth;

/// Who computes what. Items never depend on each other, so a thread with items of its own takes
/// them through all the steps and waits for nobody; but it reads all the weights. Where those would
/// not stay in its cache, or items are few, it has units of its own instead, and so a part of the
/// weights, and the threads meet after each step.
class Schedule {
 public:
  Schedule(const Recurrence& layer, const Team& team)
      : team_(team), batch_(layer.batch), width_(layer.width), vectors_(ceil_div(width_, kLanes)) {
    constexpr int64_t kCachedFloats = 96 << 10;
    // Meeting, and reading the others' results, takes about as long as this.
    constexpr double kMeetingCycles = 4000;
    const int64_t by_steps =
        std::min(team.worth(layer.step_cycles()),
                 std::max<int64_t>(static_cast<int64_t>(layer.step_cycles() / kMeetingCycles), 1));
    const int64_t by_items =
        std::min(team.worth(layer.step_cycles() * static_cast<double>(layer.steps)),
                 ceil_div(batch_, kTileRows / 2));
    meets_ = by_steps > by_items || (by_steps > 1 && layer.packed_floats() > kCachedFloats);
    members_ = meets_ ? by_steps : by_items;
    blocks_ = ceil_div(vectors_, kPanelVectors);
    groups_ = members_;
    if (!meets_) return;
    // A panel of one vector is slow, so items are divided before blocks get that narrow.
    groups_ = std::min(ceil_div(2 * members_, vectors_), ceil_div(batch_, kTileRows));
    blocks_ = std::min(round_up(blocks_, std::max<int64_t>(members_ / groups_, 1)), vectors_);
  }

  /// Calls `body(unit, units)` for each block, where possible on the thread that will read it.
  void for_blocks(FunctionRef<void(int64_t, int64_t)> body) const {
    team_.parallel_for(blocks_, members_, [&](int64_t block, const Team&) {
      body(first_unit(block), first_unit(block + 1) - first_unit(block));
    });
  }

  /// Calls `body(turn, area)` for each area in each turn, after its items' areas in the last.
  void for_areas(int64_t turns, FunctionRef<void(int64_t, const Rectangle&)> body) const {
    const auto work = [&](int64_t turn, int64_t block, int64_t group) {
      const int64_t unit = first_unit(block);
      for (int64_t item = first_item(group), end = first_item(group + 1); item < end;
           item += kAreaRows)
        body(turn, {item, std::min(kAreaRows, end - item), unit, first_unit(block + 1) - unit});
    };
    if (meets_) {
      for (int64_t turn = 0; turn < turns; ++turn) {
        team_.parallel_for(blocks_ * groups_, members_, [&](int64_t task, const Team&) {
          work(turn, task / groups_, task % groups_);
        });
      }
      return;
    }
    team_.parallel_for(groups_, members_, [&](int64_t group, const Team&) {
      for (int64_t turn = 0; turn < turns; ++turn) {
        for (int64_t block = 0; block < blocks_; ++block) work(turn, block, group);
      }
    });
  }

 private:
  int64_t first_unit(int64_t block) const {
    return std::min(vectors_ * block / blocks_ * kLanes, width_);
  }
  int64_t first_item(int64_t group) const {
    const int64_t rows = batch_ >= groups_ * kTileRows ? kTileRows : kTileRows / 2;
    return std::min(ceil_div(batch_, rows) * group / groups_ * rows, batch_);
  }

  const Team& team_;
  int64_t batch_;
  int64_t width_;
  int64_t vectors_;
  bool meets_;
  int64_t members_;
  int64_t blocks_;
  int64_t groups_;  // Of items.
};

int64_t panel_at(const Recurrence& layer, int64_t unit, int64_t units, int64_t gate) {
  return (unit * layer.gates() + gate * round_up(units, kLanes)) * layer.width;
}

/// `first` is the first gate's weights, as depth x units.
void pack(const Recurrence& layer, const Schedule& schedule, Matrix first, float* packed) {
  schedule.for_blocks([&](int64_t unit, int64_t units) HWY_ATTR {
    for (int64_t gate = 0; gate < layer.gates(); ++gate) {
      pack_panel(first.after(gate * layer.width * layer.width).from(0, unit), layer.width, units,
                 round_up(units, kLanes), packed + panel_at(layer, unit, units, gate));
    }
  });
}

template <int64_t kVectors>
HWY_NOINLINE void multiply_half(const Tile& tile, const float* panel, float* out) {
  const auto put = [&](const auto& sums) __attribute__((always_inline)) HWY_ATTR {
#pragma GCC unroll 4
    for (int64_t r = 0; r < kTileRows / 2; ++r) {
#pragma GCC unroll 3
      for (int64_t v = 0; v < kVectors; ++v) {
        float* to = out + r * kPanelWidth + v * kLanes;
        store(tile.accumulate ? hn::Add(sums[r][v], load(to)) : sums[r][v], to);
      }
    }
  };
  with_sums<kTileRows / 2, kVectors>(tile, panel, put);
}

/// sums (+)= the area's rows of `a` x one panel, in whole tiles. Before each, it calls
/// `fetch(tile, item, items)`, so that what the gates will read arrives in the meantime.
template <class Fetch>
HWY_INLINE void multiply_area(Matrix a, const Rectangle& area, int64_t depth, const float* panel,
                              bool accumulates, float* sums, const Fetch& fetch) {
  const int64_t vectors = ceil_div(area.cols, kLanes);
  Tile tile;
  tile.depth = depth;
  tile.accumulate = accumulates;
  for (int64_t r = 0; r < area.rows; r += kTileRows) {
    fetch(tile, area.row + r, std::min(kTileRows, area.rows - r));
    tile.aim(a.from<float>(area.row + r, 0), area.rows - r);
    float* out = sums + r * kPanelWidth;
    if (area.rows - r > kTileRows / 2) {
      multiply(tile, panel, vectors * kLanes, out, kPanelWidth);
    } else {
      (vectors == 3   ? multiply_half<3>
       : vectors == 2 ? multiply_half<2>
                      : multiply_half<1>)(tile, panel, out);
    }
  }
}

HWY_INLINE void fetch_rows(const float* first, int64_t rows, int64_t stride, int64_t cols) {
  constexpr int64_t kLine = 16;
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < cols; c += kLine) __builtin_prefetch(first + r * stride + c, 0, 2);
  }
}

/// A record is step x vector of units x item x number x lane, so an area's is a few long runs.
HWY_INLINE int64_t record_at(const Recurrence& layer, int64_t step, int64_t unit, int64_t item) {
  const int64_t lanes = std::min(kLanes, layer.width - unit);
  return ((step * layer.width + unit) * layer.batch + item * lanes) * Recurrence::kRecorded;
}

/// Has the tile fetch as it goes the record of its items, for one vector of units.
HWY_INLINE void fetch_record(Tile& tile, const Recurrence& layer, const float* record, int64_t step,
                             int64_t unit, int64_t item) {
  constexpr int64_t kBytes = kTileRows * kLanes * Recurrence::kRecorded * sizeof(float);
  tile.ahead = record + record_at(layer, step, unit, item);
  tile.ahead_step = std::min<int64_t>(ceil_div(kBytes, layer.width), 32);
}

HWY_INLINE V sigmoid(V x) { return times_sigmoid(splat(1), x); }
/// `gradient` times the slope of the function that gave `y`.
HWY_INLINE V through_sigmoid(V gradient, V y) { return hn::Mul(gradient, hn::NegMulAdd(y, y, y)); }
HWY_INLINE V through_tanh(V gradient, V y) {
  return hn::Mul(gradient, hn::NegMulAdd(y, y, splat(1)));
}

/// Calls `body(item, unit, lanes, place)` for each vector of an area. `place` is among its sums.
template <class Body>
HWY_INLINE void for_area(const Rectangle& area, const Body& body) {
  for (int64_t r = 0; r < area.rows; ++r) {
    for_vectors(area.cols, [&](int64_t i, int64_t n) __attribute__((always_inline))
                           HWY_ATTR { body(area.row + r, area.col + i, n, r * kPanelWidth + i); });
  }
}

void step_forward(const Recurrence layer, const Recurrence::Forward a, int64_t turn,
                  const Rectangle area) {
  const int64_t width = layer.width;
  const int64_t count = layer.gate_count();
  const int64_t step = layer.reverse ? layer.steps - 1 - turn : turn;
  const int64_t states = layer.batch * width;
  const float* driven = a.driven + step * layer.batch * count;
  float* after = a.out + step * states;
  const float* before = turn == 0 ? a.hidden : after + (layer.reverse ? states : -states);

  HWY_ALIGN float sums[4 * kAreaFloats];
  for (int64_t gate = 0; gate < layer.gates(); ++gate) {
    const int64_t first = gate * width + area.col;
    if (a.packed == nullptr) {
      dot_rows({before + area.row * width, width, 1}, area.rows,
               {(a.weights + first * width).data, width, 1, a.weights.type}, area.cols, width,
               sums + gate * kAreaFloats, kPanelWidth);
      continue;
    }
    const auto fetch = [&](Tile& tile, int64_t item, int64_t items) HWY_ATTR {
      fetch_rows(driven + item * count + first, items, count, area.cols);
      if (gate == 0) fetch_rows(after + item * width + area.col, items, width, area.cols);
      if (gate == 1 && a.record != nullptr)
        fetch_rows(a.before + step * states + item * width + area.col, items, width, area.cols);
      if (a.record != nullptr && gate * kLanes < area.cols)
        fetch_record(tile, layer, a.record, step, area.col + gate * kLanes, item);
    };
    multiply_area({before, width, 1}, area, width,
                  a.packed + panel_at(layer, area.col, area.cols, gate), false,
                  sums + gate * kAreaFloats, fetch);
  }

  for_area(area, [&](int64_t item, int64_t unit, int64_t n,
                     int64_t place) __attribute__((always_inline)) HWY_ATTR {
    const int64_t at = item * width + unit;
    const auto input = [&](int64_t gate) __attribute__((always_inline))
                       HWY_ATTR { return load(driven + item * count + gate * width + unit, n); };
    const auto state = [&](int64_t gate) __attribute__((always_inline)) HWY_ATTR {
      return hn::Add(load(sums + gate * kAreaFloats + place, n),
                     load(a.bias + gate * width + unit, n));
    };
    V kept[Recurrence::kRecorded];
    kept[0] = sigmoid(hn::Add(input(0), state(0)));
    kept[1] = sigmoid(hn::Add(input(1), state(1)));
    if (layer.cell == Recurrence::Cell::lstm) {
      kept[2] = hyperbolic_tangent(hn::Add(input(2), state(2)));
      kept[3] = sigmoid(hn::Add(input(3), state(3)));
      kept[4] = load(a.memory + at, n);
      const V memory = hn::MulAdd(kept[1], kept[4], hn::Mul(kept[0], kept[2]));
      store(memory, a.memory + at, n);
      store(hn::Mul(kept[3], hyperbolic_tangent(memory)), after + at, n);
    } else {
      kept[3] = state(2);
      kept[2] = hyperbolic_tangent(hn::MulAdd(kept[0], kept[3], input(2)));
      kept[4] = hn::Sub(load(before + at, n), kept[2]);
      store(hn::MulAdd(kept[4], kept[1], kept[2]), after + at, n);
    }
    if (a.record == nullptr) return;
    float* record = a.record + record_at(layer, step, unit, item);
    for (int64_t k = 0; k < Recurrence::kRecorded; ++k) store(kept[k], record + k * n, n);
    store(load(before + at, n), a.before + step * states + at, n);
  });
}

/// The turn after the last step's gives the gradient of the first state.
void step_backward(const Recurrence layer, const Recurrence::Backward a, int64_t turn,
                   const Rectangle area) {
  const bool is_lstm = layer.cell == Recurrence::Cell::lstm;
  const bool is_extra = turn == layer.steps;
  const int64_t width = layer.width;
  const int64_t count = layer.gate_count();
  const int64_t step = layer.reverse ? turn : layer.steps - 1 - turn;
  const int64_t gates = layer.batch * count;

  HWY_ALIGN float sums[kAreaFloats];
  for (int64_t gate = 0; turn > 0 && gate < layer.gates(); ++gate) {
    const float* later = a.recurrent + (layer.reverse ? step - 1 : step + 1) * gates;
    const auto fetch = [&](Tile& tile, int64_t item, int64_t items) HWY_ATTR {
      if (is_extra) return;
      fetch_rows(a.driven + step * gates + item * count + gate * width + area.col, items, count,
                 area.cols);
      if (gate * kLanes < area.cols)
        fetch_record(tile, layer, a.record, step, area.col + gate * kLanes, item);
      if (gate == layer.gates() - 1) {
        fetch_rows(a.out.at(item, area.col) + step * a.out_stride, items, a.out.row_stride,
                   area.cols);
      }
    };
    multiply_area({later + gate * width, count, 1}, area, width,
                  a.packed + panel_at(layer, area.col, area.cols, gate), gate > 0, sums, fetch);
  }

  for_area(area, [&](int64_t item, int64_t unit, int64_t n,
                     int64_t place) __attribute__((always_inline)) HWY_ATTR {
    const int64_t at = item * width + unit;
    V hidden = turn > 0 ? load(sums + place) : is_lstm ? load(a.last + at, n) : zero();
    if (!is_lstm) hidden = hn::Add(hidden, load(a.carried + at, n));
    if (is_extra) return store(hidden, a.hidden + at, n);
    hidden = hn::Add(hidden, load(a.out.at(item, unit) + step * a.out_stride, n));
    V kept[Recurrence::kRecorded];
    const float* record = a.record + record_at(layer, step, unit, item);
    for (int64_t k = 0; k < Recurrence::kRecorded; ++k) kept[k] = load(record + k * n, n);
    const auto put =
        [&](V gradient, float* all, int64_t gate) __attribute__((always_inline))
        HWY_ATTR { store(gradient, all + step * gates + item * count + gate * width + unit, n); };
    if (is_lstm) {
      const V shown = hyperbolic_tangent(hn::MulAdd(kept[1], kept[4], hn::Mul(kept[0], kept[2])));
      const V memory =
          hn::Add(load(a.carried + at, n), through_tanh(hn::Mul(hidden, kept[3]), shown));
      put(through_sigmoid(hn::Mul(memory, kept[2]), kept[0]), a.driven, 0);
      put(through_sigmoid(hn::Mul(memory, kept[4]), kept[1]), a.driven, 1);
      put(through_tanh(hn::Mul(memory, kept[0]), kept[2]), a.driven, 2);
      put(through_sigmoid(hn::Mul(hidden, shown), kept[3]), a.driven, 3);
      store(hn::Mul(memory, kept[1]), a.carried + at, n);
    } else {
      const V fresh = through_tanh(hn::NegMulAdd(hidden, kept[1], hidden), kept[2]);
      for (float* all : {a.driven, a.recurrent}) {
        put(through_sigmoid(hn::Mul(fresh, kept[3]), kept[0]), all, 0);
        put(through_sigmoid(hn::Mul(hidden, kept[4]), kept[1]), all, 1);
      }
      put(fresh, a.driven, 2);
      put(hn::Mul(fresh, kept[0]), a.recurrent, 2);
      store(hn::Mul(hidden, kept[1]), a.carried + at, n);
    }
  });
}

void run_forward(const Recurrence& layer, const Recurrence::Forward& a, const Team& team) {
  const Schedule schedule(layer, team);
  if (a.packed != nullptr)
    pack(layer, schedule, {a.weights.data, 1, layer.width, a.weights.type}, a.packed);
  schedule.for_areas(layer.steps, [&](int64_t turn, const Rectangle& area)
                                      HWY_ATTR { step_forward(layer, a, turn, area); });
}

void run_backward(const Recurrence& layer, const Recurrence::Backward& a, const Team& team) {
  const Schedule schedule(layer, team);
  const int64_t turns = layer.steps + int64_t{a.hidden != nullptr};
  if (turns > 1) pack(layer, schedule, {a.weights.data, layer.width, 1, a.weights.type}, a.packed);
  schedule.for_areas(turns, [&](int64_t turn, const Rectangle& area)
                                HWY_ATTR { step_backward(layer, a, turn, area); });
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(run_forward);
HWY_EXPORT(run_backward);

void Recurrence::run(const Forward& arrays, const Team& team) const {
  if (batch > 0 && width > 0) HWY_DYNAMIC_DISPATCH(run_forward)(*this, arrays, team);
}

void Recurrence::run(const Backward& arrays, const Team& team) const {
  if (batch > 0 && width > 0) HWY_DYNAMIC_DISPATCH(run_backward)(*this, arrays, team);
}

}  // namespace strop::kernels
#endif
