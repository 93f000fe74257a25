#pragma once

#include "passes/passes.h"

namespace strop {

/// The parameters of an optimised graph that are worth a kept copy in another layout.
std::vector<size_t> inputs_to_lay_out(const Graph& graph);

enum class Layouts : uint8_t { all, without_panels };

/// Makes linear layers read such copies, except of weights that have been quantized.
void lay_out_weights(Graph& graph, Fusions& fusions, Layouts layouts = Layouts::all);

}  // namespace strop
