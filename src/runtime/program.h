#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "graph/graph.h"
#include "runtime/call_memory.h"
#include "runtime/loose_lengths.h"

namespace strop {

/// A verified graph that is ready to run at any sizes. Immutable, and so safe to share.
///
/// Parameters are inputs like any other and are never folded in.
class Program {
 public:
  /// A value that depends on nothing but parameters, and is worth keeping between calls.
  struct Derived {
    const Value* value;
    std::vector<size_t> sources;  ///< Positions among the inputs.
    /// The same in every program that makes the same of its source. Empty if there is no telling.
    std::string recipe;
  };

  using Packed = std::pair<const Value*, std::shared_ptr<const Memory>>;

  /// An input whose length no plan depends on, or a number that is such a length.
  struct RaggedInput {
    size_t position;
    int symbol;
  };

  /// `foreign` may be empty if the graph has no foreign node.
  explicit Program(Graph graph, const ForeignOps& foreign = {});

  const Graph& graph() const { return graph_; }
  /// The nodes that run on every call.
  const std::vector<const Node*>& schedule() const { return schedule_; }
  const std::vector<Derived>& derived() const { return derived_; }
  /// The same for values that depend on nothing but constants, with their elements.
  const std::vector<Packed>& packed_constants() const { return packed_constants_; }
  /// In the order of their positions.
  const std::vector<RaggedInput>& ragged_inputs() const { return ragged_inputs_; }
  const LooseLengths& loose() const { return loose_; }
  const ForeignOp& foreign_op(const Node& node) const { return *foreign_.at(&node); }

 private:
  Graph graph_;
  std::vector<const Node*> schedule_;
  std::vector<Derived> derived_;
  std::vector<Packed> packed_constants_;
  std::vector<RaggedInput> ragged_inputs_;
  LooseLengths loose_;
  std::unordered_map<const Node*, std::unique_ptr<const ForeignOp>> foreign_;
};

}  // namespace strop
