// The steps on ids and on lists.
#include <algorithm>
#include <array>
#include <cstring>

#include "features/block.h"
#include "kernels/hash.h"
#include "kernels/search.h"

namespace strop::features {

template <class Length>
const int64_t* Block::offsets_of(const Length& length) {
  auto* offsets = take<int64_t>(rows_ + 1);
  offsets[0] = 0;
  for (int64_t r = 0; r < rows_; ++r) offsets[r + 1] = offsets[r] + length(r);
  return offsets;
}

Rows Block::hash(const Step& step, const Rows& x, std::byte* out) {
  auto* to = take<int64_t>(x.count(), out);
  kernels::hash_ids(std::array{converted<int64_t>(x)}, x.count(), step.salt, step.max_value, to);
  return with_values(x, DType::i64, to);
}

Rows Block::map_id(const Step& step, const Rows& x, std::byte* out) {
  const Contents& vocabulary = batch_.tables[step.tables[0]];
  const int64_t size = vocabulary.sizes[1];
  const auto* sorted = reinterpret_cast<const int64_t*>(vocabulary.data);
  const int64_t count = x.count();
  const auto* ids = converted<int64_t>(x);
  auto* ranks = take<int64_t>(count);
  auto* to = take<int64_t>(count, out);
  kernels::rank_ids(ids, count, {sorted, sorted + size}, ranks);
  kernels::hash_ids(std::array{ids}, count, 0, step.max_value, to);
  for (int64_t i = 0; i < count; ++i)
    to[i] = ranks[i] < size && sorted[ranks[i]] == ids[i] ? sorted[size + ranks[i]] : size + to[i];
  return with_values(x, DType::i64, to);
}

Rows Block::one_hot(const Step& step, const Rows& x, std::byte* out) {
  const auto* ids = converted<int64_t>(x);
  const Rows result{DType::f32, nullptr, rows_, product(std::array{x.width, step.n}), step.n};
  auto* to = take<float>(product(std::array{rows_, result.width}), out);
  std::fill_n(to, result.count(), 0.0F);
  for (int64_t r = 0; r < rows_; ++r) {
    for (int64_t i = x.start(r); i < x.start(r + 1); ++i) {
      if (ids[i] >= 0 && ids[i] < step.n) to[(x.offsets != nullptr ? r : i) * step.n + ids[i]] = 1;
    }
  }
  return with_values(result, DType::f32, to);
}

Rows Block::firstx(const Step& step, const Rows& x, std::byte* out) {
  Rows result = x;
  result.offsets = offsets_of([&](int64_t r) { return std::min(x.length(r), step.n); });
  if (result.count() == x.count() || result.count() == 0) return result;
  const int64_t size = size_of(x.dtype);
  auto* to = take<std::byte>(result.count() * size, out);
  for (int64_t r = 0; r < rows_; ++r)
    std::memcpy(to + result.start(r) * size, x.data + x.start(r) * size, result.length(r) * size);
  return with_values(result, x.dtype, to);
}

Rows Block::ngram(const Step& step, const Rows& x, std::byte* out) {
  Rows result = x;
  result.offsets =
      offsets_of([&](int64_t r) { return std::max<int64_t>(x.length(r) - step.n + 1, 0); });
  auto* to = take<int64_t>(result.count(), out);
  if (result.count() == 0) return with_values(result, DType::i64, to);
  // Hashing every window, those across rows too, keeps the vectors full.
  const auto* ids = converted<int64_t>(x);
  auto* parts = take<const int64_t*>(step.n);
  for (int64_t k = 0; k < step.n; ++k) parts[k] = ids + k;
  auto* hashes = take<int64_t>(x.count());
  kernels::hash_ids({parts, parts + step.n}, x.count() - step.n + 1, step.salt, step.max_value,
                    hashes);
  for (int64_t r = 0; r < rows_; ++r)
    std::copy_n(hashes + x.start(r), result.length(r), to + result.start(r));
  return with_values(result, DType::i64, to);
}

Rows Block::cross(const Step& step, const Rows& x, std::byte* out) {
  const Rows y = run(step.operands[0], step.operands[0].steps.size());
  require(x.width == y.width && x.columns == y.columns, "hashed_cross: rows of ", x.width,
          " ids cannot be paired with rows of ", y.width, "; the sizes must be equal");
  std::array parts{converted<int64_t>(x), converted<int64_t>(y)};
  Rows result = x;
  if (x.offsets != nullptr || y.offsets != nullptr) {
    result.offsets =
        offsets_of([&](int64_t r) { return product(std::array{x.length(r), y.length(r)}); });
    auto* firsts = take<int64_t>(result.count());
    auto* seconds = take<int64_t>(result.count());
    for (int64_t r = 0, at = 0; r < rows_; ++r) {
      for (int64_t i = x.start(r); i < x.start(r + 1); ++i, at += y.length(r)) {
        std::fill_n(firsts + at, y.length(r), parts[0][i]);
        std::copy_n(parts[1] + y.start(r), y.length(r), seconds + at);
      }
    }
    parts = {firsts, seconds};
  }
  auto* to = take<int64_t>(result.count(), out);
  kernels::hash_ids(parts, result.count(), step.salt, step.max_value, to);
  return with_values(result, DType::i64, to);
}

Rows Block::score(const Step& step, const Rows& x, std::byte* out) {
  const auto operand = [&](size_t i) {
    return run(step.operands[i], step.operands[i].steps.size());
  };
  const auto scored = [&](const Rows& ids, size_t index, const char* name) {
    kernels::ScoredLists lists{ids.offsets, converted<int64_t>(ids), nullptr};
    if (index >= step.operands.size()) return lists;
    const Rows scores = operand(index);
    for (int64_t r = 0; r < rows_; ++r) {
      require(scores.length(r) == ids.length(r), step.name, ": ", name, " has ", scores.length(r),
              " scores for the ", ids.length(r), " ids of row ", begin_ + r);
    }
    lists.scores = converted<float>(scores);
    return lists;
  };
  const Rows matching = operand(0);
  int64_t longest = 0;
  for (int64_t r = 0; r < rows_; ++r) longest = std::max(longest, x.length(r) + matching.length(r));
  auto* to = take<float>(rows_, out);
  kernels::score_lists(step.score, rows_, scored(x, 2, "scores"),
                       scored(matching, 1, "matching_scores"),
                       take<std::byte>(kernels::score_scratch_bytes(longest)), to);
  return with_values({DType::f32, nullptr, rows_}, DType::f32, to);
}

}  // namespace strop::features
