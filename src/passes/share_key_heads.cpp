// Attention whose keys and values both repeat each head several times reads the heads themselves.
#include "passes/builder.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace strop::passes {
namespace {

/// Matches batch x head x 1 x position x feature, expanded along the 1 and merged with the heads.
Value* before_repeat(const Value* heads) {
  const Node* expand = made_by(operand(made_by(heads, "reshape"), "x"), "expand");
  if (expand == nullptr || expand->result()->rank() != 5) return nullptr;
  const Shape& wide = expand->result()->sizes();
  Value* x = operand(expand, "x");
  const bool repeats = x->sizes() == with_size(wide, 2, 1) &&
                       heads->sizes() == Shape{wide[0], wide[1] * wide[2], wide[3], wide[4]};
  return repeats ? x : nullptr;
}

}  // namespace

void share_key_heads(Graph& graph, Fusions& fusions) {
  for (Node* node : graph.snapshot()) {
    if (node->op != "attention") continue;
    Value* k = before_repeat(operand(node, "k"));
    Value* v = before_repeat(operand(node, "v"));
    if (k == nullptr || v == nullptr || k->sizes()[1] != v->sizes()[1]) continue;
    for (const auto& [name, x] : {std::pair("k", k), std::pair("v", v)}) {
      const Shape& sizes = x->sizes();
      graph.set(*node, name,
                Builder(graph, node).reshape(x, {sizes[0], sizes[1], sizes[3], sizes[4]}));
    }
    ++fusions["grouped_query_attention"];
  }
}

}  // namespace strop::passes
