#include "graph/verify.h"

#include "graph/print.h"

namespace strop {
namespace {

void verify_type(const Graph& graph, const Value& value) {
  if (value.is_opaque()) return;
  require(value.sizes().size() <= kMaxRank, "%", value.id, " has more than ", kMaxRank,
          " dimensions");
  for (const Expr& size : value.sizes()) {
    require(!graph.is_late(size) && size.constant().value_or(0) >= 0, "%", value.id,
            " has the size ", size, ", which cannot be planned");
  }
}

}  // namespace

void verify(const Graph& graph) {
  std::vector<const Value*> defined(graph.value_count());
  std::vector<size_t> uses(graph.value_count());
  for (const Input& input : graph.inputs()) {
    if (input.value == nullptr) continue;
    verify_type(graph, *input.value);
    defined.at(input.value->id) = input.value;
  }
  for (const Node& node : graph.nodes()) {
    try {
      const bool native = !node.is_foreign() && node.op != "output";
      for (const Value* input : node.inputs()) {
        if (input->constant) defined.at(input->id) = input;
        require(defined.at(input->id) == input, "%", input->id, " is used before it is defined");
        require(!native || !input->is_opaque() || input->is_ragged(), "%", input->id,
                " is opaque: ", input->type.opaque);
        ++uses[input->id];
      }
      for (const auto& entry : node.arguments()) {
        entry.second.for_each<Expr>([&](const Expr& expr) {
          require(expr.symbols_needed() <= graph.symbol_count() &&
                      !(native && node.op != "check" && graph.is_late(expr)),
                  expr, " is not known in time");
        });
      }
      for (const Value* result : node.results) {
        require(
            result->producer == &node && !(native && result->is_opaque() && !result->is_ragged()),
            "it cannot make %", result->id);
        verify_type(graph, *result);
        defined.at(result->id) = result;
      }
      for (const Binding& binding : node.bindings) {
        require(binding.result < node.results.size() && binding.symbol >= 0 &&
                    binding.symbol < graph.symbol_count(),
                "it binds a symbol or a result that does not exist");
      }
    } catch (const Error& error) {
      throw NodeError(node.path, describe_call(node), error.what());
    }
  }
  for (const Value* value : defined) {
    require(value == nullptr || value->uses.size() == uses[value->id],
            "a list of uses is out of date");
  }
}

}  // namespace strop
