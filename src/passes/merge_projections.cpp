// Linear layers on the same input become one node, which packs that input once and needs one
// parallel loop. The weights stay where they are. A layer joins only if all else that it reads is
// an input of the graph, a constant, or a view of one, and so is at hand when the first layer runs.
#include <unordered_map>

#include "base/dotted_path.h"
#include "ops/op.h"
#include "ops/product.h"
#include "passes/builder.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace strop::passes {
namespace {

bool is_at_hand(const Value* value) { return before_views(value)->producer == nullptr; }

/// Moves the views that make `value` to the top of the graph.
void hoist(Graph& graph, const Value* value) {
  for (; value->producer != nullptr; value = operand(value->producer, "x")) {
    graph.move_before(*value->producer, graph.nodes().front());
  }
}

/// The same rows may be grouped differently.
const Value* rows_of(const Node& linear) {
  const Value* x = operand(&linear, "x");
  for (const Value* before = nullptr; (before = operand(made_by(x, "reshape"), "x")) != nullptr;
       x = before) {
    if (before->rank() == 0 || before->sizes().back() != x->sizes().back()) break;
  }
  return x;
}

void merge(Graph& graph, const std::vector<Node*>& siblings) {
  Argument::List weights;
  Argument::List epilogues;
  std::vector<Type> types;
  for (const Node* sibling : siblings) {
    weights.push_back((*sibling)["weights"][0]);
    epilogues.push_back((*sibling)["epilogues"][0]);
    types.push_back(sibling->result()->type);
  }
  const Node& first = *siblings.front();
  Node& merged = Builder(graph, &first).node("linear", first.arguments(), types);
  graph.set(merged, "weights", weights);
  graph.set(merged, "epilogues", epilogues);
  for (const Value* input : merged.inputs()) {
    if (is_at_hand(input)) hoist(graph, input);
  }
  for (size_t i = 0; i < siblings.size(); ++i) {
    merged.path = common_path(merged.path, siblings[i]->path);
    graph.replace(siblings[i]->result(), merged.results[i]);
  }
}

}  // namespace

void merge_projections(Graph& graph, Fusions& fusions) {
  std::vector<std::vector<Node*>> groups;
  std::unordered_map<const Value*, size_t> open;
  for (Node* node : graph.snapshot()) {
    if (node->op != "linear" || node->results.size() != 1) continue;
    auto inputs = node->inputs();
    if (node->find("spans") != nullptr) std::erase(inputs, operand(node, "spans"));
    if (!std::all_of(inputs.begin() + 1, inputs.end(), is_at_hand)) continue;
    const auto [entry, is_new] = open.try_emplace(rows_of(*node), groups.size());
    if (is_new || groups[entry->second].size() == kMaxProducts) {
      entry->second = groups.size();
      groups.emplace_back();
    }
    groups[entry->second].push_back(node);
  }
  for (const auto& siblings : groups) {
    if (siblings.size() < 2) continue;
    merge(graph, siblings);
    ++fusions["merged_projections"];
  }
}

}  // namespace strop::passes
