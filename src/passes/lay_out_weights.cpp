// Linear layers read a kept copy of their weights, in one of two layouts, where that pays.
//
// With more than a few rows, *panels* let the product run as a 1x1 convolution, which transposes
// neither its input nor its result, and takes its epilogue in registers. That gains a tenth.
//
// In `x @ weight`, as GPT-2 has it, a tile's weights lie a cache line to a page. Where panels do
// not suit, a *transposed* copy is half as fast again for a few dozen rows.
#include "passes/lay_out_weights.h"

#include <algorithm>
#include <map>

#include "base/memory.h"
#include "kernels/instructions.h"
#include "ops/op.h"
#include "ops/product.h"

namespace strop {
namespace {

/// One weight of one linear layer.
struct Use {
  const Node* node;
  size_t index;
  const Value* parameter;

  int64_t count() const { return product(parameter->sizes()).constant().value_or(0); }
  bool is_input_major() const { return (*node)["weights"][index].value() == parameter; }
  bool is_table() const {
    const auto looks_up = [](const Node* user) {
      return user->op == "gather" || user->op == "bags";
    };
    return std::ranges::any_of(parameter->uses, looks_up);
  }
  Expr rows() const {
    const Shape& sizes = (*node)["x"].value()->sizes();
    return product(std::span(sizes).first(sizes.size() - 1));
  }
};

/// Those that are parameters, or their transposes, and have not been quantized.
std::vector<Use> plain_uses(const Graph& graph) {
  std::vector<bool> is_parameter(graph.value_count());
  for (const Input& input : graph.inputs()) {
    if (input.value != nullptr) is_parameter[input.value->id] = input.is_parameter;
  }
  std::vector<Use> uses;
  for (const Node& node : graph.nodes()) {
    if (node.op != "linear" || node["x"].value()->rank() == 0 || node.find("panels") != nullptr ||
        node.results.size() != node["weights"].list().size())
      continue;
    const Argument* packed = node.find("packed");
    for (size_t i = 0; i < node.results.size(); ++i) {
      const Value* weight = node["weights"][i].value();
      if (weight->producer != nullptr && weight->producer->op == "permute")
        weight = (*weight->producer)["x"].value();
      if (is_parameter[weight->id] && weight->rank() == 2 && node.results[i]->rank() > 0 &&
          (packed == nullptr || packed->none() || (*packed)[i].none()))
        uses.push_back({&node, i, weight});
    }
  }
  return uses;
}

/// The uses, if their parameters have at least so many elements and at most so many bytes in all.
std::vector<Use> within(std::vector<Use> uses, int64_t least, int64_t most_bytes) {
  std::map<const Value*, int64_t> counts;
  for (const Use& use : uses) counts[use.parameter] = use.count();
  int64_t count = 0;
  int64_t bytes = 0;
  for (const auto& [parameter, own] : counts) {
    count += own;
    bytes += own * size_of(parameter->dtype());
  }
  return count >= least && bytes <= most_bytes ? std::move(uses) : std::vector<Use>();
}

/// A decoder's steps could not use them, and a matrix unit is faster. The product with a vocabulary
/// gains too little for its size.
std::vector<Use> uses_for_panels(const Graph& graph, std::vector<Use> uses) {
  const auto appends = [](const Node& node) { return node.op == "append"; };
  if (kernels::instructions().tiles != nullptr || std::ranges::any_of(graph.nodes(), appends))
    return {};
  std::erase_if(uses, [&](const Use& use) {
    const Node& node = *use.node;
    const bool has_rows = (!use.rows().constant() && !use.is_input_major()) ||
                          as_integer(graph.example(use.rows())) > kMostRowsInPlace;
    return !has_rows || use.is_table() || use.count() < (16 << 10) || use.count() > (8 << 20) ||
           node.results[use.index]->sizes().back().constant().value_or(0) < 32 ||
           use.parameter->dtype() != DType::f32 || node["x"].value()->dtype() != DType::f32 ||
           node.results[use.index]->dtype() != DType::f32 || node.find("arithmetic") != nullptr;
  });
  return within(std::move(uses), 256 << 10, std::min<int64_t>(spare_memory(), 512 << 20));
}

/// Fewer rows read the weights in order as they are, and more pay for packing them in each call.
std::vector<Use> uses_for_transposes(std::vector<Use> uses, std::span<const Use> in_panels) {
  std::erase_if(uses, [&](const Use& use) {
    const int64_t rows = use.rows().constant().value_or(4);
    return !use.is_input_major() || use.count() < (64 << 10) || rows < 4 || rows > 256 ||
           std::ranges::count(in_panels, use.parameter, &Use::parameter) > 0;
  });
  return within(std::move(uses), 2 << 20, spare_memory());
}

/// Without a `Builder`, so that the engine's library needs no other file of this folder.
Value* add_before(Graph& graph, const Node& user, const char* op, const Arguments& arguments) {
  return graph.add_node(op, arguments, op_named(op).results({arguments}), user.path, &user)
      .result();
}

}  // namespace

std::vector<size_t> inputs_to_lay_out(const Graph& graph) {
  const std::vector<Use> plain = plain_uses(graph);
  std::vector<Use> uses = uses_for_panels(graph, plain);
  std::ranges::copy(uses_for_transposes(plain, uses), std::back_inserter(uses));
  std::vector<size_t> inputs;
  for (size_t i = 0; i < graph.inputs().size(); ++i) {
    if (std::ranges::count(uses, graph.inputs()[i].value, &Use::parameter) > 0) inputs.push_back(i);
  }
  return inputs;
}

void lay_out_weights(Graph& graph, Fusions& fusions, Layouts layouts) {
  const std::vector<Use> plain = plain_uses(graph);
  const std::vector<Use> in_panels =
      layouts == Layouts::all ? uses_for_panels(graph, plain) : std::vector<Use>();
  const std::vector<Use> transposed = uses_for_transposes(plain, in_panels);
  for (Node* node : graph.snapshot()) {
    if (node->op != "linear") continue;
    std::vector<Value*> weights = (*node)["weights"].values();
    std::vector<Value*> panels(weights.size());
    for (const Use& use : in_panels) {
      if (use.node != node) continue;
      panels[use.index] = add_before(graph, *node, "pack_panels", {{"weight", weights[use.index]}});
      graph.set(*node, "panels", panels);
      ++fusions["packed_weight"];
    }
    for (const Use& use : transposed) {
      if (use.node != node) continue;
      Value* copy = add_before(graph, *node, "pack_transposed", {{"weight", weights[use.index]}});
      weights[use.index] = add_before(graph, *node, "permute", {{"x", copy}, {"dims", Dims{1, 0}}});
      graph.set(*node, "weights", weights);
      ++fusions["transposed_weight"];
    }
  }
}

}  // namespace strop
