#include "features/fit.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "features/block.h"

namespace strop::features {
namespace {

template <class T>
Array array_of(DType dtype, Dims sizes, const std::vector<T>& items) {
  const auto bytes = std::as_bytes(std::span(items));
  return {dtype, std::move(sizes), {bytes.begin(), bytes.end()}};
}

template <class T>
std::vector<T> finite_column(const Step& step, const Rows& x, int64_t column) {
  std::vector<T> values;
  for (int64_t i = column; i < x.count(); i += x.columns) {
    if (std::isfinite(static_cast<double>(x.as<T>()[i]))) values.push_back(x.as<T>()[i]);
  }
  require(!values.empty(), step.name, ": there are no values to fit",
          x.columns > 1 ? str(" in column ", column) : "");
  return values;
}

/// Each border is the last value of its share of the sorted data.
template <class T>
Array quantiles(const Step& step, const Rows& x) {
  std::vector<T> borders;
  for (int64_t column = 0; column < x.columns; ++column) {
    std::vector<T> values = finite_column<T>(step, x, column);
    std::ranges::sort(values);
    for (int64_t k = 1; k < step.n; ++k)
      borders.push_back(values[ceil_div(k * std::ssize(values), step.n) - 1]);
  }
  return array_of(x.dtype, x.columns > 1 ? Dims{x.columns, step.n - 1} : Dims{step.n - 1}, borders);
}

template <class T>
std::vector<Array> moments(const Step& step, const Rows& x) {
  std::vector<double> means;
  std::vector<double> deviations;
  for (int64_t column = 0; column < x.columns; ++column) {
    const std::vector<T> values = finite_column<T>(step, x, column);
    const auto count = static_cast<long double>(values.size());
    // Summing the distances from one value keeps a constant column exactly constant.
    long double mean = 0;
    for (const T value : values) mean += static_cast<long double>(value) - values[0];
    mean = mean / count + values[0];
    long double squares = 0;
    for (const T value : values) squares += (value - mean) * (value - mean);
    means.push_back(static_cast<double>(mean));
    deviations.push_back(static_cast<double>(std::sqrt(squares / count)));
  }
  return {array_of(DType::f64, {x.columns}, means), array_of(DType::f64, {x.columns}, deviations)};
}

/// The commonest ids get the lowest positions; of equally common ones, the lowest id.
template <class T>
Array vocabulary(const Step& step, const Rows& x) {
  std::vector<int64_t> ids(x.as<T>(), x.as<T>() + x.count());
  std::ranges::sort(ids);
  std::vector<std::pair<int64_t, int64_t>> entries;  // Minus the count, and the id.
  for (auto run = ids.begin(); run != ids.end();) {
    const auto end = std::upper_bound(run, ids.end(), *run);
    if (end - run >= step.min_count) entries.emplace_back(run - end, *run);
    run = end;
  }
  require(!entries.empty(), "map_id: no id occurs ", step.min_count, " times or more");
  std::ranges::sort(entries);
  const int64_t size = std::min(std::ssize(entries), step.n);
  std::vector<int64_t> rows(2 * size);
  const auto positions = std::span(rows).subspan(size);
  std::iota(positions.begin(), positions.end(), 0);
  std::ranges::sort(positions, {}, [&](int64_t position) { return entries[position].second; });
  for (int64_t i = 0; i < size; ++i) rows[i] = entries[positions[i]].second;
  return array_of(DType::i64, {2, size}, rows);
}

class Fitter {
 public:
  explicit Fitter(const Batch& batch)
      : tables_(batch.tables.begin(), batch.tables.end()),
        batch_{batch.pipeline, batch.feeds, tables_},
        fitted(tables_.size()) {}

  void fit(const Chain& chain) {
    check_feeds(batch_, chain);
    for (size_t i = 0; i < chain.steps.size(); ++i) {
      const Step& step = chain.steps[i];
      for (const Chain& operand : step.operands) fit(operand);
      if (!step.tables.empty() && batch_.pipeline.tables[step.tables[0]].is_fitted) {
        Block block(batch_, 0, batch_.feeds[chain.input].rows);
        keep(step, block.run(chain, i));
      }
      for (const size_t table : step.tables)
        check_table(batch_.pipeline.tables[table], tables_[table], true);
    }
  }

 private:
  void keep(const Step& step, const Rows& x) {
    std::vector<Array> arrays = with_type(x.dtype, [&]<class T>(T /*type*/) -> std::vector<Array> {
      if (step.kind == Kind::normalise) return moments<T>(step, x);
      return {step.kind == Kind::bucketize ? quantiles<T>(step, x) : vocabulary<T>(step, x)};
    });
    for (size_t i = 0; i < arrays.size(); ++i) {
      const Array& kept = fitted[step.tables[i]].emplace(std::move(arrays[i]));
      tables_[step.tables[i]] = {kept.dtype, kept.bytes.data(), kept.sizes};
    }
  }

  std::vector<Contents> tables_;
  Batch batch_;

 public:
  std::vector<std::optional<Array>> fitted;
};

}  // namespace

std::vector<std::optional<Array>> fit(const Batch& batch) {
  require(batch.tables.size() == batch.pipeline.tables.size(), "expected contents for each table");
  Fitter fitter(batch);
  for (const Feature& feature : batch.pipeline.features)
    naming(feature.name, [&] { fitter.fit(feature.chain); });
  return std::move(fitter.fitted);
}

}  // namespace strop::features
