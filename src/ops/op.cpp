#include "ops/op.h"

#include <algorithm>
#include <unordered_map>

#include "op_files.h"

namespace strop {

const std::vector<Op>& all_ops() {
  static const std::vector<Op> kOps = [] {
    std::vector<Op> all;
    for (const auto file : ops::kFiles) std::ranges::move(file(), std::back_inserter(all));
    return all;
  }();
  return kOps;
}

const Op& op_named(std::string_view name) {
  static const auto kByName = [] {
    std::unordered_map<std::string_view, const Op*> by_name;
    for (const Op& op : all_ops()) by_name[op.schema.name] = &op;
    return by_name;
  }();
  const auto found = kByName.find(name);
  require(found != kByName.end(), "there is no such op");
  return *found->second;
}

const Op& op_of(const Node& node) {
  static const Op kNone;
  return node.is_foreign() || node.op == "output" ? kNone : op_named(node.op);
}

std::vector<Value*> inputs_read(const Node& node) {
  std::vector<Value*> inputs = node.inputs();
  const Op& op = op_of(node);
  if (op.read_for_sizes == nullptr) return inputs;
  for (const Argument* operand : op.read_for_sizes(node))
    inputs.erase(std::ranges::find(inputs, operand->value()));
  return inputs;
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
