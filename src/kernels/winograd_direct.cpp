#include "kernels/winograd_direct.h"

#include <bit>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/winograd_direct.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kPixels = DirectPixels::kMost;
constexpr int64_t kChannels = 32;  // At a time, so that their windows stay in the first cache.
constexpr int64_t kFilters = 4;

Doubts examine(const Winograd& conv, Place place, const float* const* pixels) {
  const int64_t side = conv.patch + 2;
  const int64_t channels = conv.window.channels;
  std::array<float, 36> energies{};
  uint64_t nonzero = 0;  // Squares underflow, so an energy of 0 does not tell.
  float total = 0;
  for (int64_t i = 0; i < side * side; ++i) {
    if (pixels[i] == nullptr) continue;
    V squares = zero();
    V bits = zero();
    for_vectors(channels, [&](int64_t c, int64_t n) HWY_ATTR {
      const V x = load(pixels[i] + c, n);
      squares = hn::MulAdd(x, x, squares);
      bits = hn::Or(bits, x);
    });
    total += energies[i] = sum_of(squares);
    nonzero |= uint64_t{!hn::AllTrue(Floats(), hn::Eq(bits, zero()))} << i;
  }
  Doubts doubts;
  if (nonzero == 0) return doubts;
  const uint64_t first_window = 7U | 7U << side | 7U << 2 * side;
  for (int64_t y = 0; y < std::min(conv.patch, conv.window.y.out - place.y); ++y) {
    for (int64_t x = 0; x < std::min(conv.patch, conv.window.x.out - place.x); ++x) {
      float energy = 0;
      for (int64_t tap = 0; tap < 9; ++tap) energy += energies[(y + tap / 3) * side + x + tap % 3];
      if (is_clear(energy, total)) continue;
      const bool is_zero = (nonzero & first_window << (y * side + x)) == 0;
      (is_zero ? doubts.zeros : doubts.direct) |= 1U << (y * conv.patch + x);
    }
  }
  return doubts;
}

/// `windows` becomes channel x tap x pixel.
void unfold_windows(const DirectPixels& job, int64_t channel, int64_t count, float* windows) {
  const Window& w = job.conv.window;
  HWY_ALIGN float rows[kPixels * kChannels];
  for (int64_t tap = 0; tap < 9; ++tap) {
    for (int64_t i = 0; i < job.count; ++i) {
      const Place& at = job.places[i];
      const int64_t y = w.y.position(at.y, tap / 3);
      const int64_t x = w.x.position(at.x, tap % 3);
      if (y >= 0 && y < w.y.in && x >= 0 && x < w.x.in) {
        copy_floats(job.in + ((at.image * w.y.in + y) * w.x.in + x) * job.conv.in_pitch() + channel,
                    count, rows + i * kChannels);
      } else {
        fill_floats(0, count, rows + i * kChannels);
      }
    }
    fill_floats(0, (kPixels - job.count) * kChannels, rows + job.count * kChannels);
    transpose(rows, kChannels, kPixels, count, windows + job.weights.place(tap) * kPixels,
              9 * kPixels);
  }
}

/// `sums` becomes filter x pixel.
void weigh_windows(const SmallFilters& weights, const int64_t* filters, int64_t channel,
                   int64_t count, const float* windows, float* sums) {
  constexpr int64_t kVectors = kPixels / kLanes;
  V totals[kFilters * kVectors];
  for (V& total : totals) total = zero();
  for (int64_t c = 0; c < count; ++c) {
    float room[kFilters][9];
    const float* taps[kFilters];
    for (int64_t f = 0; f < kFilters; ++f)
      taps[f] = as_floats(weights.taps(filters[f], channel + c), 9, room[f]);
    for (int64_t tap = 0; tap < 9; ++tap, windows += kPixels) {
#pragma GCC unroll 16
      for (int64_t i = 0; i < kFilters * kVectors; ++i) {
        totals[i] = hn::MulAdd(splat(taps[i / kVectors][tap]),
                               load(windows + i % kVectors * kLanes), totals[i]);
      }
    }
  }
  for (int64_t i = 0; i < kFilters * kVectors; ++i) store(totals[i], sums + i * kLanes);
}

