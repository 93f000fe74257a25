#include "features/batch.h"

#include <algorithm>
#include <cmath>

namespace strop::features {
namespace {

/// The first i for which `items[i] <= items[i + 1]` is false; or -1. The usual case has no branch.
template <class T>
int64_t first_descent(const T* items, int64_t count) {
  int descents = 0;
  for (int64_t i = 0; i + 1 < count; ++i) descents |= static_cast<int>(!(items[i] <= items[i + 1]));
  if (descents == 0) return -1;
  return std::adjacent_find(items, items + count, [](T a, T b) { return !(a <= b); }) - items;
}

void check_offsets(const Feed& feed, const std::string& name) {
  require(feed.rows >= 0, "the offsets of '", name,
          "' are empty, expected one more than there are rows");
  const int64_t* offsets = feed.offsets;
  require(offsets[0] == 0, "the offsets of '", name, "' must start at 0, not ", offsets[0]);
  if (const int64_t row = first_descent(offsets, feed.rows + 1); row >= 0)
    fail("the offsets of '", name, "' decrease from ", offsets[row], " to ", offsets[row + 1],
         " in row ", row);
  const int64_t end = offsets[feed.rows];
  require(end <= feed.total, "the offsets of '", name, "' overrun its ", feed.total,
          " values: they end at ", end);
  require(end == feed.total, "the offsets of '", name, "' end at ", end, ", short of its ",
          feed.total, " values; expected one more offset than there are rows");
}

template <class T>
void check_borders(const T* borders, int64_t count) {
  require(!std::isnan(static_cast<double>(borders[0])), "borders must not hold NaN");
  const int64_t at = first_descent(borders, count);
  if (at < 0) return;
  require(!std::isnan(static_cast<double>(borders[at + 1])), "borders must not hold NaN");
  fail("borders must be sorted, but they decrease from ", borders[at], " to ", borders[at + 1],
       " at index ", at + 1);
}

}  // namespace

Feed Feed::dense(DType dtype, const std::byte* data, std::span<const int64_t> sizes,
                 std::span<const int64_t> strides) {
  if (sizes.empty()) return {{dtype, data, 1}, 1, 1};
  const int64_t width = product(sizes.subspan(1));
  return {{dtype, data, sizes[0], width, sizes.size() > 1 ? sizes.back() : 1},
          strides[0],
          sizes[0] * width};
}

Feed Feed::list(DType dtype, const std::byte* values, int64_t length, const int64_t* offsets,
                int64_t offset_count) {
  return {{dtype, values, offset_count - 1, 1, 1, offsets}, 0, length, true};
}

bool Feed::has_rows(std::span<const int64_t> sizes, std::span<const int64_t> strides) {
  int64_t expected = 1;
  for (size_t d = sizes.size(); d-- > 1; expected *= sizes[d]) {
    if (sizes[d] > 1 && strides[d] != expected) return false;
  }
  return true;
}

void check_feeds(const Batch& batch, const Chain& chain) {
  const Feed& feed = batch.feeds[chain.input];
  const std::string& name = batch.pipeline.inputs[chain.input];
  if (feed.is_list) check_offsets(feed, name);
  for (const Step& step : chain.steps) {
    for (const Chain& operand : step.operands) {
      check_feeds(batch, operand);
      const int64_t rows = batch.feeds[operand.input].rows;
      require(rows == feed.rows, step.name, ": '", name, "' has ", feed.rows, " rows, but '",
              batch.pipeline.inputs[operand.input], "' has ", rows);
    }
  }
}

void check_table(const Table& table, const Contents& contents, bool thoroughly) {
  const std::string& name = table.argument;
  const auto& [dtype, data, sizes] = contents;
  require(
      contents.count() > 0, name,
      table.is_fitted ? ": not fitted yet; call fit() or load a state dict" : " must not be empty");
  require(dtype == DType::f32 || dtype == DType::f64 || dtype == DType::i32 || dtype == DType::i64,
          name, " has the dtype ", dtype, ", expected float32, float64, int32 or int64");
  if (name == "vocabulary") {
    require(dtype == DType::i64 && sizes.size() == 2 && sizes[0] == 2,
            "vocabulary must be two rows of int64: the sorted ids, and their positions");
    require(!thoroughly || first_descent(reinterpret_cast<const int64_t*>(data), sizes[1]) < 0,
            "the ids of the vocabulary must be sorted");
    return;
  }
  with_type(dtype, [&]<class T>(T /*type*/) {
    const auto* items = reinterpret_cast<const T*>(contents.data);
    const size_t rank = contents.sizes.size();
    if (name == "borders") {
      require(rank == 1 || rank == 2, "borders must be a list, or a list for each column");
      const int64_t count = contents.sizes.back();
      require(count < INT32_MAX, "there are too many borders");
      for (int64_t at = 0; at < contents.count(); at += count) check_borders(items + at, count);
      return;
    }
    require(rank <= 1, name, " must be a number, or one for each column");
    for (const T item : std::span(items, contents.count())) {
      require(std::isfinite(static_cast<double>(item)), name, " must be finite, not ", item);
      require(name != "std" || item >= 0, "std must not be negative");
    }
  });
}

}  // namespace strop::features
