// Filters that are computed from parameters alone, as by weight normalisation or standardisation,
// are kept until one of those changes.
#include <algorithm>
#include <unordered_set>

#include "passes/builder.h"
#include "passes/match.h"
#include "passes/passes.h"
#include "runtime/evaluator.h"

namespace strop::passes {

void keep_computed_filters(Graph& graph, Fusions& fusions) {
  std::unordered_set<const Value*> settled;
  for (const Input& input : graph.inputs()) {
    if (input.is_parameter) settled.insert(input.value);
  }
  const auto is_settled = [&](const Value* x) { return x->constant || settled.contains(x); };
  for (Node* node : graph.snapshot()) {
    if (std::ranges::all_of(node->inputs(), is_settled) && is_static(*node))
      settled.insert(node->results.begin(), node->results.end());
    if (node->op != "conv") continue;
    Value* filters = operand(node, "filters");
    const Node* maker = before_views(filters)->producer;
    if (!settled.contains(filters) || maker == nullptr || op_of(*maker).is_kept) continue;
    graph.set(*node, "filters",
              Builder(graph, node)
                  .add("pack_cast", {{"x", filters}}, filters->dtype(), filters->sizes()));
    ++fusions["kept_filters"];
  }
}

}  // namespace strop::passes
