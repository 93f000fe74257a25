#include "kernels/random.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/random.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

using Words = hn::RebindToUnsigned<Floats>;
using W = hn::Vec<Words>;

/// Each of 16 counters gives two words, for elements that are 16 apart.
constexpr int64_t kCounters = 16;
constexpr int64_t kBlock = 2 * kCounters;
/// Each round waits for the last, so this many vectors of counters go through them together.
constexpr int64_t kTogether = kLanes == 16 ? 2 : kCounters / kLanes;
constexpr int64_t kStep = 2 * kTogether * kLanes;

/// Threefry-2x32 (Salmon et al., 2011), with the 13 rounds after which it passes BigCrush.
struct Threefry {
  W a[kTogether];
  W b[kTogether];

  template <int... kRotations>
  HWY_INLINE void mix() {
    const auto round = [&](auto rotation) HWY_ATTR {
      for (int64_t i = 0; i < kTogether; ++i) {
        a[i] = hn::Add(a[i], b[i]);
        b[i] = hn::Xor(hn::RotateRight<32 - rotation.value>(b[i]), a[i]);
      }
    };
    (round(std::integral_constant<int, kRotations>()), ...);
  }

  HWY_INLINE void inject(uint32_t first, uint32_t second) {
    for (int64_t i = 0; i < kTogether; ++i) {
      a[i] = hn::Add(a[i], hn::Set(Words(), first));
      b[i] = hn::Add(b[i], hn::Set(Words(), second));
    }
  }

  HWY_INLINE void encrypt(uint64_t key) {
    const auto k0 = static_cast<uint32_t>(key);
    const auto k1 = static_cast<uint32_t>(key >> 32U);
    const uint32_t k2 = 0x1BD11BDAU ^ k0 ^ k1;
    inject(k0, k1);
    mix<13, 15, 26, 6>();
    inject(k1, k2 + 1);
    mix<17, 29, 16, 24>();
    inject(k2, k0 + 2);
    mix<13, 15, 26, 6>();
    inject(k0, k1 + 3);
    mix<17>();
  }
};

/// The factors of kStep elements from the start of a block.
HWY_INLINE void fill_step(const Dropout& dropout, int64_t first, float* out) {
  Threefry state = {};
  for (int64_t i = 0; i < kTogether; ++i) {
    const auto counter = static_cast<uint64_t>(first / 2 + i * kLanes);
    state.a[i] = hn::Iota(Words(), static_cast<uint32_t>(counter));
    state.b[i] = hn::Set(Words(), static_cast<uint32_t>(counter >> 32U));
  }
  state.encrypt(dropout.key);
  const auto last_dropped = hn::Set(Ints(), static_cast<int32_t>(dropout.threshold - 1));
  const auto factors = [&](W word) HWY_ATTR {
    const auto kept = hn::Gt(hn::BitCast(Ints(), hn::ShiftRight<1>(word)), last_dropped);
    return hn::IfThenElseZero(hn::RebindMask(Floats(), kept), splat(dropout.scale));
  };
  for (int64_t i = 0; i < kTogether; ++i) {
    float* to = out + i * kLanes / kCounters * kBlock + i * kLanes % kCounters;
    store(factors(state.a[i]), to);
    store(factors(state.b[i]), to + kCounters);
  }
}

HWY_FLATTEN void fill_factors(const Dropout& given, int64_t first, int64_t count, float* out) {
  const Dropout dropout = given;
  const int64_t end = first + count;
  for (int64_t at = first / kBlock * kBlock; at < end; at += kStep) {
    float spare[kStep];
    const bool is_whole = at >= first && at + kStep <= end;
    fill_step(dropout, at, is_whole ? out + (at - first) : spare);
    if (is_whole) continue;
    const int64_t begin = std::max(at, first);
    copy_floats(spare + (begin - at), std::min(at + kStep, end) - begin, out + (begin - first));
  }
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(fill_factors);

Dropout::Dropout(int64_t seed, double rate)
    : key(static_cast<uint64_t>(seed)),
      threshold(static_cast<uint32_t>(std::ceil(rate * 0x1p31))),
      scale(rate < 1 ? 1 / static_cast<float>(1 - rate) : 0) {}

void Dropout::fill(int64_t first, int64_t count, float* out) const {
  HWY_DYNAMIC_DISPATCH(fill_factors)(*this, first, count, out);
}

}  // namespace strop::kernels
#endif
