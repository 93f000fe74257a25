// What convolutions' layers work out from their weights alone, such as a batch norm's scale and
// shift, becomes one step at the start. Each would be a step for one thread, between two for all.
#include <algorithm>

#include "ops/chain.h"
#include "passes/builder.h"
#include "passes/match.h"
#include "passes/passes.h"
#include "runtime/evaluator.h"

namespace strop::passes {
namespace {

constexpr int64_t kLongestVector = 16 << 10;

bool is_there_at_the_start(const Value* value) {
  for (; is_logical_view(value->producer); value = operand(value->producer, "x")) {
    if (!is_static(*value->producer)) return false;
  }
  return value->producer == nullptr;
}

/// The node's chain, taking in the maps before it, if that reads only inputs of its size or of one
/// element.
std::optional<Chain> chain_from_inputs(const Node& node, int depth = 0) {
  if (node.op != "map" || !is_static(node) || depth > 4) return std::nullopt;
  const Shape& sizes = node.result()->sizes();
  const int64_t count = product(sizes).constant().value_or(0);
  if (count < 2 || count > kLongestVector || std::ranges::count(sizes, Expr(count)) != 1 ||
      !is_real(node.result()->dtype()))
    return std::nullopt;
  std::optional<Chain> chain = Chain::from_argument(node["chain"]);
  for (const Value* input : std::vector(chain->inputs)) {
    if (!is_real(input->dtype()) || (input->sizes() != sizes && product(input->sizes()) != 1))
      return std::nullopt;
    if (is_there_at_the_start(input)) continue;
    const auto inner = chain_from_inputs(*input->producer, depth + 1);
    chain = inner ? chain->inlining(input, *inner) : std::nullopt;
    if (!chain) break;
  }
  return chain;
}

void move_views(Graph& graph, const Value* value, const Node& before,
                std::vector<const Node*>& moved) {
  Node* view = value->producer;
  if (view == nullptr || std::ranges::count(moved, view) > 0) return;
  move_views(graph, operand(view, "x"), before, moved);
  graph.move_before(*view, before);
  moved.push_back(view);
}

}  // namespace

void merge_vector_maps(Graph& graph, Fusions& fusions) {
  const std::vector<Node*> nodes = graph.snapshot();
  if (std::ranges::none_of(nodes, [](const Node* node) { return node->op == "conv"; })) return;
  std::vector<Value*> vectors;
  std::vector<Type> types;
  Argument::List chains;
  for (const Node* node : nodes) {
    const auto chain = chain_from_inputs(*node);
    if (!chain) continue;
    vectors.push_back(node->result());
    types.push_back(node->result()->type);
    chains.push_back(chain->to_argument());
  }
  if (chains.size() < 2) return;
  const Node& merged = graph.add_node("maps", {{"chains", chains}}, types, "", nodes.front());
  std::vector<const Node*> moved;
  for (const Value* input : merged.inputs()) move_views(graph, input, merged, moved);
  for (size_t i = 0; i < vectors.size(); ++i) graph.replace(vectors[i], merged.results[i]);
  fusions["merged_vector"] += static_cast<int>(vectors.size());
}

}  // namespace strop::passes
