// A result that the loss never read has no tangent. As in eager, what follows from it alone is not
// computed, so its parameters get no gradient, and no infinity there can turn a zero into a NaN.
#include <algorithm>
#include <unordered_map>

#include "base/function_ref.h"
#include "passes/builder.h"
#include "passes/match.h"
#include "passes/training.h"

namespace strop {
namespace {

bool is_sparse_gradient(const Value* x) {
  const Node* maker = x->producer;
  if (maker == nullptr || !x->is_opaque()) return false;
  if (maker->op == "aten.add.Tensor") {
    const std::vector<Value*> terms = maker->inputs();
    return std::ranges::all_of(terms, is_sparse_gradient);
  }
  return maker->op == "aten.embedding_sparse_backward.default" ||
         (maker->op == "aten._embedding_bag_backward.default" && (*maker)["sparse"].flag());
}

/// Zeros would add rows to a sparse gradient, which an optimizer would then move, or make it dense.
bool leave_sparse_term(Graph& graph, const Node& sum, FunctionRef<bool(const Value*)> is_absent) {
  if (sum.op != "aten.add.Tensor" || sum.inputs().size() != 2) return false;
  Value* term = sum.inputs()[is_absent(sum.inputs()[0]) ? 1 : 0];
  const std::vector<Node*> users = sum.result()->uses;
  const auto takes_sparse = [](const Node* x) { return x->op == "output" || x->is_foreign(); };
  if (!is_sparse_gradient(term) || !std::ranges::all_of(users, takes_sparse)) return false;
  for (Node* user : users) graph.unset(*user, "strides");
  graph.replace(sum.result(), term);
  return true;
}

/// What is left of a node that reads both present and absent values.
void leave_out(Graph& graph, Node& node, FunctionRef<bool(const Value*)> is_absent) {
  for (const auto& [term, other] : either_order(node.op == "add" ? &node : nullptr)) {
    if (is_absent(other) && term->sizes() == node.result()->sizes())
      return graph.replace(node.result(), term);
  }
  if (leave_sparse_term(graph, node, is_absent)) return;
  for (auto [name, argument] : Arguments(node.arguments())) {
    // Whatever the engine cannot fill follows from the zeros that stand in for absent tangents.
    argument.for_each<Value*>([&](Value*& value) {
      if (!is_absent(value) || value->is_opaque() || !is_real(value->dtype())) return;
      Builder b(graph, &node);
      value = b.expand(b.scalar(value->dtype(), 0), value->sizes());
    });
    graph.set(node, name, argument);
  }
}

}  // namespace

void prune_backward(Graph& graph, const std::vector<bool>& given, const std::vector<bool>& wanted) {
  std::unordered_map<const Value*, bool> is_present;  // Of the values that follow from tangents.
  const auto tangents = std::span(graph.inputs()).last(given.size());
  for (size_t i = 0; i < given.size(); ++i) is_present[tangents[i].value] = given[i];
  const auto is_absent = [&](const Value* x) { return is_present.contains(x) && !is_present[x]; };
  const auto is_given = [&](const Value* x) { return is_present.contains(x) && is_present[x]; };
  size_t output = 0;
  for (Node* node : graph.snapshot()) {
    const bool has_absent = std::ranges::any_of(node->inputs(), is_absent);
    const bool has_given = std::ranges::any_of(node->inputs(), is_given);
    if (node->op == "output") {
      if (!wanted.at(output++) || has_absent) graph.set(*node, "x", {});
    } else if (has_absent || has_given) {
      for (const Value* result : node->results) is_present[result] = has_given;
      if (!has_given) node->has_effects = false;
      if (has_given && has_absent) leave_out(graph, *node, is_absent);
    }
  }
  Fusions unused;
  passes::remove_dead_code(graph, unused);
}

std::vector<std::set<Tangents>> readers_of_inputs(const Graph& graph, size_t tangent_count) {
  std::unordered_map<const Value*, Tangents> follows;
  const auto tangents = std::span(graph.inputs()).last(tangent_count);
  for (size_t i = 0; i < tangent_count; ++i) follows[tangents[i].value] = Tangents{1} << i % 64;
  std::vector<std::pair<const Node*, Tangents>> nodes;
  for (const Node& node : graph.nodes()) {
    Tangents all = 0;
    for (const Value* input : node.inputs()) all |= follows[input];
    for (const Value* result : node.results) follows[result] = all;
    nodes.emplace_back(&node, all);
  }
  std::unordered_map<const Value*, std::set<Tangents>> readers;
  for (; !nodes.empty(); nodes.pop_back()) {
    const auto [node, from] = nodes.back();
    std::set<Tangents> found;
    for (const Value* result : node->results) found.merge(readers[result]);
    if (from != 0) found = {from};
    for (const Value* input : node->inputs()) readers[input].insert(found.begin(), found.end());
  }
  std::vector<std::set<Tangents>> by_input;
  for (const Input& input : graph.inputs()) by_input.push_back(readers[input.value]);
  return by_input;
}

}  // namespace strop
