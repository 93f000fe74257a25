#include "kernels/scores.h"

#include <bit>
#include <cmath>

#include "base/layout.h"
#include "kernels/hash.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/scores.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

/// What one id amounts to in the two lists.
struct Totals {
  int64_t counts[2];
  double scores[2];
};

/// The distinct ids of one row. A few are searched a vector at a time, and many through a table.
class Tally {
 public:
  Tally(std::byte* scratch, int64_t most)
      : ids_(reinterpret_cast<int64_t*>(scratch)),
        totals_(reinterpret_cast<Totals*>(ids_ + round_up(most, 8))),
        table_(reinterpret_cast<int64_t*>(totals_ + most)),
        slots_(most <= 8 * kLanes ? 0 : std::bit_ceil(static_cast<uint64_t>(2 * most))) {
    std::fill_n(table_, slots_, -1);
  }

  Totals& operator[](int64_t id) {
    const int64_t index = slots_ == 0 ? scan(id) : probe(id);
    if (index == size_) {
      ids_[size_] = id;
      totals_[size_++] = {};
    }
    return totals_[index];
  }

  std::span<const Totals> all() const { return {totals_, totals_ + size_}; }

 private:
  int64_t scan(int64_t id) const {
    const hn::ScalableTag<int64_t> tag;
    for (int64_t i = 0; i < size_; i += static_cast<int64_t>(hn::Lanes(tag))) {
      const int64_t lane =
          hn::FindFirstTrue(tag, hn::Eq(hn::LoadU(tag, ids_ + i), hn::Set(tag, id)));
      if (lane >= 0) return std::min(i + lane, size_);
    }
    return size_;
  }

  int64_t probe(int64_t id) {
    for (uint64_t slot = Mixer()(id, 0) >> 16U;; ++slot) {
      int64_t& index = table_[slot & (slots_ - 1)];
      if (index < 0) index = size_;
      if (index == size_ || ids_[index] == id) return index;
    }
  }

  int64_t* ids_;
  Totals* totals_;
  int64_t* table_;
  uint64_t slots_;
  int64_t size_ = 0;
};

double from_totals(Score kind, std::span<const Totals> all, int64_t length) {
  int64_t shared = 0;
  int64_t larger = 0;
  double dot = 0;
  double squares[2] = {};
  for (const auto& [counts, scores] : all) {
    const int64_t common = std::min(counts[0], counts[1]);
    shared += common;
    if (common > 0) larger += std::max(counts[0], counts[1]);
    dot += scores[0] * scores[1];
    for (const int side : {0, 1}) squares[side] += scores[side] * scores[side];
  }
  switch (kind) {
    case Score::overlaps: return shared > 0 ? 1 : 0;
    case Score::overlap_count: return static_cast<double>(shared);
    case Score::max_count: return static_cast<double>(larger);
    case Score::jaccard:
      return shared == 0 ? 0 : static_cast<double>(shared) / static_cast<double>(length - shared);
    default:
      return squares[0] == 0 || squares[1] == 0 ? 0 : dot / std::sqrt(squares[0] * squares[1]);
  }
}

void score_rows(Score kind, int64_t rows, const ScoredLists& input, const ScoredLists& matching,
                std::byte* scratch, float* out) {
  for (int64_t r = 0; r < rows; ++r) {
    const auto each = [&](const ScoredLists& lists, const auto& visit) HWY_ATTR {
      for (int64_t i = lists.offsets[r] - lists.offsets[0];
           i < lists.offsets[r + 1] - lists.offsets[0]; ++i)
        visit(lists.ids[i], lists.scores != nullptr ? double{lists.scores[i]} : 0);
    };
    const int64_t length =
        input.offsets[r + 1] - input.offsets[r] + matching.offsets[r + 1] - matching.offsets[r];
    Tally tally(scratch, length);
    each(input, [&](int64_t id, double score) HWY_ATTR {
      Totals& totals = tally[id];
      ++totals.counts[0];
      totals.scores[0] += score;
    });
    double matched = 0;
    bool is_first = true;
    each(matching, [&](int64_t id, double score) HWY_ATTR {
      Totals& totals = tally[id];
      ++totals.counts[1];
      totals.scores[1] += score;
      if (totals.counts[0] == 0) return;
      if (kind == Score::sum) {
        matched += score;
      } else if (is_first || std::isnan(score) ||
                 (kind == Score::min ? score < matched : score > matched)) {
        matched = score;
      }
      is_first = false;
    });
    out[r] =
        static_cast<float>(kind >= Score::sum ? matched : from_totals(kind, tally.all(), length));
  }
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(score_rows);

int64_t score_scratch_bytes(int64_t longest) {
  // An id, its totals, and up to four slots of the table.
  return round_up(longest, 8) * (8 + 32 + 32);
}

void score_lists(Score kind, int64_t rows, const ScoredLists& input, const ScoredLists& matching,
                 std::byte* scratch, float* out) {
  HWY_DYNAMIC_DISPATCH(score_rows)(kind, rows, input, matching, scratch, out);
}

}  // namespace strop::kernels
#endif
