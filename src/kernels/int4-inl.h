// Reading weights in four bits: by dot products for a few rows, and widened to bytes for more.
#if defined(STROP_KERNELS_INT4_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STROP_KERNELS_INT4_INL_H
#undef STROP_KERNELS_INT4_INL_H
#else
#define STROP_KERNELS_INT4_INL_H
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
        part = _mm256_add_epi16(part, _mm256_maddubs_epi16(splat_word(inputs[i]).raw, nibbles[i].raw));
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
HWY_INLINE void add_block(const ByteRows& a, int64_t pair, const uint32_t* weights, float* sums) {
  const W header = load_words(weights);
  const V step = hn::Mul(hn::ConvertTo(Floats(), step_of<kWhich>(header)), splat(1.0F / 16));
  const V offset = hn::ConvertTo(Floats(), offset_of<kWhich>(header));
  W nibbles[8];
#pragma GCC unroll 4
  for (int64_t i = 0; i < 4; ++i) {
    const W both = load_words(weights + (1 + 4 * kWhich + i) * packed::kColumns);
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

/// sums[row][column] = a x one group, in units of the two scales.
template <class Dot>
HWY_NOINLINE void dot_int4(ByteRows a, const uint32_t* group, int64_t pairs, float* sums) {
  constexpr int64_t kAhead = 2 * packed::kPairWords;
  fill_floats(0, a.count * packed::kColumns, sums);
  for (int64_t pair = 0; pair < pairs; ++pair, group += packed::kPairWords) {
    for (int64_t col = 0; col < packed::kColumns; col += kLanes) {
      if (col % 16 == 0) {
#pragma GCC unroll 9
        for (int64_t line = 0; line < 9; ++line)
          __builtin_prefetch(group + kAhead + 9 * col + 16 * line, 0, 2);
      }
      add_block<Dot, 0>(a, pair, group + col, sums + col);
      add_block<Dot, 1>(a, pair, group + col, sums + col);
    }
  }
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
    return hn::Add(hn::BitCast(Ints(), hn::Mul(hn::BitCast(halves, two), hn::BitCast(halves, step))), base);
#endif
  };
  const W even = hn::And(hn::ShiftRight<4>(scaled(nibbles)), splat_word(0x00ff00ff));
  const W odd = hn::And(hn::ShiftLeft<4>(scaled(hn::ShiftRight<8>(nibbles))), splat_word(0xff00ff00));
  return hn::Xor(hn::Or(even, odd), splat_word(0x80808080));
}

template <int kWhich>
HWY_INLINE void widen_block(const uint32_t* weights, uint32_t* to) {
  const auto twice = [](W half) HWY_ATTR { return hn::Or(half, hn::ShiftLeft<16>(half)); };
  const W header = load_words(weights);
  const W step = twice(step_of<kWhich>(header));
  const W base = twice(hn::Add(hn::ShiftLeft<4>(offset_of<kWhich>(header)), splat_word(128 * 16 + 8)));
#pragma GCC unroll 4
  for (int64_t i = 0; i < 4; ++i) {
    const W both = load_words(weights + (1 + 4 * kWhich + i) * packed::kColumns);
    uint32_t* row = to + (8 * kWhich + i) * packed::kColumns;
    store_words(widen_nibbles(both, step, base), row);
    store_words(widen_nibbles(hn::ShiftRight<4>(both), step, base), row + 4 * packed::kColumns);
  }
}

/// Writes one group as a group in int8, whose depth is that of whole pairs.
inline HWY_NOINLINE HWY_MAYBE_UNUSED void widen_int4(const uint32_t* group, int64_t pairs, uint32_t* to) {
  for (int64_t pair = 0; pair < pairs; ++pair, group += packed::kPairWords, to += 16 * packed::kColumns) {
    for (int64_t col = 0; col < packed::kColumns; col += kLanes) {
      for (int64_t line = 0; line < 9 && col % 16 == 0; ++line)
        __builtin_prefetch(group + 2 * packed::kPairWords + 9 * col + 16 * line, 0, 2);
      widen_block<0>(group + col, to + col);
      widen_block<1>(group + col, to + col);
    }
  }
  std::copy_n(group, 2 * packed::kColumns, to);
}

}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
