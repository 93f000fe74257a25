// `weight.norm()` is the slice's, and involves no other rank. But it remembers how it was made, so
// that `loss + weight.norm()` can take the whole parameter's, for which only numbers travel.
#pragma once

#include "distributed/slices/operands.h"

namespace strop::distributed {

/// A sum or a norm over a slice, or else an op on the values of other formulas.
struct Formula {
  struct Input {
    Operand place;
    std::shared_ptr<const Formula> formula;
    bool requires_grad;
  };

  // The first kind.
  at::Tensor own;               ///< Its value on this rank.
  std::optional<double> order;  ///< Of a norm.
  double divisor = 1;

  // The second.
  std::optional<c10::OperatorHandle> op;
  torch::jit::Stack arguments;
  std::vector<Input> inputs;
  bool writes_first = false;
  int depth = 0;

  /// Whether the whole value is a constant plus a term for each rank. Then the gradient of this
  /// rank's value is the right one.
  bool is_separable = false;
};

/// For a reduction of all of a slice or a flat. Null unless it is a sum, a mean or a norm.
std::shared_ptr<const Formula> formula_of_reduction(const c10::OperatorHandle& op,
                                                    const torch::jit::Stack& arguments,
                                                    const at::Tensor& result);
/// For an op that is about to run. Null unless all its marked operands have formulas.
std::shared_ptr<const Formula> formula_of_op(const c10::OperatorHandle& op,
                                             const torch::jit::Stack& arguments,
                                             std::vector<Operand> operands);
/// What one process would have for this tensor, which has a formula. Every rank must call this.
/// It `is_for_slices` if it is to be combined with them, and not with a loss or an activation.
at::Tensor whole_value(const at::Tensor& tensor, bool is_for_slices);

}  // namespace strop::distributed
