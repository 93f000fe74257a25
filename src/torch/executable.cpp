#include "torch/executable.h"

#include "torch/aten_op.h"

namespace strop {
namespace {

Graph compiled(Graph graph, bool with_passes, Fusions& fusions) {
  fusions = lower(graph);
  if (with_passes) fusions.merge(optimise(graph));
  return graph;
}

}  // namespace

Executable::Executable(Graph graph, bool with_passes)
    : program_(compiled(std::move(graph), with_passes, fusions_), make_aten_op), plans_(program_) {}

Executable::Executable(Graph graph) : program_(std::move(graph), make_aten_op), plans_(program_) {}

}  // namespace strop
