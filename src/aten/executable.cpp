#include "aten/executable.h"

#include "aten/aten_op.h"

namespace strop {

Graph Executable::compiled(Graph graph, bool with_passes) {
  fusions_ = lower(graph);
  if (!with_passes) return graph;
  const auto attends = [](const Node& node) {
    return node.op == "attention" || node.op == "softmax";
  };
  if (std::ranges::any_of(graph.nodes(), attends)) lowered_ = graph.clone();
  fusions_.merge(optimise(graph));
  return graph;
}

Graph Executable::varied(const Executable& original, const Variation& variation) {
  const bool starts_over = variation.zeroes_padding && original.lowered_;
  Graph graph = starts_over ? original.lowered_->clone() : original.program().graph().clone();
  if (starts_over) fusions_ = optimise(graph, Purpose::inference, true);
  fusions_.merge(Fusions(original.fusions_));
  quantized_ = quantize_weights(graph, variation.precisions, fusions_);
  if (variation.reads_tables_in_place) dequantize_tables(graph);
  if (variation.layouts) lay_out_weights(graph, fusions_, *variation.layouts);
  return graph;
}

std::vector<size_t> Executable::find_tables() const {
  std::vector<size_t> inputs;
  for (const Program::Derived& derived : program_.derived()) {
    if (derived.value->producer->op == "pack_table")
      inputs.insert(inputs.end(), derived.sources.begin(), derived.sources.end());
  }
  return inputs;
}

Executable::Executable(Graph graph, bool with_passes)
    : program_(compiled(std::move(graph), with_passes), make_aten_op), plans_(program_) {}

Executable::Executable(Graph graph, Fusions fusions)
    : fusions_(std::move(fusions)), program_(std::move(graph), make_aten_op), plans_(program_) {}

Executable::Executable(const Executable& original, const Variation& variation)
    : program_(varied(original, variation), make_aten_op), plans_(program_) {}

}  // namespace strop
