#include "distributed/slices/operands.h"

#include <mutex>
#include <unordered_map>

namespace strop::distributed {
namespace {

bool is_among(const std::string& name, std::string_view words) {
  return str(" ", words, " ").find(str(" ", name, " ")) != std::string::npos;
}

/// Torch tags only some of an op's overloads.
bool has_pointwise_overload(const std::string& name) {
  for (const char* overload : {"", "Tensor", "Scalar", "self", "Tensor_Tensor"}) {
    const auto found = c10::Dispatcher::singleton().findSchema({"aten::" + name, overload});
    if (found && found->hasTag(at::Tag::pointwise)) return true;
  }
  return false;
}

OpKind kind_of_op(const c10::OperatorHandle& op, const std::string& name) {
  if (op.schema().name().find("c10d") != std::string::npos) return OpKind::collective;
  if (name.starts_with("_fused_") || name.starts_with("_amp_") ||
      is_among(name,
               "set resize record_stream is_set_to is_same_size result_type "
               "_has_compatible_shallow_copy_type"))
    return OpKind::neutral;
  if (is_among(name, "rand_like randn_like randint_like")) return OpKind::random_maker;
  if (name.ends_with("_like") || name.starts_with("new_")) return OpKind::maker;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) return OpKind::random;
  if (is_among(name, "eq ne lt le gt ge isclose allclose equal")) return OpKind::comparison;
  if (is_among(name,
               "view reshape view_as reshape_as flatten ravel squeeze cat concat "
               "flatten_dense_tensors"))
    return OpKind::reshape;
  if (is_among(name, "index index_put masked_select")) return OpKind::masking;
  if (op.hasTag(at::Tag::pointwise)) return OpKind::pointwise;
  if (is_among(name,
               "sum nansum mean nanmean norm linalg_norm linalg_vector_norm frobenius_norm "
               "powsum max min amax amin aminmax std var std_mean var_mean median quantile "
               "prod any all count_nonzero histc histogram item _local_scalar_dense "
               "is_nonzero"))
    return OpKind::reduction;
  const bool is_untagged = is_among(
      name,
      "mse_loss l1_loss smooth_l1_loss huber_loss broadcast_tensors alias "
      "copy fill zero clone detach contiguous to _to_copy type_as pin_memory _pin_memory is_pinned "
      "resolve_conj resolve_neg conj real imag isfinite isreal where masked_fill absolute negative "
      "multiply divide subtract floor_divide true_divide __and__ __or__ __iand__ __ior__");
  return is_untagged || has_pointwise_overload(name) ? OpKind::pointwise : OpKind::other;
}

}  // namespace

const OpFacts& facts_of(const c10::OperatorHandle& op) {
  static std::mutex mutex;
  static auto& known = *new std::unordered_map<c10::OperatorName, OpFacts>();
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] = known.try_emplace(op.operator_name());
  OpFacts& facts = entry->second;
  if (!is_new) return facts;
  constexpr std::string_view kForeach = "_foreach_";
  facts.name = op.schema().name().substr(op.schema().name().rfind(':') + 1);
  facts.is_foreach = facts.name.starts_with(kForeach);
  if (facts.is_foreach) facts.name.erase(0, kForeach.size());
  if (facts.name.ends_with('_') && !facts.name.ends_with("__")) facts.name.pop_back();
  facts.kind = kind_of_op(op, facts.name);
  facts.reads_first_only = is_among(facts.name, "to type_as view_as reshape_as");
  return facts;
}

void Operand::replace(torch::jit::Stack& arguments, const at::Tensor& other) {
  tensor = other;
  c10::IValue& value = arguments[argument];
  if (position == kAlone) {
    value = other;
    return;
  }
  const auto list = value.toList().copy();
  list.set(position, other);
  value = list;
}

std::vector<Operand> operands_in(const c10::OperatorHandle& op,
                                 const torch::jit::Stack& arguments) {
  std::vector<Operand> operands;
  for (int i = 0; i < std::ssize(arguments); ++i) {
    const c10::AliasInfo* alias = op.schema().arguments()[i].alias_info();
    const auto add = [&](const c10::IValue& value, int position) {
      if (value.isTensor() && value.toTensor().defined())
        operands.push_back({value.toTensor(), i, position, alias != nullptr && alias->isWrite()});
    };
    add(arguments[i], Operand::kAlone);
    if (!arguments[i].isList()) continue;
    int position = 0;
    for (const c10::IValue& item : arguments[i].toListRef()) add(item, position++);
  }
  return operands;
}

c10::IValue argument_named(const c10::OperatorHandle& op, const torch::jit::Stack& arguments,
                           std::string_view name) {
  const auto index = op.schema().argumentIndexWithName(name);
  return index ? arguments[*index] : c10::IValue();
}

}  // namespace strop::distributed
