#pragma once

#include <span>

#include "graph/graph.h"
#include "ops/narrow.h"

namespace strop {

/// Makes an optimised graph's linear layers and embeddings read their weights in the precision that
/// `wanted` gives for each input, where that can pay. Returns the inputs for which it did.
std::vector<size_t> narrow_weights(Graph& graph, std::span<const Precision> wanted);

/// The reverse.
void widen_weights(Graph& graph);

}  // namespace strop
