// Reading quantized weights as fast as memory gives them: by dot products for a few rows, and for
// more, by widening int4 to int8.
#if defined(STROP_KERNELS_PACKED_DOTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STROP_KERNELS_PACKED_DOTS_INL_H
#undef STROP_KERNELS_PACKED_DOTS_INL_H
#else
#define STROP_KERNELS_PACKED_DOTS_INL_H
#endif

#include "kernels/dot-inl.h"
#include "kernels/packed_layout.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {

HWY_INLINE W load_words(const uint32_t* from) {
  return hn::LoadU(Ints(), reinterpret_cast<const int32_t*>(from));
}
HWY_INLINE void store_words(W words, uint32_t* to) {
  hn::StoreU(words, Ints(), reinterpret_cast<int32_t*>(to));
}
HWY_INLINE W splat_word(uint32_t word) { return hn::Set(Ints(), static_cast<int32_t>(word)); }

/// Of the first or the second block of a pair.
template <int kWhich>
HWY_INLINE W step_of(W header) {
  return hn::And(hn::ShiftRight<16 * kWhich>(header), splat_word(255));
}
template <int kWhich>
HWY_INLINE W offset_of(W header) {
  return hn::ShiftRight<24>(hn::ShiftLeft<16 - 16 * kWhich>(header));
}

/// The sum of a block's 32 inputs times its nibbles, which are a byte each by now.
template <class Dot>
HWY_INLINE W dot_block(const uint32_t* inputs, const W (&nibbles)[8]) {
  W sum = hn::Zero(Ints());
#if HWY_TARGET == HWY_AVX2
  // Nibbles are too small to saturate this instruction, and four of its results fit 16 bits.
  if constexpr (std::is_same_v<Dot, WidenedBytes>) {
#pragma GCC unroll 2
    for (int64_t half = 0; half < 8; half += 4) {
      __m256i part = _mm256_setzero_si256();
#pragma GCC unroll 4
      for (int64_t i = half; i < half + 4; ++i)
        part =
            _mm256_add_epi16(part, _mm256_maddubs_epi16(splat_word(inputs[i]).raw, nibbles[i].raw));
      sum = hn::Add(sum, W{_mm256_madd_epi16(part, _mm256_set1_epi16(1))});
    }
    return sum;
  }
#endif
#pragma GCC unroll 8
  for (int64_t i = 0; i < 8; ++i)
    sum = Dot::add(sum, Dot::inputs(splat_word(inputs[i])), Dot::weights(nibbles[i]));
  return sum;
}

/// Rows of activations in bytes, and the sum of each block of them.
struct ByteRows {
  const uint32_t* words;
  const float* block_sums;
  int64_t stride;  ///< Of both.
  int64_t count;
};

template <class Dot, int kWhich>
HWY_INLINE void add_block(const ByteRows& a, int64_t pair, const uint32_t* weights, int64_t plane,
                          float* sums) {
  const W header = load_words(weights);
  const V step = hn::Mul(hn::ConvertTo(Floats(), step_of<kWhich>(header)), splat(1.0F / 16));
  const V offset = hn::ConvertTo(Floats(), offset_of<kWhich>(header));
  W nibbles[8];
#pragma GCC unroll 4
  for (int64_t i = 0; i < 4; ++i) {
    const W both = load_words(weights + (1 + 4 * kWhich + i) * plane);
    nibbles[i] = hn::And(both, splat_word(0x0f0f0f0f));
    nibbles[i + 4] = hn::And(hn::ShiftRight<4>(both), splat_word(0x0f0f0f0f));
  }
  const int64_t block = 2 * pair + kWhich;
  for (int64_t r = 0; r < a.count; ++r, sums += packed::kColumns) {
    const W dot = dot_block<Dot>(a.words + r * a.stride + 8 * block, nibbles);
    const V base = hn::MulAdd(offset, splat(a.block_sums[r * a.stride + block]), load(sums));
    store(hn::MulAdd(hn::ConvertTo(Floats(), dot), step, base), sums);
  }
}

/// How far ahead each stream is fetched, in words.
inline constexpr int64_t kAhead = 3 * packed::kColumns;

HWY_INLINE void fetch_streams(const uint32_t* first, int64_t count, int64_t gap) {
#pragma GCC unroll 9
  for (int64_t i = 0; i < count; ++i) __builtin_prefetch(first + i * gap, 0, 3);
}

/// sums[row][column] = a x one group, in units of the two scales.
template <class Dot>
HWY_NOINLINE void dot_int4(ByteRows a, const uint32_t* group, packed::Int4Layout layout,
                           float* sums) {
  fill_floats(0, a.count * packed::kColumns, sums);
  for (int64_t pair = 0; pair < layout.pairs; ++pair, group += packed::kColumns) {
    for (int64_t col = 0; col < packed::kColumns; col += kLanes) {
      if (col % 16 == 0)
        fetch_streams(group + col + kAhead, packed::Int4Layout::kPlanes, layout.plane);
      add_block<Dot, 0>(a, pair, group + col, layout.plane, sums + col);
      add_block<Dot, 1>(a, pair, group + col, layout.plane, sums + col);
    }
  }
}

