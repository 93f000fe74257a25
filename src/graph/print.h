#pragma once

#include <string>

#include "graph/graph.h"

namespace strop {

/// "float32[s0, 384]"
std::string describe(const Type& type);

/// The op, its arguments and its result types. Nodes that compute the same print the same.
std::string describe_call(const Node& node);

/// One line for each input and node.
std::string describe(const Graph& graph);

}  // namespace strop
