#include "features/apply.h"

#include <algorithm>

#include "features/block.h"
#include "kernels/move.h"

namespace strop::features {
namespace {

/// Threads take this many rows of one feature at a time. Features that are columns of one matrix
/// then find its lines in the second-level cache.
constexpr int64_t kChunkRows = 2048;
constexpr int64_t kBlockValues = 1024;
/// Results larger than this would have left the cache before anything reads them.
constexpr int64_t kCachedBytes = 24 << 20;

class Application {
 public:
  Application(const Batch& batch, std::span<const Form> forms, std::span<std::byte* const> bounds,
              bool use_offsets, const Team& team)
      : batch_(batch), forms_(forms), bounds_(bounds), use_offsets_(use_offsets) {
    double cycles = 0;
    int64_t rows = 1;
    for (const Feature& feature : batch.pipeline.features) {
      const Feed& feed = batch.feeds[feature.chain.input];
      cycles += cycles_of(feature.chain, feed.total);
      rows = std::max(rows, feed.rows);
    }
    threads_ = team.worth(cycles / 4);
    const int64_t wanted = threads_ == 1 ? 1 : ceil_div(4 * threads_, std::ssize(forms));
    chunks_ = std::max(ceil_div(rows, kChunkRows), std::min(wanted, rows));
    thread_local std::vector<int64_t> kept;
    kept.resize(forms.size() * (chunks_ + 1));
    starts_ = kept;
  }

  void run(FunctionRef<std::byte*(size_t, int64_t)> place, const Team& whole_team) {
    const Team alone;
    const Team& team = threads_ > 1 ? whole_team : alone;
    const int64_t count = std::ssize(forms_);
    team.parallel_for(
        count, [&](int64_t f, const Team&) { naming(feature(f).name, [&] { measure(f); }); });
    thread_local std::vector<std::byte*> kept;
    kept.resize(count);
    const std::span values(kept);
    int64_t bytes = 0;
    for (int64_t f = 0; f < count; ++f) {
      values[f] = place(f, start(f, chunks_));
      bytes += start(f, chunks_) * size_of(forms_[f].dtype);
    }
    streams_ = bytes > kCachedBytes;
    team.parallel_for(count * chunks_, [&](int64_t task, const Team&) {
      const int64_t f = task % count;
      naming(feature(f).name, [&] { fill(f, task / count, values[f]); });
    });
  }

 private:
  const Feature& feature(int64_t f) const { return batch_.pipeline.features[f]; }
  const Feed& feed(int64_t f) const { return batch_.feeds[feature(f).chain.input]; }
  int64_t first_row(int64_t f, int64_t chunk) const { return feed(f).rows * chunk / chunks_; }
  /// Where a chunk's values go in the result.
  int64_t& start(int64_t f, int64_t chunk) const { return starts_[f * (chunks_ + 1) + chunk]; }

  void check_tables(const Chain& chain) const {
    for (const Step& step : chain.steps) {
      for (const size_t table : step.tables)
        check_table(batch_.pipeline.tables[table], batch_.tables[table], false);
      for (const Chain& operand : step.operands) check_tables(operand);
    }
  }

  /// Checks what a feature reads, and writes a list's offsets or lengths.
  void measure(int64_t f) const {
    const Chain& chain = feature(f).chain;
    check_feeds(batch_, chain);
    check_tables(chain);
    const Form& form = forms_[f];
    const int64_t width =
        product(form.more) * (form.extent == Form::Extent::same ? feed(f).width : 1);
    int64_t total = start(f, 0) = 0;
    auto* offsets = reinterpret_cast<int64_t*>(bounds_[f]);
    if (form.is_list && use_offsets_) offsets[0] = 0;
    for (int64_t chunk = 0; chunk < chunks_; start(f, ++chunk) = total) {
      const int64_t begin = first_row(f, chunk);
      const int64_t rows = first_row(f, chunk + 1) - begin;
      if (!form.is_list) {
        total += rows * width;
        continue;
      }
      if (use_offsets_ && form.extent == Form::Extent::same) {
        std::copy_n(feed(f).offsets + begin + 1, rows, offsets + begin + 1);
        total = offsets[begin + rows];
        continue;
      }
      Block block(batch_, begin, begin + rows);
      const int64_t* lengths = block.lengths(chain);
      for (int64_t r = 0; r < rows; ++r) {
        total += lengths[r];
        if (use_offsets_) {
          offsets[begin + r + 1] = total;
        } else {
          require(lengths[r] <= INT32_MAX, "row ", begin + r, " is too long for int32 lengths");
          reinterpret_cast<int32_t*>(bounds_[f])[begin + r] = static_cast<int32_t>(lengths[r]);
        }
      }
    }
  }

  void fill(int64_t f, int64_t chunk, std::byte* values) const {
    const Chain& chain = feature(f).chain;
    const int64_t size = size_of(forms_[f].dtype);
    const int64_t end = first_row(f, chunk + 1);
    const int64_t step =
        std::max<int64_t>(kBlockValues * feed(f).rows / std::max<int64_t>(feed(f).total, 1), 1);
    std::byte* out = values + start(f, chunk) * size;
    for (int64_t row = first_row(f, chunk); row < end; row += step) {
      Block block(batch_, row, std::min(row + step, end));
      const Rows done = block.run(chain, chain.steps.size(), streams_ ? nullptr : out);
      if (streams_) kernels::stream_words(done.data, done.count() * size / 4, out);
      out += done.count() * size;
    }
    if (streams_) kernels::finish_streaming();
  }

  const Batch& batch_;
  std::span<const Form> forms_;
  std::span<std::byte* const> bounds_;
  bool use_offsets_;
  bool streams_ = false;
  int64_t threads_;
  int64_t chunks_;
  std::span<int64_t> starts_;
};

}  // namespace

Dims dense_sizes(const Form& form, std::span<const int64_t> input_sizes, int64_t rows) {
  Dims sizes =
      form.extent == Form::Extent::same ? Dims(input_sizes.begin(), input_sizes.end()) : Dims{rows};
  sizes.insert(sizes.end(), form.more.begin(), form.more.end());
  return sizes;
}

double cycles_of(const Chain& chain, int64_t count) {
  double each = 1;
  for (const Step& step : chain.steps)
    each += step.tables.empty() && step.operands.empty() ? 2 : 12;
  return 100 + each * static_cast<double>(count);
}

void apply(const Batch& batch, std::span<const Form> forms, std::span<std::byte* const> bounds,
           bool use_offsets, FunctionRef<std::byte*(size_t, int64_t)> place, const Team& team) {
  require(batch.tables.size() == batch.pipeline.tables.size(), "found ", batch.tables.size(),
          " tables, expected ", batch.pipeline.tables.size());
  Application(batch, forms, bounds, use_offsets, team).run(place, team);
}

}  // namespace strop::features
