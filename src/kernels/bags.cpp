#include "kernels/bags.h"

#include "base/error.h"
#include "base/layout.h"
#include "kernels/modulus.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/bags.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

/// Rows whose fetch is under way. Lookups miss the cache, so they are started long before use.
class Pipeline {
 public:
  void push(const Bags& bags, const float* row, float weight, float* out, bool opens) {
    if (tail_ - head_ == kDepth) retire();
    for (int64_t i = 0; i < std::min<int64_t>(bags.width, 128); i += 16)
      __builtin_prefetch(row + i);
    __builtin_prefetch(row + bags.width - 1);
    queue_[tail_++ % kDepth] = {&bags, row, out, weight, 1, opens};
  }

  /// Divides the bag by `count` once the row pushed last has been added.
  void divide_last(int64_t count) {
    queue_[(tail_ - 1) % kDepth].divisor = static_cast<float>(count);
  }

  void drain() {
    while (head_ < tail_) retire();
  }

 private:
  static constexpr uint64_t kDepth = 32;

  struct Lookup {
    const Bags* bags;
    const float* row;
    float* out;
    float weight;
    float divisor;
    bool opens;
  };

  HWY_INLINE void retire() {
    const Lookup lookup = queue_[head_++ % kDepth];
    const bool is_max = lookup.bags->pooling == Pooling::max;
    for_vectors(lookup.bags->width,
                [&](int64_t i, int64_t n) __attribute__((always_inline)) HWY_ATTR {
                  V value = hn::Mul(load(lookup.row + i, n), splat(lookup.weight));
                  if (!lookup.opens) {
                    const V so_far = load(lookup.out + i, n);
                    // As in torch, a NaN stays only if it comes first.
                    value = is_max ? at_least(so_far, value) : hn::Add(so_far, value);
                  }
                  if (lookup.divisor != 1) value = hn::Div(value, splat(lookup.divisor));
                  store(value, lookup.out + i, n);
                });
  }

  Lookup queue_[kDepth];
  uint64_t head_ = 0;
  uint64_t tail_ = 0;
};

std::pair<int64_t, int64_t> span_of(const Bags& bags, int64_t bag) {
  if (bags.offsets == nullptr) return {bag * bags.id_stride, bag * bags.id_stride + bags.id_count};
  const int64_t begin = bags.offsets[bag];
  const int64_t end = bag + 1 < bags.offset_count ? bags.offsets[bag + 1] : bags.id_count;
  require(begin >= 0 && begin <= end && end <= bags.id_count && (bag > 0 || begin == 0), "bag ",
          bag, " runs from ", begin, " to ", end, " of ", bags.id_count,
          " ids; offsets must start at 0 and never decrease or overrun");
  return {begin, end};
}

void pool_block(std::span<const Bags> tables, int64_t first_bag, int64_t end_bag) {
  Pipeline pipeline;
  for (const Bags& bags : tables) {
    if (bags.width == 0) continue;
    const Modulus modulus(std::max<int64_t>(bags.modulus, 1), end_bag - first_bag > 4);
    for (int64_t bag = first_bag; bag < end_bag; ++bag) {
      float* out = bags.out + bag * bags.out_stride;
      const auto [begin, end] = span_of(bags, bag);
      int64_t count = 0;
      for (int64_t i = begin; i < end; ++i) {
        const int64_t id = bags.modulus > 0 ? modulus.of(bags.ids[i]) : bags.ids[i];
        if (HWY_UNLIKELY(id < 0 || id >= bags.table_rows)) {
          fail("index ", int64_t{id}, " is out of range for a table of ", bags.table_rows, " rows");
        }
        if (id == bags.skipped) continue;
        pipeline.push(bags, bags.table + id * bags.table_stride,
                      bags.weights != nullptr ? bags.weights[i] : 1, out, count++ == 0);
      }
      if (count == 0) {
        fill_floats(0, bags.width, out);
      } else if (bags.pooling == Pooling::mean) {
        pipeline.divide_last(count);
      }
    }
  }
  pipeline.drain();
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(pool_block);

void pool_bags(std::span<const Bags> tables, int64_t count, const Team& team) {
  if (count == 0) return;
  double cycles = 0;
  for (const Bags& bags : tables) {
    const int64_t ids = bags.offsets != nullptr ? bags.id_count / count : bags.id_count;
    cycles += static_cast<double>((ids + 1) * (40 + bags.width)) / 2;
  }
  team.split(count, cycles, [&](int64_t begin, int64_t end, const Team&) {
    // A block's results stay in cache while the tables take their turns.
    constexpr int64_t kBlock = 64;
    for (; begin < end; begin += kBlock) {
      HWY_DYNAMIC_DISPATCH(pool_block)(tables, begin, std::min(begin + kBlock, end));
    }
  });
}

}  // namespace strop::kernels
#endif
