#pragma once

#include <memory>

#include "passes/passes.h"
#include "runtime/plan_cache.h"
#include "runtime/program.h"

namespace strop {

/// A captured graph, lowered and optimised, with ATen for whatever is left. Any number of modules
/// and threads can share one.
class Executable {
 public:
  Executable(Graph graph, bool with_passes);
  /// Of a graph that has been through all that already.
  explicit Executable(Graph graph);

  const Program& program() const { return program_; }
  const Fusions& fusions() const { return fusions_; }
  PlanCache& plans() const { return plans_; }

 private:
  Fusions fusions_;
  Program program_;
  mutable PlanCache plans_;
};

}  // namespace strop
