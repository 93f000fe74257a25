#pragma once

#include <nlohmann/json_fwd.hpp>

#include "base/function_ref.h"
#include "graph/graph.h"

namespace strop {

/// The graph as JSON; docs/file-format.md has the form. A constant too large to be written there is
/// given to `put`, which returns a name for it.
nlohmann::json to_json(const Graph& graph,
                       FunctionRef<std::string(const std::shared_ptr<const Memory>&)> put);

/// Throws on anything that is not a graph; the JSON may come from anyone, but its depth must have
/// been bounded. `get` gives the bytes that a name stands for.
Graph graph_from_json(const nlohmann::json& json,
                      FunctionRef<std::shared_ptr<const Memory>(const std::string&)> get);

/// A graph as it was captured, before lowering, with where eager keeps each tensor. Only the same
/// build reads this back.
std::string captured_to_bytes(const Graph& graph);
Graph captured_from_bytes(std::string_view bytes);

}  // namespace strop
