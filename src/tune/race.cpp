#include "tune/race.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "base/error.h"

namespace strop::tune {

std::vector<Times> race(size_t contenders, FunctionRef<double(size_t)> turn, double seconds) {
  using Clock = std::chrono::steady_clock;
  constexpr size_t kFewestRounds = 3;
  constexpr size_t kMostRounds = 60;
  const auto start = Clock::now();
  std::vector<Times> times(contenders);
  for (size_t round = 1; round <= kMostRounds; ++round) {
    for (size_t i = 0; i < contenders; ++i)
      times[(i + round) % contenders].push_back(turn((i + round) % contenders));
    const double spent = std::chrono::duration<double>(Clock::now() - start).count();
    if (round >= kFewestRounds && spent + spent / static_cast<double>(round) > seconds) break;
  }
  return times;
}

double median(Times times) {
  require(!times.empty(), "nothing was measured");
  std::ranges::sort(times);
  return (times[times.size() / 2] + times[(times.size() - 1) / 2]) / 2;
}

bool beats(const Times& challenger, const Times& holder) {
  Times gains;
  for (size_t i = 0; i < std::min(challenger.size(), holder.size()); ++i)
    gains.push_back(std::log(holder[i] / challenger[i]));
  const double gain = median(gains);
  for (double& each : gains) each = std::abs(each - gain);
  // For normal noise, the standard error of a median is 1.86 median deviations over the root of n.
  const double error = 1.86 * median(gains) / std::sqrt(static_cast<double>(gains.size()));
  return gain > std::max(0.02, 2 * error);
}

size_t winner(std::span<const Times> times, bool first_win) {
  size_t holder = 0;
  for (size_t i = 1; i < times.size() && !(first_win && holder > 0); ++i) {
    if (beats(times[i], times[holder])) holder = i;
  }
  return holder;
}

std::vector<Throughput> sweep(FunctionRef<std::optional<double>(int64_t)> time, double most_seconds,
                              std::optional<Throughput>& best) {
  constexpr int64_t kLargest = 4096;
  const auto rate = [](const Throughput& each) {
    return static_cast<double>(each.batch) / each.seconds;
  };
  std::vector<Throughput> tried;
  best.reset();
  for (int64_t batch = 1; batch <= kLargest && (!best || batch <= 4 * best->batch); batch *= 2) {
    const std::optional<double> seconds = time(batch);
    if (!seconds) {
      if (batch > 1) break;
      continue;  // Some models cannot take a batch of one.
    }
    tried.push_back({batch, *seconds});
    if (*seconds > most_seconds) break;
    if (!best || rate(tried.back()) > 1.03 * rate(*best)) best = tried.back();
  }
  return tried;
}

}  // namespace strop::tune