/// Adds kStreams words of the depth, which are `gap` apart.
template <class Dot, int64_t kStreams>
HWY_INLINE void add_words(const ByteRows& a, const uint32_t* group, int64_t word, int64_t gap,
                          int64_t ahead, uint32_t* sums) {
  for (int64_t col = 0; col < packed::kColumns; col += kLanes) {
    const uint32_t* first = group + word * packed::kColumns + col;
    if (col % 16 == 0) fetch_streams(first + ahead, kStreams, gap * packed::kColumns);
    typename Dot::Ready weights[kStreams] = {};
#pragma GCC unroll 8
    for (int64_t i = 0; i < kStreams; ++i)
      weights[i] = Dot::weights(load_words(first + i * gap * packed::kColumns));
    for (int64_t r = 0; r < a.count; ++r) {
      W sum = load_words(sums + r * packed::kColumns + col);
#pragma GCC unroll 8
      for (int64_t i = 0; i < kStreams; ++i)
        sum = Dot::add(sum, Dot::inputs(splat_word(a.words[r * a.stride + word + i * gap])),
                       weights[i]);
      store_words(sum, sums + r * packed::kColumns + col);
    }
  }
}

/// The same for int8. The depth is cut into streams, each of which goes on in the next group.
template <class Dot>
HWY_NOINLINE void dot_int8(ByteRows a, const uint32_t* group, int64_t words, uint32_t* sums) {
  constexpr int64_t kStreams = kManyRegisters || sizeof(typename Dot::Ready) == sizeof(W) ? 8 : 4;
  const int64_t gap = words / kStreams;
  const int64_t to_next = packed::int8_group_words(4 * words) - gap * packed::kColumns;
  std::fill_n(sums, a.count * packed::kColumns, 0);
  for (int64_t word = 0; word < gap; ++word)
    add_words<Dot, kStreams>(a, group, word, gap,
                             kAhead + (word + kAhead / packed::kColumns < gap ? 0 : to_next), sums);
  for (int64_t word = gap * kStreams; word < words; ++word)
    add_words<Dot, 1>(a, group, word, 0, 0, sums);
}

/// Rounds (nibble x step + 16 x offset) / 16 for the low nibble of each byte. The halves of a word
/// work side by side, with 128 added to keep them positive.
HWY_INLINE W widen_nibbles(W nibbles, W step, W base) {
  const auto scaled = [&](W two) HWY_ATTR {
    two = hn::And(two, splat_word(0x000f000f));
#if HWY_TARGET == HWY_SCALAR
    return hn::Add(hn::Mul(two, hn::And(step, splat_word(255))), base);
#else
    const hn::Repartition<uint16_t, Ints> halves;
    return hn::Add(
        hn::BitCast(Ints(), hn::Mul(hn::BitCast(halves, two), hn::BitCast(halves, step))), base);
#endif
  };
  const W even = hn::And(hn::ShiftRight<4>(scaled(nibbles)), splat_word(0x00ff00ff));
  const W odd =
      hn::And(hn::ShiftLeft<4>(scaled(hn::ShiftRight<8>(nibbles))), splat_word(0xff00ff00));
  return hn::Xor(hn::Or(even, odd), splat_word(0x80808080));
}

template <int kWhich>
HWY_INLINE void widen_block(const uint32_t* weights, int64_t plane, uint32_t* to) {
  const auto twice = [](W half) HWY_ATTR { return hn::Or(half, hn::ShiftLeft<16>(half)); };
  const W header = load_words(weights);
  const W step = twice(step_of<kWhich>(header));
  const W base =
      twice(hn::Add(hn::ShiftLeft<4>(offset_of<kWhich>(header)), splat_word(128 * 16 + 8)));
#pragma GCC unroll 4
  for (int64_t i = 0; i < 4; ++i) {
    const W both = load_words(weights + (1 + 4 * kWhich + i) * plane);
    uint32_t* row = to + (8 * kWhich + i) * packed::kColumns;
    store_words(widen_nibbles(both, step, base), row);
    store_words(widen_nibbles(hn::ShiftRight<4>(both), step, base), row + 4 * packed::kColumns);
  }
}

/// Writes one group as a group in int8, whose depth is that of whole pairs.
inline HWY_NOINLINE HWY_MAYBE_UNUSED void widen_int4(const uint32_t* weights,
                                                     packed::Int4Layout layout, int64_t group,
                                                     uint32_t* to) {
  const uint32_t* from = weights + layout.start(group);
  for (int64_t pair = 0; pair < layout.pairs;
       ++pair, from += packed::kColumns, to += 16 * packed::kColumns) {
    for (int64_t col = 0; col < packed::kColumns; col += kLanes) {
      if (col % 16 == 0)
        fetch_streams(from + col + kAhead, packed::Int4Layout::kPlanes, layout.plane);
      widen_block<0>(from + col, layout.plane, to + col);
      widen_block<1>(from + col, layout.plane, to + col);
    }
  }
  std::copy_n(weights + layout.tail(group), 2 * packed::kColumns, to);
}

}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
