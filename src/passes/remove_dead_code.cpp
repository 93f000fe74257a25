// A node with no effects whose results nothing uses is dropped.
#include <algorithm>

#include "passes/passes.h"

namespace strop::passes {

void remove_dead_code(Graph& graph, Fusions& /*fusions*/) {
  auto nodes = graph.snapshot();
  std::ranges::reverse(nodes);
  for (Node* node : nodes) {
    const auto unused = [](const Value* result) { return result->uses.empty(); };
    if (!node->has_effects && std::ranges::all_of(node->results, unused)) graph.erase(*node);
  }
}

}  // namespace strop::passes
