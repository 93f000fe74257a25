#pragma once

#include "graph/graph.h"

namespace strop {

/// Throws, naming the first bad node, unless every value is defined before its uses, the lists of
/// uses are right, and no native op depends on what it cannot know. Each op checks its
/// own shapes when it is planned, with the real sizes.
void verify(const Graph& graph);

}  // namespace strop
