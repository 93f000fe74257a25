#include "distributed/slices/formula.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <map>

#include "distributed/internals.h"

namespace strop::distributed {
namespace {

using Values = std::map<const Formula*, at::Tensor>;

/// None for a norm of matrices, or one whose order is not finite and at least 1.
std::optional<double> order_of(const c10::OperatorHandle& op, const torch::jit::Stack& arguments) {
  const std::string& name = facts_of(op).name;
  const c10::IValue given = argument_named(op, arguments, name == "norm" ? "p" : "ord");
  if (given.isNone() || (given.isString() && given.toStringRef() == "fro")) return 2;
  if (given.isString() || (name == "linalg_norm" && arguments[0].toTensor().dim() > 1)) return {};
  const double order = given.toScalar().toDouble();
  return order >= 1 && std::isfinite(order) ? std::optional(order) : std::nullopt;
}

bool is_linear(const std::string& name, const std::vector<Formula::Input>& inputs) {
  if (name == "mul") return inputs.size() == 1;
  if (name == "div") return inputs.size() == 1 && inputs[0].place.argument == 0;
  return std::ranges::count(std::to_array<std::string_view>({"add", "sub", "rsub", "neg", "sum",
                                                             "mean", "stack", "cat", "to", "clone",
                                                             "view", "reshape", "unsqueeze"}),
                            name) > 0;
}

void list_reductions(const Formula& formula, Values& seen, std::vector<const Formula*>& found) {
  if (!seen.try_emplace(&formula).second) return;
  if (!formula.op) found.push_back(&formula);
  for (const Formula::Input& input : formula.inputs) list_reductions(*input.formula, seen, found);
}

/// What the elements that this rank lacks add to each sum, or to each norm's power.
at::Tensor others_terms(Group& group, const std::string& what,
                        const std::vector<const Formula*>& reductions) {
  const Unobserved unobserved;
  const at::Tensor own = at::zeros({std::ssize(reductions)}, at::dtype(at::kDouble));
  auto* next = own.mutable_data_ptr<double>();
  for (const Formula* each : reductions)
    *next++ = std::pow(each->own.item<double>(), each->order.value_or(1));
  const at::Tensor all = group.all_gather(what, own);
  at::Tensor terms = own.zero_();
  for (const int peer : group.shard_peers()) terms.add_(all[peer]);
  return terms;
}

at::Tensor completed(const Formula& reduction, const at::Tensor& others) {
  const at::Tensor& own = reduction.own;
  if (!reduction.order) {
    const at::Tensor sum = own.add(others.to(own.options()));
    return reduction.divisor == 1 ? sum : sum.div(reduction.divisor);
  }
  const at::Tensor rest = others.pow(1 / *reduction.order).to(own.options());
  return at::linalg_vector_norm(at::stack({own, rest.expand_as(own)}), *reduction.order, 0);
}

at::Tensor value_of(const Formula& formula, Values& values) {
  at::Tensor& value = values[&formula];
  if (value.defined() || !formula.op) return value;
  torch::jit::Stack stack = formula.arguments;
  for (Formula::Input input : formula.inputs) {
    const at::Tensor whole = value_of(*input.formula, values);
    input.place.replace(stack, input.requires_grad ? whole : whole.detach());
  }
  if (formula.writes_first) stack[0] = stack[0].toTensor().clone();
  run_op(*formula.op, stack);
  return value = stack[0].toTensor();
}

}  // namespace

std::shared_ptr<const Formula> formula_of_reduction(const c10::OperatorHandle& op,
                                                    const torch::jit::Stack& arguments,
                                                    const at::Tensor& result) {
  const std::string& name = facts_of(op).name;
  const at::Tensor& slice = arguments[0].toTensor();
  if (result.is_complex() || result.numel() != 1) return nullptr;
  auto formula = std::make_shared<Formula>();
  formula->own = result;
  if (name == "mean") {  // That of an empty slice is not a number.
    formula->own = slice.sum(result.scalar_type()).view(result.sizes());
    formula->divisor = static_cast<double>(mark_of(slice)->whole_count);
  } else if (name.ends_with("norm")) {
    formula->order = order_of(op, arguments);
    if (!formula->order) return nullptr;
  } else if (name != "sum" && name != "count_nonzero") {
    return nullptr;
  }
  formula->is_separable = name == "sum" || formula->order == 1;
  return formula;
}

std::shared_ptr<const Formula> formula_of_op(const c10::OperatorHandle& op,
                                             const torch::jit::Stack& arguments,
                                             std::vector<Operand> operands) {
  constexpr int kDeepest = 4096;  // A running total would grow for ever.
  const auto& returns = op.schema().returns();
  if (returns.size() != 1 || returns[0].type()->kind() != c10::TypeKind::TensorType) return nullptr;
  auto formula = std::make_shared<Formula>();
  formula->op = op;
  formula->arguments = arguments;
  formula->is_separable = true;
  for (Operand& operand : operands) {
    const at::Tensor tensor = operand.tensor;
    if (operand.is_written && operand.argument > 0) return nullptr;
    formula->writes_first = formula->writes_first || operand.is_written;
    const Mark* mark = mark_of(tensor);
    if (mark == nullptr) {
      if (!tensor.unsafeGetTensorImpl()->is_wrapped_number())
        operand.replace(formula->arguments, tensor.clone());
      continue;
    }
    if (!mark->formula || mark->formula->depth >= kDeepest) return nullptr;
    operand.replace(formula->arguments, {});
    formula->inputs.push_back(
        {operand, mark->formula, tensor.requires_grad() && c10::GradMode::is_enabled()});
    formula->depth = std::max(formula->depth, mark->formula->depth + 1);
    formula->is_separable = formula->is_separable && mark->formula->is_separable;
  }
  formula->is_separable = formula->is_separable && is_linear(facts_of(op).name, formula->inputs);
  return formula;
}

at::Tensor whole_value(const at::Tensor& tensor, bool is_for_slices) {
  const Mark& mark = *mark_of(tensor);
  const std::shared_ptr<Group> group = mark.origin->group.lock();
  require(group != nullptr, "the sharded model with '", mark.origin->name, "' no longer exists");
  const std::string what =
      str("a use, outside strop.gathered, of a sum or a norm of '", mark.origin->name, "'");
  Values values;
  std::vector<const Formula*> reductions;
  list_reductions(*mark.formula, values, reductions);
  const at::Tensor others = others_terms(*group, what, reductions);
  std::vector<at::Tensor> wholes;
  wholes.reserve(reductions.size());
  for (int i = 0; i < std::ssize(reductions); ++i)
    wholes.push_back(completed(*reductions[i], others[i]).to(at::kDouble).view(1));
  const at::Tensor joined = at::cat(wholes);
  // Every rank's loss depends on these, and only this rank has its slices. Ranks' losses are
  // averaged, while what comes through different slices adds up.
  if (joined.requires_grad()) {
    const int parts = is_for_slices ? group->shards() : 1;
    joined.register_hook([group, what, parts](const at::Tensor& gradient) {
      if (!gradient.defined()) return gradient;
      return group->all_gather("backward() for " + what, gradient).mean(0).mul(parts);
    });
  }
  for (int i = 0; i < std::ssize(reductions); ++i) {
    const at::Tensor& own = reductions[i]->own;
    values[reductions[i]] = joined[i].to(own.scalar_type()).view(own.sizes());
  }
  const at::Tensor whole = value_of(*mark.formula, values);
  return tensor.requires_grad() ? whole : whole.detach();
}

}  // namespace strop::distributed
