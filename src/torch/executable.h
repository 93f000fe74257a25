#pragma once

#include <memory>

#include "passes/narrow.h"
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
  explicit Executable(Graph graph, Fusions fusions = {});

  /// A copy that reads its weights in these precisions, one for each input; see `optimise` too.
  Executable(const Executable& original, std::span<const Precision> precisions,
             bool zeroes_padding = false);

  /// The inputs that it does read in fewer bits.
  const std::vector<size_t>& narrowed() const { return narrowed_; }
  const Program& program() const { return program_; }
  const Fusions& fusions() const { return fusions_; }
  PlanCache& plans() const { return plans_; }

 private:
  Graph compiled(Graph graph, bool with_passes);
  Graph varied(const Executable& original, std::span<const Precision> precisions,
               bool zeroes_padding);

  Fusions fusions_;
  std::optional<Graph> lowered_;  // From before the passes, if it has padding that could be zeroed.
  std::vector<size_t> narrowed_;
  Program program_;
  mutable PlanCache plans_;
};

}  // namespace strop
