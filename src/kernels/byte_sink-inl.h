// The steps of a `ByteFinish`, on sums that a tile has just left in the first-level cache.
#if defined(STROP_KERNELS_BYTE_SINK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STROP_KERNELS_BYTE_SINK_INL_H
#undef STROP_KERNELS_BYTE_SINK_INL_H
#else
#define STROP_KERNELS_BYTE_SINK_INL_H
#endif

#include <atomic>
#include <bit>

#include "kernels/byte_images.h"
#include "kernels/finish-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {

using Bytes = hn::Rebind<uint8_t, Ints>;

/// As floats. The lanes from `n` on mean nothing.
HWY_INLINE V load_bytes(const uint8_t* from, int64_t n) {
  uint8_t lanes[kLanes] = {};
  if (HWY_UNLIKELY(n < kLanes)) {
    for (int64_t i = 0; i < n; ++i) lanes[i] = from[i];
  }
  return hn::ConvertTo(Floats(),
                       hn::PromoteTo(Ints(), hn::LoadU(Bytes(), n < kLanes ? lanes : from)));
}

/// The lowest of each word.
HWY_INLINE void store_bytes(hn::Vec<Ints> words, uint8_t* to, int64_t n) {
#if HWY_TARGET == HWY_AVX3
  if (n >= kLanes)
    return hn::StoreU(hn::Vec<Bytes>{_mm512_maskz_cvtepi32_epi8(0xffff, words.raw)}, Bytes(), to);
  _mm512_mask_cvtepi32_storeu_epi8(to, first(n).raw, words.raw);
#else
  const auto bytes = hn::DemoteTo(Bytes(), hn::And(words, hn::Set(Ints(), 255)));
  if (n >= kLanes) return hn::StoreU(bytes, Bytes(), to);
  uint8_t lanes[kLanes];
  hn::StoreU(bytes, Bytes(), lanes);
  for (int64_t i = 0; i < n; ++i) to[i] = lanes[i];
#endif
}

/// For up to `kWidest` columns of one image.
class ByteSink {
 public:
  static constexpr int64_t kWidest = 64;

  /// The sums of column `col + i` stand for `sum * scale + shift`, by `meaning(i, n)`.
  template <class Meaning>
  HWY_INLINE ByteSink(const ByteFinish& out, int64_t filters, int64_t image, int64_t col,
                      const Meaning& meaning)
      : out_(out),
        filters_(filters),
        col_(col),
        cols_(std::min(kWidest, filters - col)),
        scale_(out.floats == nullptr ? out.bytes.scales + image : nullptr) {
    const bool is_direct = scale_ != nullptr && !out.finish.rest;
    const ByteScale* residual =
        out.residual.data != nullptr ? out.residual.scales + image : nullptr;
    for (int64_t i = 0; i < cols_; i += kLanes) {
      const int64_t n = cols_ - i;
      const auto put = [&](V v, float* to) HWY_ATTR {
        store(hn::IfThenElseZero(first(std::min(n, kLanes)), v), to + i);
      };
      const V unit = scale_ == nullptr
                         ? splat(1)
                         : hn::Div(load(out.bytes.factors + col + i, n), splat(scale_->step));
      const V early = is_direct ? unit : splat(1);
      const Affine own = meaning(i, n);
      const Affine then = Affine::of(out.finish, col + i, n);
      V shift = hn::MulAdd(own.shift, then.scale, then.shift);
      V weight = splat(1);
      if (residual != nullptr) {
        weight = hn::Div(splat(residual->step), load(out.residual.factors + col + i, n));
        shift = hn::NegMulAdd(splat(residual->zero), weight, shift);
      }
      put(hn::Mul(hn::Mul(own.scale, then.scale), early), scales_);
      put(hn::Mul(shift, early), shifts_);
      put(hn::Mul(weight, early), weights_);
      put(hn::Mul(splat(out.finish.low), early), lows_);
      put(hn::Mul(splat(out.finish.high), early), highs_);
      put(unit, units_);
      // Whole sums are finite, so their results need no check of their own.
      poison_ = hn::MulAdd(hn::Add(load(scales_ + i), load(shifts_ + i)), zero(), poison_);
    }
  }

  ByteSink(const ByteSink&) = delete;
  ByteSink& operator=(const ByteSink&) = delete;

  /// Notes how far the image reaches.
  HWY_INLINE ~ByteSink() {
    if (scale_ == nullptr) return;
    const bool is_finite = hn::AllFalse(Floats(), hn::IsNaN(poison_));
    raise(scale_->above, is_finite ? max_of(above_) : kInfinity);
    raise(scale_->below, max_of(hn::Neg(below_)));
  }

