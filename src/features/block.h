#pragma once

#include <vector>

#include "base/memory.h"
#include "features/batch.h"

namespace strop::features {

/// Runs chains on a few rows of a checked batch. Each step sweeps the whole block, whose
/// intermediates stay in cache, so a chain reads its input once and writes its result once.
///
/// Intermediates live in memory that the thread keeps, until the block goes. A thread can have one
/// block at a time.
class Block {
 public:
  Block(const Batch& batch, int64_t begin, int64_t end)
      : batch_(batch), begin_(begin), rows_(end - begin) {}
  ~Block();
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  /// The values after the chain's first `steps`. With `out`, they are written there.
  Rows run(const Chain& chain, size_t steps, std::byte* out = nullptr);
  /// The number of values in each row of the chain's result, found without computing any.
  int64_t* lengths(const Chain& chain);

 private:
  template <class T>
  T* take(int64_t count, std::byte* preferred = nullptr) {
    return reinterpret_cast<T*>(preferred != nullptr ? preferred : take_bytes(count, sizeof(T)));
  }
  static std::byte* take_bytes(int64_t count, int64_t size);
  /// The elements as T, converted if need be.
  template <class T>
  const T* converted(DType dtype, const std::byte* data, int64_t count);
  template <class T>
  const T* converted(const Rows& x) {
    return converted<T>(x.dtype, x.data, x.count());
  }
  /// Offsets for rows whose lengths `length(row)` gives.
  template <class Length>
  const int64_t* offsets_of(const Length& length);
  /// A table with a number for each column, repeated for each value.
  template <class T>
  T* spread(const Step& step, size_t index, const Rows& x, int64_t count);

  Rows read(const Feed& feed);
  Rows apply(const Step& step, const Rows& x, std::byte* out);

  // In numbers.cpp.
  Rows limit(const Step& step, const Rows& x, std::byte* out);
  Rows rescale(const Step& step, const Rows& x, std::byte* out);
  Rows bucketize(const Step& step, const Rows& x, std::byte* out);
  template <class T>
  void bucketize_as(const Contents& borders, const Rows& x, int32_t* out);

  // In ids.cpp.
  Rows hash(const Step& step, const Rows& x, std::byte* out);
  Rows map_id(const Step& step, const Rows& x, std::byte* out);
  Rows one_hot(const Step& step, const Rows& x, std::byte* out);
  Rows firstx(const Step& step, const Rows& x, std::byte* out);
  Rows ngram(const Step& step, const Rows& x, std::byte* out);
  Rows cross(const Step& step, const Rows& x, std::byte* out);
  Rows score(const Step& step, const Rows& x, std::byte* out);

  const Batch& batch_;
  int64_t begin_;
  int64_t rows_;
};

template <class T>
const T* Block::converted(DType dtype, const std::byte* data, int64_t count) {
  return with_type(dtype, [&]<class From>(From /*type*/) -> const T* {
    const auto* from = reinterpret_cast<const From*>(data);
    if constexpr (std::is_same_v<From, T>) {
      return from;
    } else {
      T* to = take<T>(count);
      for (int64_t i = 0; i < count; ++i) to[i] = static_cast<T>(from[i]);
      return to;
    }
  });
}

/// `x` with other values.
template <class T>
Rows with_values(Rows x, DType dtype, const T* values) {
  x.dtype = dtype;
  x.data = reinterpret_cast<const std::byte*>(values);
  return x;
}

}  // namespace strop::features
