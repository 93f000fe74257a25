#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/plan.h"

namespace strop {

/// A program's most recently used plans. Safe to use from many threads.
class PlanCache {
 public:
  static constexpr size_t kCapacity = 32;

  /// The program must outlive the cache and its plans.
  explicit PlanCache(const Program& program) : program_(program) {}

  /// Does not allocate if it has seen these sizes, strides, types and numbers lately.
  std::shared_ptr<const Plan> plan_for(std::span<const Actual> inputs);

  std::vector<std::shared_ptr<const Plan>> plans() const;
  /// How many it has ever made.
  int64_t made() const;

 private:
  struct Entry {
    std::vector<int64_t> signature;
    std::shared_ptr<const Plan> plan;
  };

  const Program& program_;
  std::vector<Entry> entries_;  // The latest first.
  int64_t made_ = 0;
};

}  // namespace strop
