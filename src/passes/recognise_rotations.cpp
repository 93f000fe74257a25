// x * cos + concat(-x2, x1) * sin, where x1 and x2 are the halves of x's last dimension, is a
// rotary position embedding.
#include "passes/builder.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace strop::passes {
namespace {

bool is_half_of(const Value* part, const Value* x, int64_t which) {
  const Node* slice = made_by(part, "slice");
  const int64_t width = x->sizes()[3].constant().value_or(1);
  return slice != nullptr && operand(slice, "x") == x && width % 2 == 0 &&
         (*slice)["dim"].integer() == 3 && (*slice)["step"].expr() == 1 &&
         (*slice)["start"].expr() == which * width / 2 && part->sizes()[3] == width / 2;
}

bool is_turned(const Value* turned, const Value* x) {
  const Node* concat = made_once_by(turned, "concat");
  if (concat == nullptr || (*concat)["dim"].integer() != 3) return false;
  const std::vector<Value*> parts = (*concat)["parts"].values();
  return parts.size() == 2 && is_half_of(operand(made_by(parts[0], "neg"), "a"), x, 1) &&
         is_half_of(parts[1], x, 0);
}

Value* as_rotation(Builder& b, const Node& add) {
  const Shape& sizes = add.result()->sizes();
  const auto is_factor = [&](const Value* factor) {
    return factor->rank() > 0 && factor->sizes().back() == sizes[3];
  };
  for (const auto& [straight, crossed] : either_order(&add)) {
    for (const auto& [x, cos] : either_order(made_once_by(straight, "mul"))) {
      for (const auto& [turned, sin] : either_order(made_once_by(crossed, "mul"))) {
        if (x != nullptr && x->sizes() == sizes && is_turned(turned, x) && is_factor(cos) &&
            is_factor(sin))
          return b.make("rotate", {{"x", x}, {"cos", cos}, {"sin", sin}});
      }
    }
  }
  return nullptr;
}

}  // namespace

void recognise_rotations(Graph& graph, Fusions& fusions) {
  for (const Node* node : graph.snapshot()) {
    if (node->op != "add" || node->result()->rank() != 4 || node->result()->dtype() != DType::f32)
      continue;
    Builder b(graph, node);
    if (Value* rotated = as_rotation(b, *node)) {
      graph.replace(node->result(), rotated);
      ++fusions["rotary_embedding"];
    }
  }
}

}  // namespace strop::passes
