#include "ops/op.h"

#include <unordered_map>

#include "ops/definitions.h"

namespace strop {

const Op& op_named(std::string_view name) {
  static const auto kOps = [] {
    using namespace ops;
    std::unordered_map<std::string_view, Op> all;
    for (const auto file : {attention,     checks,
                            convolution,   convolution_gradients,
                            dropout,       elementwise,
                            feature_lists, indexing,
                            lookup,        matmul,
                            movement,      narrow,
                            normalisation, normalisation_gradients,
                            padding,       pooling,
                            recurrence,    reduction,
                            resampling,    views}) {
      for (const auto& definition : file()) all.insert(definition);
    }
    return all;
  }();
  const auto found = kOps.find(name);
  require(found != kOps.end(), "there is no such op");
  return found->second;
}

void plan_node(Planning& planning, const Node& node) {
  try {
    const Op& op = op_named(node.op);
    for (const auto& values : {node.inputs(), node.results}) {
      for (const Value* value : values)
        require(op.takes_ragged || !value->is_ragged(), "it cannot work on a ragged vector");
    }
    op.plan(planning, node);
  } catch (const Error& error) {
    throw NodeError(node.path, node.op, error.what());
  }
}

}  // namespace strop
