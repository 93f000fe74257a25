#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/layout.h"
#include "base/memory.h"
#include "base/team.h"

namespace strop::testing {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

inline Floats random_floats(int64_t count) {
  thread_local std::mt19937 generator(1);  // NOLINT(*-msc*,*-random-generator-seed)
  Floats values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(generator);
  return values;
}

/// Non-finite values must match exactly.
inline bool is_close(double actual, double expected, double tolerance) {
  if (std::isnan(expected)) return std::isnan(actual);
  if (std::isinf(expected)) return actual == expected;
  return std::abs(actual - expected) <= tolerance * (1 + std::abs(expected));
}

inline void expect_close(const Floats& actual, const Doubles& expected, double tolerance = 2e-5) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!is_close(actual[i], expected[i], tolerance)) {
      FAIL() << "element " << i << " is " << actual[i] << ", expected " << expected[i];
    }
  }
}

template <class Body>
std::string error_of(const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

/// Starts new threads for each launch.
class FreshThreads final : public ThreadPool {
 public:
  explicit FreshThreads(int size) : size_(size) {}
  int size() const override { return size_; }
  void launch(int threads, FunctionRef<void(int)> body) override {
    std::vector<std::jthread> workers;
    for (int i = 1; i < threads; ++i) workers.emplace_back([&body, i] { body(i); });
    body(0);
  }

 private:
  int size_;
};

/// Gives exactly `scratch_bytes` to a lone thread, so that the sanitizer sees any overrun.
inline void with_team(int size, int64_t scratch_bytes, FunctionRef<void(const Team&)> work) {
  const int64_t stride = round_up(scratch_bytes, kAlignment);
  const Memory scratch(stride * (size - 1) + scratch_bytes);
  FreshThreads pool(size);
  Team::gather(pool, size, scratch.data(), stride, work);
}

}  // namespace strop::testing
