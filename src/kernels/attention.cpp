#include "kernels/attention.h"

#include <cmath>
#include <utility>

#include "base/layout.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/attention.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/math-inl.h"
#include "kernels/panel_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

/// Keys whose scores exist at one time. The softmax is kept up to date from block to block.
constexpr int64_t kKeyBlock = 256;

struct Head {
  Matrix q, k, v, mask, out;
  int64_t first_query;        // Counting through all the heads.
  float* key_room = nullptr;  // For widening.
  float* value_room = nullptr;
};

Head head_of(const Attention& p, int64_t index) {
  const int64_t item = index / p.heads;
  const int64_t head = index % p.heads;
  const int64_t shared = head / (p.heads / p.key_heads);
  return {p.q.of(item, head),   p.k.of(item, shared),
          p.v.of(item, shared), p.mask.first.data != nullptr ? p.mask.of(item, head) : Matrix{},
          p.out.of(item, head), index * p.queries};
}

/// How many keys the queries before `end` have to visit. Torch's kernel multiplies hidden values by
/// zero up to the end of a block of 512, so a NaN among them counts.
int64_t keys_to_visit(const Attention& p, const Head& head, int64_t end) {
  if (!p.causal || end >= p.keys) return p.keys;
  const int64_t limit = std::min(round_up(end, 512), p.keys);
  for (int64_t key = end; key < limit; ++key) {
    const auto is_finite = [&]<class T>(T)
                               HWY_ATTR { return all_finite(head.v.at<T>(key, 0), p.value_depth); };
    if (!with_storage(head.v.type, is_finite)) return limit;
  }
  return end;
}

/// What to subtract from the scores: their maximum, unless all of them are minus infinity.
HWY_INLINE V shift_for(V peak) { return hn::IfThenZeroElse(hn::Eq(peak, splat(-kInfinity)), peak); }

HWY_INLINE V normaliser(const Attention& p, V total) {
  const V inverse = hn::Div(splat(1.0F), total);
  return p.zero_masked_rows ? hn::IfThenZeroElse(hn::Eq(total, zero()), inverse) : inverse;
}

void keep_statistics(const Attention& p, int64_t query, float peak, float total) {
  if (p.shifts == nullptr) return;
  const bool is_masked = total == 0;
  p.shifts[query] = is_masked ? 0 : p.factors != nullptr ? peak : peak + std::log(total);
  if (p.factors != nullptr) p.factors[query] = is_masked ? 0 : 1 / total;
}

/// One query, with the keys across the lanes.
void attend_row(const Attention& p, const Head& head, int64_t query, float* scores) {
  const int64_t keys = keys_to_visit(p, head, query + 1);
  float* room = scores + 2 * p.keys;
  dot_rows({as_floats(head.q.from(query, 0).reals(), p.depth, room), 0, 1}, 1, head.k, keys,
           p.depth, scores, 0);
  float peak = -kInfinity;
  for (int64_t key = 0; key < keys; ++key) {
    float score = p.causal && key > query ? -kInfinity : scores[key] * p.scale;
    if (head.mask.data != nullptr) score += *head.mask.at(query, key);
    scores[key] = score;
    peak = std::max(peak, score);
  }
  const V shift = shift_for(splat(peak));
  const double total = sum_vectors(keys, [&](int64_t i, int64_t n) HWY_ATTR {
    const V weight = decay(hn::Sub(load(scores + i, n), shift));
    store(weight, scores + i, n);
    return weight;
  });
  keep_statistics(p, head.first_query + query, peak, static_cast<float>(total));
  if (p.dropout.drops()) {
    float* factors = scores + p.keys;
    p.dropout.fill((head.first_query + query) * p.keys, keys, factors);
    for (int64_t key = 0; key < keys; ++key) scores[key] *= factors[key];
  }
  const Reals result = head.out.from(query, 0).reals();
  float* out = room_for(result, room);
  combine_rows({scores, 0, 1}, 1, head.v, p.value_depth, keys, out, 0);
  const V factor = normaliser(p, splat(static_cast<float>(total)));
  for_vectors(p.value_depth, [&](int64_t i, int64_t n) HWY_ATTR {
    store(hn::Mul(load(out + i, n), factor), out + i, n);
  });
  put_floats(out, p.value_depth, result);
}

/// A panel of queries across the lanes. Everything is transposed, so that keys and values are read
/// where they lie and the softmax needs no work between lanes.
class QueryPanel {
 public:
  QueryPanel(const Attention& p, const Head& head, const PanelProduct& product, int64_t query,
             int64_t width, float* scratch)
      : p_(p),
        head_(head),
        product_(product),
        query_(query),
        width_(width),
        count_(std::min(width, p.queries - query)),
        queries_(scratch),
        scores_(queries_ + p.depth * width),
        mask_(scores_ + kKeyBlock * width),
        dropped_(mask_ + kKeyBlock * width),
        sums_(dropped_ + kKeyBlock * width) {}

