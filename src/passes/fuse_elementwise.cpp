// An elementwise node takes in the elementwise nodes that feed only it, if they are of its size: a
// smaller one would be computed again for each element that it is broadcast to.
#include "base/dotted_path.h"
#include "ops/chain.h"
#include "passes/builder.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace strop::passes {
namespace {

/// Takes in one producer, if there is one to take.
bool absorb_one(Graph& graph, Node& map) {
  const Chain chain = Chain::from_argument(map["chain"]);
  for (const Value* input : chain.inputs) {
    if (only_user(input) == nullptr || input->producer == nullptr ||
        input->sizes() != map.result()->sizes())
      continue;
    const auto inner = Chain::of(*input->producer);
    const auto merged = inner ? chain.inlining(input, *inner) : std::nullopt;
    if (!merged) continue;
    graph.set(map, "chain", merged->to_argument());
    map.path = common_path(map.path, input->producer->path);
    graph.erase(*input->producer);
    return true;
  }
  return false;
}

}  // namespace

void fuse_elementwise(Graph& graph, Fusions& fusions) {
  for (Node* node : graph.snapshot()) {
    const auto chain = Chain::of(*node);
    if (!chain) continue;
    Node& map =
        Builder(graph, node).node("map", {{"chain", chain->to_argument()}}, {node->result()->type});
    graph.replace(node->result(), map.result());
    graph.erase(*node);
    while (absorb_one(graph, map)) {
    }
  }
  for (const Node& node : graph.nodes()) {
    if (node.op == "map" && Chain::from_argument(node["chain"]).calls.size() > 1)
      ++fusions["elementwise"];
  }
}

}  // namespace strop::passes
