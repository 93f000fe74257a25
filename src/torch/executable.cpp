#include "torch/executable.h"

#include "torch/aten_op.h"

namespace strop {
namespace {

Graph compiled(Graph graph, bool with_passes, Fusions& fusions) {
  fusions = lower(graph);
  if (with_passes) fusions.merge(optimise(graph));
  return graph;
}

Graph narrowed_copy(const Graph& original, std::span<const Precision> precisions,
                    std::vector<size_t>& narrowed) {
  Graph graph = original.clone();
  narrowed = narrow_weights(graph, precisions);
  return graph;
}

}  // namespace

Executable::Executable(Graph graph, bool with_passes)
    : program_(compiled(std::move(graph), with_passes, fusions_), make_aten_op), plans_(program_) {}

Executable::Executable(Graph graph, Fusions fusions)
    : fusions_(std::move(fusions)), program_(std::move(graph), make_aten_op), plans_(program_) {}

Executable::Executable(const Executable& original, std::span<const Precision> precisions)
    : fusions_(original.fusions_),
      program_(narrowed_copy(original.program().graph(), precisions, narrowed_), make_aten_op),
      plans_(program_) {
  for (const size_t input : narrowed_) ++fusions_[str(name_of(precisions[input]), "_weight")];
}

}  // namespace strop