void convolve_pixels(const DirectPixels& job) {
  const Window& w = job.conv.window;
  const int64_t filters = job.conv.filters;
  float* results[kPixels];
  for (int64_t i = 0; i < job.count; ++i) {
    const Place& at = job.places[i];
    results[i] = job.out + ((at.image * w.y.out + at.y) * w.x.out + at.x) * job.conv.out_pitch();
  }
  HWY_ALIGN float windows[kChannels * 9 * kPixels];
  HWY_ALIGN float sums[kFilters * kPixels];
  for (int64_t channel = 0; channel < w.channels; channel += kChannels) {
    const int64_t count = std::min(kChannels, w.channels - channel);
    unfold_windows(job, channel, count, windows);
    for (int64_t next = 0; next < filters;) {
      int64_t chosen[kFilters] = {};
      int64_t taken = 0;
      for (; next < filters && taken < kFilters; ++next) {
        if (job.marks.empty() || job.marks[next % job.marks.size()] != 0) chosen[taken++] = next;
      }
      if (taken > 0) weigh_windows(job.weights, chosen, channel, count, windows, sums);
      for (int64_t f = 0; f < taken; ++f) {
        for (int64_t i = 0; i < job.count; ++i) {
          float& result = results[i][chosen[f]];
          result = (channel > 0 ? result : 0) + sums[f * kPixels + i];
        }
      }
    }
  }
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(examine);
HWY_EXPORT(convolve_pixels);

namespace {

/// What the lowest bit that is set in a positive number is worth.
float lowest_bit(float size) {
  const auto bits = std::bit_cast<uint32_t>(size);
  return (bits & 0x7fffffU) == 0 ? size : size - std::bit_cast<float>(bits & (bits - 1));
}

/// A learned filter reads every tap and many channels, with weights of many sizes and many bits.
bool must_be_exact(const SmallFilters& weights, int64_t filter, int64_t channels) {
  unsigned taps_read = 0;
  int64_t channels_read = 0;
  float largest = 0;
  float smallest = INFINITY;
  float finest = INFINITY;
  bool is_varied = false;
  for (int64_t c = 0; c < channels; ++c) {
    const float* taps = weights.taps(filter, c).as<const float>();
    channels_read += std::any_of(taps, taps + 9, [](float tap) { return tap != 0; }) ? 1 : 0;
    for (unsigned tap = 0; tap < 9 && !is_varied; ++tap) {
      const float size = std::abs(taps[tap]);
      if (size == 0) continue;
      taps_read |= 1U << tap;
      largest = std::max(largest, size);
      smallest = std::min(smallest, size);
      finest = std::min(finest, lowest_bit(size));
    }
    is_varied = taps_read == 0x1ff && largest > smallest && largest > 1024 * finest;
    if (is_varied && channels_read >= 8) return false;
  }
  return channels_read > 0;
}

}  // namespace

Doubts doubts_about(const Winograd& conv, Place place, const float* const* pixels) {
  return HWY_DYNAMIC_DISPATCH(examine)(conv, place, pixels);
}

void mark_exact_filters(const SmallFilters& weights, int64_t channels, int64_t filters,
                        std::span<uint8_t> marks) {
  std::ranges::fill(marks, 0);
  for (int64_t f = 0; f < filters && !marks.empty(); ++f) {
    if (must_be_exact(weights, f, channels)) marks[f % marks.size()] = 1;
  }
}

void DirectPixels::add(Place corner, uint16_t which) {
  for (int64_t i = 0; i < conv.patch * conv.patch; ++i) {
    const Place at{corner.image, corner.y + i / conv.patch, corner.x + i % conv.patch};
    if ((which >> i & 1) == 0 || at.y >= conv.window.y.out || at.x >= conv.window.x.out) continue;
    places[count++] = at;
    if (count == kMost) flush();
  }
}

void DirectPixels::flush() {
  if (count > 0) HWY_DYNAMIC_DISPATCH(convolve_pixels)(*this);
  count = 0;
}

}  // namespace strop::kernels
#endif
