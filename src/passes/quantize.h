#pragma once

#include <span>

#include "graph/graph.h"
#include "ops/native/quantization.h"
#include "passes/passes.h"

namespace strop {

/// How tuning wants one parameter to be read.
struct Quantization {
  Precision precision = Precision::full;
  /// Attention is in bfloat16 too, if the layers that give its queries, keys and values all say so.
  bool attends = false;
  /// Optional: the root mean square of each of the layer's inputs, over the calibration calls.
  std::shared_ptr<const std::vector<float>> input_rms;
  /// For a convolution in int8: see `WantedConv`.
  std::shared_ptr<const std::vector<float>> input_ranges;

  /// A precision's name, or "bf16+attention".
  static Quantization named(const std::string& name, std::vector<float> input_rms = {},
                            std::vector<float> input_ranges = {});
  bool operator==(const Quantization&) const = default;
};

/// Makes an optimised graph's linear layers, convolutions and embeddings read their weights as
/// `wanted` says for each input, where that can pay. Returns the inputs for which it did.
std::vector<size_t> quantize_weights(Graph& graph, std::span<const Quantization> wanted,
                                     Fusions& fusions);

/// The reverse.
void dequantize_weights(Graph& graph);
/// The same, for embeddings alone.
void dequantize_tables(Graph& graph);

}  // namespace strop
