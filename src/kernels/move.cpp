#include "kernels/move.h"

#include <hwy/cache_control.h>

#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/move.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

using HWY_NAMESPACE::load;
using HWY_NAMESPACE::store;  // NOLINT(misc-unused-using-decls): the templates below need it.

/// Stands for any element type of its size.
template <size_t kSize>
struct [[gnu::may_alias]] Bits {
  alignas(kSize) std::byte bytes[kSize];
};

/// Two bytes that pass through the upper half of a lane unchanged.
struct Upper {
  uint16_t bits = 0;
};
HWY_INLINE V load(const Upper* from) {
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(load_shorts(from)));
}
HWY_INLINE void store(V v, Upper* to) { store_upper_shorts(hn::BitCast(Ints(), v), to); }

template <class T>
HWY_INLINE void copy_row(const T* from, int64_t from_stride, int64_t cols, T* to,
                         int64_t to_stride) {
  if (from_stride != 1 || to_stride != 1) {
    for (int64_t c = 0; c < cols; ++c) to[c * to_stride] = from[c * from_stride];
  } else if (sizeof(T) == sizeof(float) && cols <= 256) {
    copy_floats(reinterpret_cast<const float*>(from), cols, reinterpret_cast<float*>(to));
  } else {
    std::memcpy(to, from, cols * sizeof(T));
  }
}

template <class T>
void copy_as(int64_t rows, int64_t cols, Block from, Block to) {
  const auto* source = static_cast<const T*>(from.data);
  auto* target = static_cast<T*>(to.data);
  if constexpr (sizeof(T) == 2 || sizeof(T) == 4) {
    using Lane = std::conditional_t<sizeof(T) == 2, Upper, float>;
    const auto* lanes = static_cast<const Lane*>(from.data);
    if (to.col_stride == 1 && from.row_stride == 1 && from.col_stride > 1 && rows > 2)
      return transpose(lanes, from.col_stride, cols, rows, static_cast<Lane*>(to.data),
                       to.row_stride);
    if (to.col_stride == 1 && from.col_stride == 0) {
      for (int64_t r = 0; r < rows; ++r)
        std::fill_n(static_cast<Lane*>(to.data) + r * to.row_stride, cols,
                    Lane(lanes[r * from.row_stride]));
      return;
    }
  }
  for (int64_t r = 0; r < rows; ++r) {
    copy_row(source + r * from.row_stride, from.col_stride, cols, target + r * to.row_stride,
             to.col_stride);
  }
}

template <class T>
void gather_as(int64_t rows, int64_t cols, Block from, std::span<const Lookup> lookups, bool wrap,
               Block to) {
  for (int64_t r = 0; r < rows; ++r) {
    int64_t start = r * from.row_stride;
    const Lookup* varying = nullptr;
    int count = 0;
    for (const Lookup& lookup : lookups) {
      if (lookup.positions.col_stride == 0) {
        start += lookup.displacement(r, 0, wrap);
      } else {
        varying = &lookup;
        ++count;
      }
    }
    const T* source = static_cast<const T*>(from.data) + start;
    T* target = static_cast<T*>(to.data) + r * to.row_stride;
    if (count == 0) {
      copy_row(source, from.col_stride, cols, target, to.col_stride);
    } else if (count == 1) {
      const Lookup only = *varying;
      for (int64_t c = 0; c < cols; ++c) {
        target[c * to.col_stride] = source[c * from.col_stride + only.displacement(r, c, wrap)];
      }
    } else {
      for (int64_t c = 0; c < cols; ++c) {
        int64_t at = c * from.col_stride;
        for (const Lookup& lookup : lookups) {
          if (lookup.positions.col_stride != 0) at += lookup.displacement(r, c, wrap);
        }
        target[c * to.col_stride] = source[at];
      }
    }
  }
}

void convert_displaced(int64_t rows, int64_t cols, Matrix from, std::span<const Lookup> lookups,
                       bool wrap, Reals to) {
  const bool whole_rows =
      from.col_stride == 1 && std::ranges::all_of(lookups, [](const Lookup& each) {
        return each.positions.col_stride == 0;
      });
  const int64_t count = whole_rows ? cols : 1;
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < cols; c += count) {
      int64_t at = r * from.row_stride + c * from.col_stride;
      for (const Lookup& lookup : lookups) at += lookup.displacement(r, c, wrap);
      put_floats(as_floats(from.reals() + at, count, room_for(to + at, nullptr)), count, to + at);
    }
  }
}

void copy_any(int64_t size, int64_t rows, int64_t cols, Block from, Block to) {
  constexpr std::array kBySize{copy_as<Bits<1>>, copy_as<Bits<2>>, copy_as<Bits<4>>,
                               copy_as<Bits<8>>};
  kBySize[__builtin_ctzll(size)](rows, cols, from, to);
}

void stream_floats(const float* from, int64_t count, float* to) {
  const int64_t head =
      std::min(static_cast<int64_t>((0 - reinterpret_cast<uintptr_t>(to)) % 64 / 4), count);
  const int64_t tail = head + (count - head) / 16 * 16;
  copy_floats(from, head, to);
  for (int64_t i = head; i < tail; i += kLanes) hn::Stream(load(from + i), Floats(), to + i);
  copy_floats(from + tail, count - tail, to + tail);
}

void gather_any(int64_t size, int64_t rows, int64_t cols, Block from,
                std::span<const Lookup> lookups, bool wrap, Block to) {
  constexpr std::array kBySize{gather_as<Bits<1>>, gather_as<Bits<2>>, gather_as<Bits<4>>,
                               gather_as<Bits<8>>};
  kBySize[__builtin_ctzll(size)](rows, cols, from, lookups, wrap, to);
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(copy_any);
HWY_EXPORT(gather_any);
HWY_EXPORT(stream_floats);
HWY_EXPORT(convert_displaced);

void convert_at(int64_t rows, int64_t cols, Matrix from, std::span<const Lookup> lookups, bool wrap,
                Reals to) {
  HWY_DYNAMIC_DISPATCH(convert_displaced)(rows, cols, from, lookups, wrap, to);
}

void stream_words(const std::byte* from, int64_t count, std::byte* to) {
  HWY_DYNAMIC_DISPATCH(stream_floats)(reinterpret_cast<const float*>(from), count,
                                      reinterpret_cast<float*>(to));
}

void finish_streaming() { hwy::FlushStream(); }

void copy(int64_t size, int64_t rows, int64_t cols, Block from, Block to) {
  HWY_DYNAMIC_DISPATCH(copy_any)(size, rows, cols, from, to);
}

void gather(int64_t size, int64_t rows, int64_t cols, Block from, std::span<const Lookup> lookups,
            bool wrap, Block to) {
  HWY_DYNAMIC_DISPATCH(gather_any)(size, rows, cols, from, lookups, wrap, to);
}

}  // namespace strop::kernels
#endif