  static int64_t floats(int64_t depth, int64_t value_depth) {
    return (depth + 3 * kKeyBlock + round_up(value_depth, kTileRows)) * kPanelWidth;
  }

  void run() {
    pack_panel(head_.q.from(query_, 0).transposed(), p_.depth, count_, width_, queries_);
    fill_floats(-kInfinity, width_, peaks_);
    fill_floats(0, width_, totals_);
    const int64_t keys = keys_to_visit(p_, head_, query_ + count_);
    for (int64_t key = 0; key < keys; key += kKeyBlock) {
      const int64_t block = std::min(kKeyBlock, keys - key);
      score(key, block);
      for (int64_t lane = 0; lane < width_; lane += kLanes) weigh(key, block, lane);
      if (p_.dropout.drops()) drop(key, block);
      const Matrix values =
          product_.readable(head_.v.from(key, 0), block, p_.value_depth, head_.value_room);
      product_(values.transposed(), p_.value_depth, block, scores_, width_, sums_, key > 0);
    }
    for (int64_t i = 0; i < count_; ++i)
      keep_statistics(p_, head_.first_query + query_ + i, peaks_[i], totals_[i]);
    for (int64_t lane = 0; lane < width_; lane += kLanes) {
      scale_sums(lane, normaliser(p_, load(totals_ + lane)));
    }
    convert({sums_, 1, width_}, count_, p_.value_depth, head_.out.from(query_, 0));
  }

 private:
  void score(int64_t key, int64_t block) {
    product_(product_.readable(head_.k.from(key, 0), block, p_.depth, head_.key_room), block,
             p_.depth, queries_, width_, scores_, false);
    if (head_.mask.data != nullptr && head_.mask.row_stride != 0) {
      pack_panel(head_.mask.from(query_, key).transposed(), block, count_, width_, mask_);
    }
  }

  /// Turns one vector of queries' scores into weights.
  void weigh(int64_t key, int64_t block, int64_t lane) {
    const int64_t width = width_;
    float* scores = scores_ + lane;
    const V scale = splat(p_.scale);
    const V position = hn::Iota(Floats(), 0);
    // Keys past this one are hidden from at least the first lane.
    const int64_t diagonal = p_.causal ? query_ + lane - key : block;
    const V before = load(peaks_ + lane);
    V peak = before;
    const auto find_peak = [&](const auto& bias) HWY_ATTR {
      for (int64_t r = 0; r < block; ++r) {
        V score = load(scores + r * width);
        score = hn::Mul(score, scale);
        if (r > diagonal) {
          const auto hidden = hn::Lt(position, splat(static_cast<float>(r - diagonal)));
          score = hn::IfThenElse(hidden, splat(-kInfinity), score);
        }
        score = hn::Add(score, bias(r));
        store(score, scores + r * width);
        peak = hn::Max(score, peak);
      }
    };
    const Matrix mask = head_.mask;
    if (mask.data == nullptr) {
      find_peak([](int64_t) HWY_ATTR { return zero(); });
    } else if (mask.row_stride == 0) {
      find_peak([=](int64_t r) HWY_ATTR { return splat(*mask.at(0, key + r)); });
    } else {
      find_peak([packed = mask_ + lane, width](int64_t r)
                    HWY_ATTR { return load(packed + r * width); });
    }

    const V shift = shift_for(peak);
    V total = zero();
    for (int64_t r = 0; r < block; ++r) {
      const V weight = decay(hn::Sub(load(scores + r * width), shift));
      store(weight, scores + r * width);
      total = hn::Add(total, weight);
    }
    const V fade = decay(hn::Sub(before, shift));
    store(peak, peaks_ + lane);
    store(hn::MulAdd(load(totals_ + lane), fade, total), totals_ + lane);
    if (key > 0) scale_sums(lane, fade);
  }

  /// The mask's panel is free by now.
  void drop(int64_t key, int64_t block) {
    for (int64_t i = 0; i < count_; ++i)
      p_.dropout.fill((head_.first_query + query_ + i) * p_.keys + key, block,
                      dropped_ + i * block);
    pack_panel({dropped_, 1, block}, block, count_, width_, mask_);
    for (int64_t i = 0; i < block * width_; i += kLanes)
      store(hn::Mul(load(scores_ + i), load(mask_ + i)), scores_ + i);
  }

  void scale_sums(int64_t lane, V factor) {
    for (int64_t r = 0; r < p_.value_depth; ++r) {
      float* sum = sums_ + r * width_ + lane;
      store(hn::Mul(load(sum), factor), sum);
    }
  }

