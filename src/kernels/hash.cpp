#include "kernels/hash.h"

#include <bit>
#include <cmath>

#include "kernels/modulus.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/hash.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

// Highway has no product of 64-bit lanes before 1.0.4, so these loops are left to the compiler.

/// Whether vectors multiply int64 and convert it to double.
constexpr bool kWideLanes = HWY_ARCH_X86 && kLanes == 16;

/// A remainder by way of a quotient that is estimated in double precision.
class Estimate {
 public:
  /// The estimate's three roundings put its product with the divisor out by at most 3 * 2^10.
  static constexpr int64_t kLeastForAny = 1 << 13;

  explicit Estimate(int64_t divisor)
      : divisor_(divisor), reciprocal_(1 / static_cast<double>(divisor)) {}

  /// Of `value` taken as signed; that must be below 2^50 times the divisor.
  HWY_INLINE uint64_t remainder(uint64_t value) const {
    // Adding this leaves the nearest integer in the low bits.
    constexpr double kRounder = 0x1.8p52;
    const double rounded =
        std::fma(static_cast<double>(static_cast<int64_t>(value)), reciprocal_, kRounder);
    const uint64_t rest =
        value - (std::bit_cast<uint64_t>(rounded) - std::bit_cast<uint64_t>(kRounder)) * divisor_;
    return std::min(rest, rest + divisor_);
  }

 private:
  uint64_t divisor_;
  double reciprocal_;
};

void hash_tuples(std::span<const int64_t* const> parts, int64_t count, int64_t salt,
                 int64_t max_value, int64_t* HWY_RESTRICT out) {
  constexpr int64_t kStrip = 128;
  Mixer mixer;
  // The compiler would spell each product by a known factor as several shifts and sums.
  if (kWideLanes) asm("" : "+m"(mixer));
  const Modulus modulus(max_value);
  const bool is_small = max_value < Estimate::kLeastForAny;
  const Estimate coarse(is_small ? max_value * Estimate::kLeastForAny : max_value);
  const Estimate fine(max_value);
  HWY_ALIGN uint64_t mixed[kStrip];
  for (int64_t at = 0; at < count; at += kStrip) {
    const int64_t n = std::min(kStrip, count - at);
    const int64_t* ids = parts[0] + at;
    for (int64_t i = 0; i < n; i += 8) {
      __builtin_prefetch(ids + i + 2 * kStrip);
      __builtin_prefetch(out + at + i + 2 * kStrip, 1);
    }
    if (n == kStrip) {
      constexpr int64_t kGap = kStrip / 4;
      for (int64_t i = 0; i < kGap; ++i) {
        const auto id = [&](int64_t k) { return static_cast<uint64_t>(ids[i + k * kGap]); };
        std::array<uint64_t, 4> state;
        state.fill(salt);
        mixer.mix({id(0), id(1), id(2), id(3)}, state);
#pragma GCC unroll 4
        for (int64_t k = 0; k < 4; ++k) mixed[i + k * kGap] = state[k];
      }
    } else {
      for (int64_t i = 0; i < n; ++i) mixed[i] = mixer(ids[i], salt);
    }
    for (const int64_t* part : parts.subspan(1)) {
      for (int64_t i = 0; i < n; ++i) mixed[i] = mixer(part[at + i], mixed[i]);
    }
    if (!kWideLanes) {
      for (int64_t i = 0; i < n; ++i) out[at + i] = modulus.of(static_cast<int64_t>(mixed[i]));
    } else if (is_small) {
      for (int64_t i = 0; i < n; ++i)
        out[at + i] = static_cast<int64_t>(fine.remainder(coarse.remainder(mixed[i])));
    } else {
      for (int64_t i = 0; i < n; ++i) out[at + i] = static_cast<int64_t>(fine.remainder(mixed[i]));
    }
  }
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(hash_tuples);

void hash_ids(std::span<const int64_t* const> parts, int64_t count, int64_t salt, int64_t max_value,
              int64_t* out) {
  HWY_DYNAMIC_DISPATCH(hash_tuples)(parts, count, salt, max_value, out);
}

}  // namespace strop::kernels
#endif
