#pragma once

#include <bitset>
#include <span>
#include <vector>

#include "graph/graph.h"

namespace strop {

/// The symbols that a program's plans leave open, so that one plan serves a KV cache of any length.
///
/// In a program that appends to a cache, those are all the symbols that no layer with weights, no
/// foreign op and no ordinary result depends on. A tensor that has one in a size is *loose*.
class LooseLengths {
 public:
  /// A loose tensor, or a number that follows from such a symbol.
  struct LooseInput {
    size_t position;
    const Input* input;
    std::bitset<kMaxRank> dims;
    std::bitset<kMaxRank> planned_strides;  ///< They give symbols that are not loose.
  };

  LooseLengths() = default;
  LooseLengths(const Graph& graph, std::span<const Node* const> schedule);

  bool has_cache() const { return !is_loose_.empty(); }
  /// In the order of their positions.
  const std::vector<LooseInput>& inputs() const { return inputs_; }
  bool varies(const Expr& expr) const;
  bool varies(const Value& value) const;
  /// Whether a native node has to be planned in each call.
  bool is_planned_late(const Node& node) const;

 private:
  void fix(const Expr& expr);
  void fix(const Value& value);
  void fix_what_needs_it(const Node& node);

  std::vector<bool> is_loose_;  // By symbol. Empty if there is no cache.
  std::vector<LooseInput> inputs_;
};

}  // namespace strop
