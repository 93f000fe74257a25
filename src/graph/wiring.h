#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "graph/graph.h"

namespace strop {

/// How a forward program and its backward program join, and what autograd makes of the results.
///
/// The forward program gives `results`, and after them whatever else is saved. The backward program
/// takes a number for each symbol, the saved values, and a tangent for each differentiable result.
/// It gives a gradient, or nothing, for each input of the forward program.
struct Wiring {
  /// A *place* counts through the forward program's inputs and then its outputs.
  static constexpr int64_t kNowhere = -1;

  struct Result {
    bool is_differentiable = false;
    bool is_returned = true;       ///< The others are new values of inputs, and bases of views.
    int64_t written = kNowhere;    ///< The input that it is copied to.
    int64_t base = kNowhere;       ///< The place of the tensor that it is a view of.
    bool is_detached = false;      ///< Gradients do not flow from that view.
    std::vector<int64_t> sources;  ///< The other results that it is computed from directly.
  };

  std::vector<Result> results;
  std::vector<int64_t> saved;   ///< Places.
  std::vector<int64_t> varied;  ///< The inputs that needed gradients when it was traced.
};

nlohmann::json to_json(const Wiring& wiring);

/// Throws unless it joins these two programs; the JSON may come from anyone.
Wiring wiring_from_json(const nlohmann::json& json, const Graph& forward, const Graph& backward);

}  // namespace strop
