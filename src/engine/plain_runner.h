#pragma once

#include <deque>

#include "engine/own_pool.h"
#include "engine/runner.h"
#include "runtime/plan_cache.h"
#include "runtime/weights.h"

namespace strop::engine {

/// Runs a file without libtorch, on weights that stay where the file is mapped.
class PlainRunner final : public Runner {
 public:
  PlainRunner(const store::Reader& file, const Options& options);

  std::vector<Tensor> run(std::span<const Tensor* const> inputs) const override;

 private:
  struct Loaded {
    explicit Loaded(Graph graph) : program(std::move(graph)), plans(program) {}

    Program program;
    mutable PlanCache plans;
    std::vector<Actual> actuals;                     // The caller's inputs are left empty.
    mutable std::shared_ptr<const Weights> weights;  // From its first call on.
  };

  Actual stored(const store::Entry& entry, strop::DType dtype);

  mutable OwnPool pool_;
  std::shared_ptr<std::byte> mapped_;
  std::map<const store::Entry*, Actual> stored_;  // While the file is being opened.
  std::deque<Layout> layouts_;
  std::deque<Memory> aligned_;
  std::deque<Loaded> programs_;
  std::vector<Variant> variants_;
};

}  // namespace strop::engine
