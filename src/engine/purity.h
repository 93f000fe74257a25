#pragma once

#include "graph/graph.h"

namespace strop::engine {

/// Throws unless a file may name this foreign op. ATen also has ops that read files, print, and
/// trust their arguments to stay in bounds, and a file may come from anyone.
void require_pure(const Node& node);

}  // namespace strop::engine
