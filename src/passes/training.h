// Rewrites that turn a model's joint graph into a forward and a backward program.
#pragma once

#include <set>
#include <span>
#include <unordered_set>

#include "graph/wiring.h"
#include "passes/passes.h"

namespace strop {

struct Halves {
  Graph forward;
  Graph backward;
  Wiring wiring;
  Fusions fusions;
};

/// Lowers a joint graph of ATen ops and cuts it in two; neither half is optimised yet. It takes
/// the model's inputs, then a tangent for each differentiable result, then any large constants. It
/// gives the results, then a gradient or nothing for each of the model's inputs.
/// `wiring` lacks only what is saved.
Halves split(Graph joint, Wiring wiring);

/// The values, made by nodes of `forward`, that the backward program makes again and does not keep.
/// `needed` is what the backward nodes read.
std::unordered_set<const Value*> choose_recomputed(const Graph& graph,
                                                   std::span<Node* const> forward,
                                                   std::span<Value* const> needed);

/// Leaves a backward program only what follows from the tangents that are given and leads to the
/// gradients that are wanted. It still takes every input, and gives nothing for the others.
void prune_backward(Graph& graph, const std::vector<bool>& given, const std::vector<bool>& wanted);

/// Tangent i is bit i % 64.
using Tangents = uint64_t;

/// For each input of a backward program, the tangents that lead to each of the gradient ops that
/// read it, directly or through values that are made again.
std::vector<std::set<Tangents>> readers_of_inputs(const Graph& graph, size_t tangent_count);

}  // namespace strop
