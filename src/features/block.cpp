#include "features/block.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace strop::features {
namespace {

constexpr int64_t kKeptBytes = 512 << 10;

struct Scratch {
  Memory kept{kKeptBytes};
  int64_t used = 0;
  std::vector<Memory> extra;  // For rows of unusual length.
};

Scratch& scratch() {
  thread_local Scratch mine;
  return mine;
}

}  // namespace

Block::~Block() {
  Scratch& mine = scratch();
  mine.used = 0;
  mine.extra.clear();
}

std::byte* Block::take_bytes(int64_t count, int64_t size) {
  const int64_t bytes = product(std::array{count, size});
  Scratch& mine = scratch();
  if (bytes > kKeptBytes - mine.used) return mine.extra.emplace_back(bytes).data();
  return mine.kept.data() + std::exchange(mine.used, mine.used + round_up(bytes, kAlignment));
}

Rows Block::read(const Feed& feed) {
  Rows x = feed;
  x.rows = rows_;
  const int64_t size = size_of(x.dtype);
  if (feed.is_list) x.offsets += begin_;
  if (x.count() == 0) return x;
  x.data += size * (feed.is_list ? x.offsets[0] : begin_ * feed.row_stride);
  if (feed.is_list || feed.row_stride == x.width || rows_ == 1) return x;
  return with_type(x.dtype, [&]<class T>(T /*type*/) {
    T* packed = take<T>(x.count());
    if (x.width == 1) {
      const T* from = x.as<T>();
      for (int64_t r = 0, rows = rows_, stride = feed.row_stride; r < rows; ++r)
        packed[r] = from[r * stride];
    } else {
      for (int64_t r = 0; r < rows_; ++r)
        std::copy_n(x.as<T>() + r * feed.row_stride, x.width, packed + r * x.width);
    }
    return with_values(x, x.dtype, packed);
  });
}

Rows Block::apply(const Step& step, const Rows& x, std::byte* out) {
  switch (step.kind) {
    case Kind::fill_missing:
    case Kind::clamp: return limit(step, x, out);
    case Kind::bucketize: return bucketize(step, x, out);
    case Kind::sigrid_hash: return hash(step, x, out);
    case Kind::map_id: return map_id(step, x, out);
    case Kind::one_hot: return one_hot(step, x, out);
    case Kind::firstx: return firstx(step, x, out);
    case Kind::ngram: return ngram(step, x, out);
    case Kind::hashed_cross: return cross(step, x, out);
    case Kind::score: return score(step, x, out);
    default: return rescale(step, x, out);
  }
}

Rows Block::run(const Chain& chain, size_t steps, std::byte* out) {
  Rows x = read(batch_.feeds[chain.input]);
  for (size_t i = 0; i < steps; ++i) x = apply(chain.steps[i], x, i + 1 == steps ? out : nullptr);
  if (out != nullptr && x.data != out && x.count() > 0)
    std::memcpy(out, x.data, x.count() * size_of(x.dtype));
  return x;
}

int64_t* Block::lengths(const Chain& chain) {
  const Feed& feed = batch_.feeds[chain.input];
  auto* lengths = take<int64_t>(rows_);
  if (feed.is_list) {
    const int64_t* offsets = feed.offsets + begin_;
    for (int64_t r = 0; r < rows_; ++r) lengths[r] = offsets[r + 1] - offsets[r];
  } else {
    std::fill_n(lengths, rows_, 1);
  }
  for (const Step& step : chain.steps) {
    const int64_t n = step.n;
    const std::span all(lengths, rows_);
    if (step.kind == Kind::firstx) {
      for (int64_t& length : all) length = std::min(length, n);
    } else if (step.kind == Kind::ngram) {
      for (int64_t& length : all) length = std::max<int64_t>(length - n + 1, 0);
    } else if (step.kind == Kind::hashed_cross) {
      const int64_t* others = this->lengths(step.operands[0]);
      for (int64_t r = 0; r < rows_; ++r) {
        require(
            !__builtin_mul_overflow(lengths[r], others[r], &lengths[r]) && lengths[r] <= INT32_MAX,
            "hashed_cross: row ", begin_ + r, " has more than 2^31 pairs; shorten it with firstx");
      }
    } else if (step.kind == Kind::score || step.kind == Kind::one_hot) {
      std::ranges::fill(all, 1);
    }
  }
  return lengths;
}

}  // namespace strop::features