  const Attention& p_;
  const Head& head_;
  const PanelProduct& product_;
  int64_t query_, width_, count_;
  float *queries_, *scores_, *mask_, *dropped_, *sums_;
  float peaks_[kPanelWidth] = {};
  float totals_[kPanelWidth] = {};
};

int64_t longest_side(const Attention& p) { return std::max({kKeyBlock, p.depth, p.value_depth}); }

/// Fewer queries than this are not worth a panel.
constexpr int64_t kFewestQueries = std::max<int64_t>(kLanes / 4, 1) + 1;

/// The register tile reads keys and values in half precision from a copy: of a whole head if that
/// stays in the cache for all its panels, and otherwise of a block at a time.
constexpr int64_t kMostWidenedKeys = 1024;
/// A single query has the scores of all its keys at once, so more than this go through a panel.
constexpr int64_t kMostRowKeys = 4096;

int64_t widened_floats(const Attention& p, Matrix operand, int64_t depth) {
  const bool is_widened =
      operand.type != DType::f32 && (p.queries >= kFewestQueries || p.keys > kMostRowKeys);
  return is_widened ? round_up(room_floats(std::min(p.keys, kMostWidenedKeys), depth), 16) : 0;
}

int64_t scratch_bytes(const Attention& p) {
  return (PanelProduct::floats(longest_side(p)) + widened_floats(p, p.k.first, p.depth) +
          widened_floats(p, p.v.first, p.value_depth) +
          std::max(QueryPanel::floats(p.depth, p.value_depth),
                   2 * std::min(p.keys, kMostRowKeys) + p.depth + p.value_depth)) *
         static_cast<int64_t>(sizeof(float));
}

/// The problem in which the positions of one packed sequence are all that there are.
Attention quantized(Attention p, int64_t item) {
  for (Heads* each : {&p.q, &p.k, &p.v, &p.out})
    *each = {each->first.from(p.spans.row(item), 0), 0, each->head_stride};
  if (p.mask.first.data != nullptr)
    p.mask.first = p.mask.first.from(p.spans.begin(item), p.spans.begin(item));
  p.queries = p.keys = p.spans.count(item);
  return p;
}

void attend_all(const Attention& all, const Team& team) {
  // Heads are cut into runs of queries, so that a few long heads can occupy many threads.
  constexpr int64_t kRun = 4 * kPanelWidth;
  const int64_t runs = ceil_div(all.queries, kRun);
  const int64_t heads = all.batch * all.heads;
  const double cycles = static_cast<double>(std::min(all.queries + 2, kRun) * all.keys) *
                        static_cast<double>(all.depth + all.value_depth + 20) / kLanes;
  const auto work = [&](int64_t task, const Team& member) HWY_ATTR {
    const Attention p = all.spans.table != nullptr ? quantized(all, task / runs / all.heads) : all;
    Head head = head_of(p, task / runs);
    const int64_t begin = task % runs * kRun;
    const int64_t count = std::min(kRun, p.queries - begin);
    auto* scratch = member.scratch<float>();
    const PanelProduct product(p, longest_side(p), scratch);
    head.key_room = std::exchange(scratch, scratch + widened_floats(p, head.k, p.depth));
    head.value_room = std::exchange(scratch, scratch + widened_floats(p, head.v, p.value_depth));
    if (count >= kFewestQueries && p.keys <= kMostWidenedKeys) {
      head.k = product.readable(head.k, p.keys, p.depth, head.key_room);
      head.v = product.readable(head.v, p.keys, p.value_depth, head.value_room);
    }
    for_panels(count, [&](int64_t at, int64_t width) HWY_ATTR {
      if ((count - at >= kFewestQueries || product.uses_pairs() || p.keys > kMostRowKeys) &&
          p.keys > 0)
        return QueryPanel(p, head, product, begin + at, width, scratch).run();
      for (int64_t query = at; query < count; ++query) attend_row(p, head, begin + query, scratch);
    });
  };
  const Team alone(team.scratch<std::byte>());
  (team.worth(cycles * static_cast<double>(heads * runs)) > 1 ? team : alone)
      .parallel_for(heads * runs, work);
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(scratch_bytes);
HWY_EXPORT(attend_all);

bool Attention::uses_pairs() const {
  // Blocks this small do not pay for being split into several pieces.
  return (arithmetic == Arithmetic::bf16 || arithmetic == Arithmetic::medium) &&
         std::min(queries, keys) >= 32 &&
         suits_pairs(arithmetic, queries, std::min(depth, value_depth), keys);
}

int64_t attention_scratch_bytes(const Attention& problem) {
  return HWY_DYNAMIC_DISPATCH(scratch_bytes)(problem);
}

void attend(const Attention& problem, const Team& team) {
  HWY_DYNAMIC_DISPATCH(attend_all)(problem, team);
}

}  // namespace strop::kernels
#endif
