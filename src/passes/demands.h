#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "graph/graph.h"

// For passes that compute a value at only some of the positions along one axis, such as a text's.
namespace strop {

/// Where the axis lies: in row-major order, a tensor's elements are outer x positions x inner. So
/// no reshape moves it.
struct Cut {
  Expr outer;
  Expr inner;

  static Cut at(const Value* value, int64_t dim);
  /// The first of the dimensions that make up `inner`, if some do.
  std::optional<int64_t> first_inner_dim(const Value* value) const;
  bool operator==(const Cut&) const = default;
};

/// How a node that treats each position on its own reads one of its inputs.
struct Reading {
  Value* value;
  /// Empty if all positions read all of it.
  std::optional<Cut> cut;
  /// It is broadcast, and has the cut only once it has been expanded to the result's sizes.
  bool is_broadcast = false;
};

/// One for each of `node.inputs()`. Empty unless each position of the node's only result is made
/// from that position of its inputs. Elementwise functions must not have been fused yet.
std::vector<Reading> readings_of(const Node& node, const Cut& cut);

/// Which part of each value its users read, as a walk from the last node to the first finds it.
class Demands {
 public:
  struct Part {
    Cut cut;
    int positions;  ///< A number for the choice of positions, which is the pass's own.
    bool operator==(const Part&) const = default;
  };

  void add_whole(const Value* value) { parts_[value].reset(); }
  /// Two that differ add up to the whole.
  void add(const Value* value, const Part& part);
  void add(const std::vector<Reading>& readings, int positions);
  /// Of the node's only result. Empty if all of it is needed.
  std::optional<Part> of(const Node& node) const;

 private:
  std::unordered_map<const Value*, std::optional<Part>> parts_;
};

/// The node's arguments, with these in the places of `node.inputs()`.
Arguments with_inputs(const Node& node, const std::vector<Value*>& inputs);

}  // namespace strop