  /// The sums of `rows` pixels, counted through the batch. With a `rest`, they are overwritten.
  template <class Sum>
  HWY_INLINE void take(Sum* sums, int64_t stride, int64_t pixel, int64_t rows) {
    const Finish& finish = out_.finish;
    const auto with_residual = [&](auto* to, int64_t to_stride) HWY_ATTR {
      if (out_.residual.data != nullptr) {
        const int64_t pitch = pixel_bytes(filters_);
        return sweep(sums, stride, out_.residual.data + pixel * pitch + col_, pitch, to, to_stride,
                     rows);
      }
      if (finish.residual == nullptr) return sweep(sums, stride, nullptr, 0, to, to_stride, rows);
      sweep(sums, stride, finish.residual + pixel * filters_ + col_, filters_, to, to_stride, rows);
    };
    const Rectangle area{pixel, rows, col_, cols_};
    if (scale_ == nullptr) {
      float* to = out_.floats + pixel * filters_ + col_;
      with_residual(to, filters_);
      if (finish.rest) (*finish.rest)(area, to, filters_);
      return;
    }
    uint8_t* to = out_.bytes.data + pixel * pixel_bytes(filters_) + col_;
    if (!finish.rest) return with_residual(to, pixel_bytes(filters_));
    auto* floats = reinterpret_cast<float*>(const_cast<std::remove_const_t<Sum>*>(sums));
    with_residual(floats, stride);
    (*finish.rest)(area, floats, stride);
    narrow(floats, stride, to, rows);
  }

 private:
  static void raise(uint32_t& most, float reach) {
    const std::atomic_ref shared(most);
    const uint32_t bits = std::bit_cast<uint32_t>(reach) & 0x7fffffffU;
    for (uint32_t seen = shared.load(); seen < bits && !shared.compare_exchange_weak(seen, bits);) {
    }
  }

  template <class Sum, class Residual, class Out>
  HWY_NOINLINE void sweep(const Sum* sums, int64_t stride, Residual residual,
                          int64_t residual_stride, Out* out, int64_t out_stride, int64_t rows) {
    constexpr bool kHasFloats =
        std::is_same_v<Sum, float> || std::is_same_v<Residual, const float*>;
    V above = above_, below = below_, poison = poison_;
    const V middle = splat(scale_ != nullptr ? scale_->zero + kRounder : 0);
    for_vectors(cols_, [&](int64_t i, int64_t n) __attribute__((always_inline)) HWY_ATTR {
      const V scale = load(scales_ + i), shift = load(shifts_ + i), weight = load(weights_ + i);
      const V low = load(lows_ + i), high = load(highs_ + i);
#pragma GCC unroll 2
      for (int64_t r = 0; r < rows; ++r) {
        V v;
        if constexpr (std::is_same_v<Sum, float>) {
          v = load(sums + r * stride + i, n);
        } else {
          v = hn::ConvertTo(Floats(), hn::LoadU(Ints(), sums + r * stride + i));
        }
        v = hn::MulAdd(v, scale, shift);
        if constexpr (std::is_same_v<Residual, const float*>)
          v = hn::MulAdd(load(residual + r * residual_stride + i, n), weight, v);
        if constexpr (std::is_same_v<Residual, uint8_t*>)
          v = hn::MulAdd(load_bytes(residual + r * residual_stride + i, n), weight, v);
        v = clamped(v, low, high);
        if constexpr (std::is_same_v<Out, float>) {
          store(v, out + r * out_stride + i, n);
        } else {
          if constexpr (kHasFloats) poison = hn::MulAdd(v, zero(), poison);
          above = hn::Max(above, v);
          below = hn::Min(below, v);
          store_bytes(hn::BitCast(Ints(), hn::Add(v, middle)), out + r * out_stride + i, n);
        }
      }
    });
    above_ = above, below_ = below, poison_ = poison;
  }

  HWY_NOINLINE void narrow(const float* floats, int64_t stride, uint8_t* out, int64_t rows) {
    for (int64_t r = 0; r < rows; ++r, floats += stride, out += pixel_bytes(filters_)) {
      for_vectors(cols_, [&](int64_t i, int64_t n) HWY_ATTR {
        const V v = hn::Mul(load(floats + i, n), load(units_ + i));
        poison_ = hn::MulAdd(v, zero(), poison_);
        above_ = hn::Max(above_, v);
        below_ = hn::Min(below_, v);
        store_bytes(hn::BitCast(Ints(), hn::Add(v, splat(scale_->zero + kRounder))), out + i, n);
      });
    }
  }

  const ByteFinish& out_;
  int64_t filters_;
  int64_t col_;
  int64_t cols_;
  ByteScale* scale_;  // Null if the result is floats.
  V above_ = zero();
  V below_ = zero();
  V poison_ = zero();
  // For each column. Unless other steps come first, the first five give steps of the result.
  HWY_ALIGN float scales_[kWidest];
  HWY_ALIGN float shifts_[kWidest];
  HWY_ALIGN float weights_[kWidest];  // Of the residual.
  HWY_ALIGN float lows_[kWidest];
  HWY_ALIGN float highs_[kWidest];
  HWY_ALIGN float units_[kWidest];  // Steps in one.
};

}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
