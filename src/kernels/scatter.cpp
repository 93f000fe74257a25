// Two elements may go to one place, so these loops take one at a time, and are the same on every
// target.
#include "kernels/scatter.h"

#include <algorithm>
#include <cmath>
#include <type_traits>

namespace strop::kernels {
namespace {

/// Calls `body(an unsigned integer of this size)`.
template <class Body>
auto with_bits(int64_t size, const Body& body) {
  switch (size) {
    case 1: return body(uint8_t{});
    case 2: return body(uint16_t{});
    case 4: return body(uint32_t{});
    default: return body(uint64_t{});
  }
}

template <class T, class Combine>
void combine_at(int64_t rows, int64_t cols, Block from, std::span<const Lookup> lookups, bool wrap,
                Block to, const Combine& combine) {
  for (int64_t r = 0; r < rows; ++r) {
    const T* source = static_cast<const T*>(from.data) + r * from.row_stride;
    T* target = static_cast<T*>(to.data) + r * to.row_stride;
    const Lookup* varying = nullptr;
    int count = 0;
    for (const Lookup& lookup : lookups) {
      if (lookup.positions.col_stride == 0) {
        target += lookup.displacement(r, 0, wrap);
      } else {
        varying = &lookup;
        ++count;
      }
    }
    const auto put = [&](int64_t c, int64_t displaced) {
      T& place = target[c * to.col_stride + displaced];
      place = combine(place, source[c * from.col_stride]);
    };
    if (count == 0 && to.col_stride == 1 && from.col_stride == 1) {
      for (int64_t c = 0; c < cols; ++c) target[c] = combine(target[c], source[c]);
    } else if (count == 0) {
      for (int64_t c = 0; c < cols; ++c) put(c, 0);
    } else if (count == 1) {
      const Lookup only = *varying;
      for (int64_t c = 0; c < cols; ++c) put(c, only.displacement(r, c, wrap));
    } else {
      for (int64_t c = 0; c < cols; ++c) {
        int64_t displaced = 0;
        for (const Lookup& lookup : lookups) {
          if (lookup.positions.col_stride != 0) displaced += lookup.displacement(r, c, wrap);
        }
        put(c, displaced);
      }
    }
  }
}

template <class T>
int64_t fill_masked(int64_t rows, int64_t cols, const T* from, int64_t available, Block mask,
                    Block to) {
  int64_t taken = 0;
  for (int64_t r = 0; r < rows; ++r) {
    const uint8_t* chosen = static_cast<const uint8_t*>(mask.data) + r * mask.row_stride;
    T* target = static_cast<T*>(to.data) + r * to.row_stride;
    const bool is_uniform = mask.col_stride == 0;
    int64_t count = is_uniform && *chosen != 0 ? cols : 0;
    for (int64_t c = 0; c < cols && !is_uniform; ++c)
      count += static_cast<int64_t>(chosen[c * mask.col_stride] != 0);
    require(count <= available - taken, "the mask selects more elements than there are values");
    const int64_t end = taken + count;
    if (count == cols && to.col_stride == 1) {
      std::copy_n(from + taken, cols, target);
      taken = end;
    }
    // A branch on the mask would be mispredicted, so it chooses by its bits.
    for (int64_t c = 0; taken < end; ++c) {
      const bool is_chosen = chosen[c * mask.col_stride] != 0;
      T& place = target[c * to.col_stride];
      place ^= static_cast<T>((place ^ from[taken]) & (uint64_t{0} - uint64_t{is_chosen}));
      taken += int64_t{is_chosen};
    }
  }
  return taken;
}

}  // namespace

void scatter(int64_t size, int64_t rows, int64_t cols, Block from, std::span<const Lookup> lookups,
             bool wrap, Block to) {
  with_bits(size, [&]<class T>(T /*type*/) {
    combine_at<T>(rows, cols, from, lookups, wrap, to, [](T /*old*/, T value) { return value; });
  });
}

template <class T>
void scatter_reduce(Combination combination, int64_t rows, int64_t cols, Block from,
                    std::span<const Lookup> lookups, bool wrap, Block to) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  const auto run = [&](const auto& combine) {
    combine_at<T>(rows, cols, from, lookups, wrap, to, combine);
  };
  switch (combination) {
    case Combination::sum: return run([](Wrapping a, Wrapping b) { return static_cast<T>(a + b); });
    case Combination::product:
      return run([](Wrapping a, Wrapping b) { return static_cast<T>(a * b); });
    case Combination::max: return run([](T a, T b) { return std::isnan(b) ? b : std::max(a, b); });
    case Combination::min: return run([](T a, T b) { return std::isnan(b) ? b : std::min(a, b); });
  }
}

template void scatter_reduce<float>(Combination, int64_t, int64_t, Block, std::span<const Lookup>,
                                    bool, Block);
template void scatter_reduce<int64_t>(Combination, int64_t, int64_t, Block, std::span<const Lookup>,
                                      bool, Block);

int64_t masked_scatter(int64_t size, int64_t rows, int64_t cols, const std::byte* from,
                       int64_t available, Block mask, Block to) {
  return with_bits(size, [&]<class T>(T /*type*/) {
    return fill_masked(rows, cols, reinterpret_cast<const T*>(from), available, mask, to);
  });
}

}  // namespace strop::kernels
