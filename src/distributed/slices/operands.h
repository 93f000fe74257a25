// What the guard of slices needs to know of an op and of its arguments.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "distributed/slices/marks.h"

namespace strop::distributed {

enum class OpKind : uint8_t {
  neutral,       ///< It reads no values, or is a step of an optimizer or a scaler.
  collective,    ///< Of torch.distributed.
  pointwise,     ///< Copies and casts too.
  comparison,    ///< A pointwise op that is only ever a way of looking.
  maker,         ///< As `zeros_like`.
  random_maker,  ///< As `randn_like`.
  random,
  reshape,
  reduction,
  masking,  ///< As `x[mask]`.
  other,
};

struct OpFacts {
  std::string name;  ///< Without `_foreach_`, or the underscore of an op in place.
  OpKind kind = OpKind::other;
  bool is_foreach = false;
  bool reads_first_only = false;  ///< As `x.type_as(y)`.
};

const OpFacts& facts_of(const c10::OperatorHandle& op);

/// A tensor among the arguments.
struct Operand {
  static constexpr int kAlone = -1;

  /// Also on the stack.
  void replace(torch::jit::Stack& arguments, const at::Tensor& other);

  at::Tensor tensor;
  int argument;
  int position;  ///< In a list.
  bool is_written;
};

std::vector<Operand> operands_in(const c10::OperatorHandle& op, const torch::jit::Stack& arguments);
/// None if the op has no such argument.
c10::IValue argument_named(const c10::OperatorHandle& op, const torch::jit::Stack& arguments,
                           std::string_view name);

}  // namespace strop::distributed
