#include "runtime/loose_lengths.h"

#include <algorithm>

#include "ops/op.h"

namespace strop {
namespace {

bool extends_a_cache(const Node* node) { return node->op == "append" && !(*node)["past"].none(); }

template <class Visit>
void visit_sizes(const Node& node, const Visit& visit) {
  for (const auto& entry : node.arguments()) entry.second.for_each<Expr>(visit);
  for (const auto& values : {node.inputs(), node.results}) {
    for (const Value* value : values) std::ranges::for_each(value->sizes(), visit);
  }
}

}  // namespace

LooseLengths::LooseLengths(const Graph& graph, std::span<const Node* const> schedule) {
  if (std::ranges::none_of(schedule, extends_a_cache)) return;
  for (int symbol = 0; symbol < graph.symbol_count(); ++symbol)
    is_loose_.push_back(!graph.is_late(Expr::symbol(symbol)));
  for (const Node* node : schedule) fix_what_needs_it(*node);
  for (const Input& input : graph.inputs()) {
    if (input.value == nullptr) continue;
    if (input.is_parameter || input.value->is_opaque()) fix(*input.value);
  }
  for (size_t i = 0; i < graph.inputs().size(); ++i) {
    const Input& input = graph.inputs()[i];
    LooseInput loose{i, &input};
    for (int64_t d = 0; input.value != nullptr && d < input.value->rank(); ++d) {
      if (varies(input.value->sizes()[d])) loose.dims.set(d);
      const Expr stride = input.value->traced ? input.value->traced->strides.at(d) : 0;
      if (stride.as_symbol() && !varies(stride)) loose.planned_strides.set(d);
    }
    if (input.value != nullptr ? loose.dims.any() : varies(input.number)) inputs_.push_back(loose);
  }
}

void LooseLengths::fix(const Expr& expr) {
  if (const auto symbol = expr.as_symbol()) is_loose_.at(*symbol) = false;
  for (const Expr& operand : expr.operands()) fix(operand);
}

void LooseLengths::fix(const Value& value) {
  for (const Expr& size : value.sizes()) fix(size);
}

void LooseLengths::fix_what_needs_it(const Node& node) {
  const std::vector<Value*> inputs = node.inputs();
  const Op& op = op_of(node);
  const bool is_plain_result =
      node.op == "output" && !inputs.empty() && node.find("window") == nullptr;
  const auto fix_all_but_positions = [&](const Value* x) {
    for (int64_t d = 0; d < x->rank(); ++d) fix(d == 2 ? 0 : x->sizes()[d]);
  };
  if (node.is_foreign() || is_plain_result || op.has_weights || op.takes_ragged) {
    visit_sizes(node, [&](const Expr& expr) { fix(expr); });
  } else if (node.op == "append") {
    fix(*node["x"].value());
    fix_all_but_positions(node.result());
  } else if (node.op == "attention") {
    fix(*node["q"].value());
    for (const Value* result : node.results) fix(*result);
    fix(node["scale"].expr());
    for (const char* name : {"k", "v"}) fix_all_but_positions(node[name].value());
  }
}

bool LooseLengths::varies(const Expr& expr) const {
  if (const auto symbol = expr.as_symbol())
    return *symbol < std::ssize(is_loose_) && is_loose_[*symbol];
  return std::ranges::any_of(expr.operands(), [&](const Expr& part) { return varies(part); });
}

bool LooseLengths::varies(const Value& value) const {
  return std::ranges::any_of(value.sizes(), [&](const Expr& size) { return varies(size); });
}

bool LooseLengths::is_planned_late(const Node& node) const {
  if (!has_cache()) return false;
  const Op& op = op_of(node);
  if (op.takes_loose != nullptr && op.takes_loose(node)) return false;
  bool found = false;
  visit_sizes(node, [&](const Expr& expr) { found = found || varies(expr); });
  return found;
}

}  // namespace strop
