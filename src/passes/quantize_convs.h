#pragma once

#include <span>
#include <vector>

#include "graph/graph.h"
#include "passes/passes.h"

namespace strop {

/// A convolution that tuning wants in int8.
struct WantedConv {
  Node* node;
  /// Over the calibration calls: the lowest number in each channel of its image, then the highest.
  std::span<const float> ranges;

  bool is_possible() const;
};

/// The convolutions are in the graph's order, and all possible.
void quantize_convs(Graph& graph, std::span<const WantedConv> convs, Fusions& fusions);

/// The reverse, for one node.
void dequantize_conv(Graph& graph, Node& conv);

}  // namespace strop
