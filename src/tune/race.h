#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/function_ref.h"

/// The decisions of `strop.tune`. What is measured is handed in as a function.
namespace strop::tune {

using Times = std::vector<double>;

/// Lets the contenders take turns, in an order that rotates, for about `seconds`; there are at
/// least three rounds. `turn` runs one and gives the time that counts. Returns each one's times by
/// round.
std::vector<Times> race(size_t contenders, FunctionRef<double(size_t)> turn, double seconds);

double median(Times times);

/// Whether the challenger is faster by more than the noise: by 2% in the median of the rounds'
/// ratios, and by twice that median's standard error.
bool beats(const Times& challenger, const Times& holder);

/// The first contender holds the title, and each of the others in turn takes it only by beating the
/// holder. So the safest come first. With `first_win`, the first to take it keeps it.
size_t winner(std::span<const Times> times, bool first_win);

struct Throughput {
  int64_t batch;
  double seconds;  ///< Of one call.
};

/// Doubles the batch until two doublings in a row gain little, or a call exceeds `most_seconds`.
/// `time` gives nothing for a batch that cannot be tried. Returns all that were; `best` is set to
/// the choice.
std::vector<Throughput> sweep(FunctionRef<std::optional<double>(int64_t)> time, double most_seconds,
                              std::optional<Throughput>& best);

}  // namespace strop::tune
