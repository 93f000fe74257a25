// The rules for an op on a slice. It runs if it treats each element alone, or only reads the slice
// as the vector that it is. What it would take for the whole parameter is completed, or refused.
#include <ATen/core/Reduction.h>

#include <algorithm>

#include "distributed/slices/formula.h"

namespace strop::distributed {
namespace {

using Kind = Mark::Kind;

Kind kind_of(const Operand& operand) {
  const Mark* mark = mark_of(operand.tensor);
  return mark == nullptr ? Kind::none : mark->kind;
}

bool is_elements(const Operand& operand) {
  return kind_of(operand) == Kind::slice || kind_of(operand) == Kind::flat;
}

bool is_trained(const at::Tensor& tensor) {
  return tensor.requires_grad() && c10::GradMode::is_enabled();
}

/// As opposed to a loss or an activation.
bool is_coefficient(const at::Tensor& tensor) { return tensor.numel() == 1 && !is_trained(tensor); }

/// Judges one op, or one place in the lists of a foreach op.
class Judgement {
 public:
  Judgement(const c10::OperatorHandle& op, const OpFacts& facts, torch::jit::Stack& arguments,
            std::vector<Operand*> operands)
      : op_(op), facts_(facts), arguments_(arguments), operands_(std::move(operands)) {
    const Operand* lead = find(is_elements);
    if (lead == nullptr) lead = find([](const Operand& x) { return kind_of(x) == Kind::local; });
    if (lead == nullptr) return;
    result_ = *mark_of(lead->tensor);
    sizes_ = lead->tensor.sizes().vec();
    if (facts.kind == OpKind::random) refuse("would draw its numbers for a slice");
    if (facts.kind == OpKind::maker || facts.kind == OpKind::random_maker) {
      if (result_.kind == Kind::local) result_.kind = Kind::none;
    } else if (result_.kind == Kind::local) {
      judge_locals();
    } else if (facts.kind == OpKind::pointwise || facts.kind == OpKind::comparison) {
      judge_pointwise(*lead);
    } else {
      judge_other();
    }
  }

  /// Marks a result of the op, or gives another to take its place.
  at::Tensor finish(const at::Tensor& result, const torch::jit::Stack& arguments) {
    if (const Operand* same = find([&](const Operand& x) { return x.tensor.is_same(result); }))
      return finish_in_place(*same);
    if (result_.kind == Kind::none || (facts_.kind == OpKind::maker && !has_own_size(result))) {
      clear_mark(result);
      return result;
    }
    if (facts_.kind == OpKind::reshape && result_.kind != Kind::local) {
      if (result_.kind == Kind::slice && result.dim() > 1 && result.sizes() != sizes_)
        refuse("would reshape a slice");
      if (result.dim() <= 1) result_.kind = Kind::flat;
    }
    at::Tensor given = result;
    if (reduces_ && !facts_.is_foreach) {
      result_.formula = formula_of_reduction(op_, arguments, result);
      if (result_.formula) given = result.clone();
    }
    mark(given);
    return given;
  }

  const Mark& result() const { return result_; }
  const Dims& sizes() const { return sizes_; }

 private:
  template <class Test>
  Operand* find(Test test) const {
    const auto found = std::ranges::find_if(operands_, [&](Operand* x) { return test(*x); });
    return found == operands_.end() ? nullptr : *found;
  }

  [[noreturn]] void refuse(const std::string& fault) const {
    fail(op_.schema().name(), " ", fault, ": ", advice_on(*result_.origin));
  }

  bool has_own_size(const at::Tensor& made) const {
    return facts_.name.ends_with("_like") ||
           (facts_.name == "new_empty" && made.dim() == 2 && made.size(0) == 1 &&
            sizes_.size() > 1 && made.size(1) == sizes_.back());
  }

  void complete(Operand& operand) {
    if (!mark_of(operand.tensor)->formula)
      refuse("would take what was computed from a slice for the whole parameter's");
    const at::Tensor whole = whole_value(operand.tensor, result_.kind != Kind::local);
    if (!operand.is_written) return operand.replace(arguments_, whole);
    mark_of(operand.tensor)->kind = Kind::none;
    if (!operand.tensor.is_view()) operand.tensor.detach_();
    operand.tensor.copy_(whole);
  }

  void judge_pointwise(const Operand& lead) {
    if (facts_.name == "equal" || facts_.name == "allclose") return;
    for (Operand* operand : operands_) {
      const at::Tensor& x = operand->tensor;
      const Mark* mark = mark_of(x);
      if (is_elements(*operand)) {
        const bool is_shifted = mark->kind == Kind::slice && result_.kind == Kind::slice &&
                                x.numel() > 0 && mark->origin->begin != result_.origin->begin;
        if (is_shifted || x.numel() != lead.tensor.numel())
          refuse(str("would pair a slice with another part of '", mark->origin->name, "'"));
      } else if (mark != nullptr && (mark->formula || x.sizes() != sizes_)) {
        complete(*operand);
      } else if (x.sizes() != sizes_ && (operand->is_written || !is_coefficient(x))) {
        if (!lead.is_written || result_.kind != Kind::slice || x.sizes() != result_.origin->sizes)
          refuse(strop::str("would combine a slice with a tensor of the shape ", x.sizes()));
        operand->replace(
            arguments_, x.reshape(-1).narrow(0, result_.origin->begin, sizes_.back()).view(sizes_));
      }
    }
  }

  bool reduces_all() const {
    const c10::IValue dims = argument_named(op_, arguments_, "dim");
    const size_t count = dims.isList() ? dims.toListRef().size() : dims.isInt() ? 1 : 0;
    return count == 0 || count == sizes_.size();
  }

  /// Whether all that says which elements are meant is a mask that is sliced too.
  bool masks_alike() const {
    return facts_.kind == OpKind::masking && find([&](const Operand& x) {
                                               return x.argument == 1   ? !is_elements(x)
                                                      : x.argument == 2 ? x.tensor.numel() != 1
                                                                        : !is_elements(x);
                                             }) == nullptr;
  }

  bool is_whole_range() const {
    const c10::IValue start = argument_named(op_, arguments_, "start");
    const c10::IValue end = argument_named(op_, arguments_, "end");
    return facts_.name == "slice" && (start.isNone() || start.toInt() == 0) &&
           (end.isNone() || end.toInt() >= result_.whole_count) &&
           argument_named(op_, arguments_, "step").toInt() == 1;
  }

  void judge_other() {
    if (is_whole_range()) return;
    const bool has_others = find([](const Operand& x) { return !is_elements(x); }) != nullptr;
    if (facts_.kind == OpKind::reshape && !has_others &&
        (operands_.size() == 1 || result_.kind == Kind::flat ||
         facts_.name == "flatten_dense_tensors")) {
      result_.whole_count = 0;
      for (Operand* each : operands_) result_.whole_count += mark_of(each->tensor)->whole_count;
      return;
    }
    reduces_ = facts_.kind == OpKind::reduction && reduces_all() && is_elements(*operands_[0]);
    if (!reduces_ && !masks_alike()) {
      if (find([](const Operand& x) { return kind_of(x) == Kind::slice; }) != nullptr)
        refuse("would take a slice for the whole tensor");
      if (find([](const Operand& x) { return x.is_written && is_elements(x); }) != nullptr)
        refuse("would write to a slice by position");
    }
    result_.kind = Kind::local;
    result_.formula = nullptr;
    is_part_ = !reduces_;
  }

  /// Whether this ordinary operand makes the op a use of the others, and not a way of reading them.
  bool is_use(const Operand& x) const {
    if (kind_of(x) != Kind::none || facts_.kind == OpKind::comparison || facts_.name == "copy")
      return false;
    if (!result_.formula && x.tensor.dim() > 0 && x.tensor.sizes() == sizes_) return false;
    if (!is_coefficient(x.tensor)) return x.tensor.is_floating_point();
    // A total starts from zero, and a loss without gradients does not.
    return facts_.name == "add" && !x.tensor.unsafeGetTensorImpl()->is_wrapped_number() &&
           x.tensor.is_nonzero();
  }

  void judge_locals() {
    if (find([](const Operand& x) {
          return x.is_written && kind_of(x) == Kind::local && mark_of(x.tensor)->is_part;
        }) != nullptr)
      refuse("would write to a slice by position");
    is_part_ = result_.is_part;
    if (facts_.name == "copy") {
      const Mark* source = mark_of(operands_.back()->tensor);
      result_ = source != nullptr ? *source : Mark();
    } else if (find([&](const Operand& x) { return is_use(x); }) != nullptr) {
      for (Operand* operand : operands_) {
        if (kind_of(*operand) == Kind::local) complete(*operand);
      }
      result_ = {};
    } else {
      std::vector<Operand> copies;
      copies.reserve(operands_.size());
      for (const Operand* operand : operands_) copies.push_back(*operand);
      result_.formula = facts_.is_foreach ? nullptr : formula_of_op(op_, arguments_, copies);
    }
  }

  at::Tensor finish_in_place(const Operand& operand) {
    const at::Tensor& tensor = operand.tensor;
    if (!operand.is_written) {
      if (facts_.kind != OpKind::reshape || kind_of(operand) != Kind::slice || tensor.dim() > 1)
        return tensor;
      at::Tensor flat = tensor.view(-1);
      result_.kind = Kind::flat;
      mark(flat);
      return flat;
    }
    // An ordinary tensor that a slice is copied into is the user's to look after.
    const bool is_total = kind_of(operand) == Kind::none && result_.kind == Kind::local &&
                          facts_.name != "copy" && tensor.numel() == 1 && !tensor.is_view();
    if (is_total || kind_of(operand) == Kind::local) mark(tensor, true);
    return tensor;
  }

  void mark(const at::Tensor& tensor, bool is_in_place = false) {
    result_.is_part = is_part_ && !is_in_place && tensor.is_alias_of(operands_[0]->tensor);
    if (Mark* old = mark_of(tensor); old != nullptr && is_in_place) {
      *old = result_;
    } else {
      set_mark(tensor, result_);
    }
    if (result_.kind != Kind::local || !is_trained(tensor) ||
        (result_.formula && result_.formula->is_separable))
      return;
    tensor.register_hook([origin = result_.origin](const at::Tensor& gradient) {
      require(!gradient.defined(),
              "backward() has reached what was computed from a slice alone: ", advice_on(*origin));
    });
  }

  const c10::OperatorHandle& op_;
  const OpFacts& facts_;
  torch::jit::Stack& arguments_;
  std::vector<Operand*> operands_;
  Mark result_;
  Dims sizes_;  // Of the operand that `result_` began as.
  bool reduces_ = false;
  bool is_part_ = false;
};

/// Draws what one process would, and keeps this rank's part.
void draw_for_whole(const c10::OperatorHandle& op, torch::jit::Stack& stack, const Mark& mark,
                    const Dims& sizes) {
  stack[0] = stack[0].toTensor().new_empty(mark.origin->sizes);
  run_op(op, stack);
  const at::Tensor drawn = stack[0].toTensor().view(-1);
  stack[0] = drawn.narrow(0, mark.origin->begin, sizes.back()).view(sizes).clone();
}

void run_judged(const c10::OperatorHandle& op, torch::jit::Stack& stack, const Judgement& first) {
  const Mark& mark = first.result();
  if (facts_of(op).kind == OpKind::random_maker && mark.kind == Kind::slice)
    return draw_for_whole(op, stack, mark, first.sizes());
  try {
    run_op(op, stack);
  } catch (c10::Error& error) {
    if (!mark.origin) throw;
    fail(error.what_without_backtrace(), "; ", advice_on(*mark.origin));
  }
}

void judge_and_run(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const OpFacts& facts = facts_of(op);
  std::vector<Operand> operands = operands_in(op, stack);
  if (facts.kind == OpKind::collective) {
    for (const Operand& operand : operands) {
      if (kind_of(operand) == Kind::local) mark_of(operand.tensor)->kind = Kind::none;
    }
  }
  if (facts.kind == OpKind::collective || facts.kind == OpKind::neutral || operands.empty())
    return run_op(op, stack);
  if (facts.reads_first_only) operands.resize(1);

  std::vector<std::vector<Operand*>> places(1);
  for (Operand& operand : operands) {
    const size_t place = facts.is_foreach ? std::max(operand.position, 0) : 0;
    places.resize(std::max(places.size(), place + 1));
    const bool is_for_all = facts.is_foreach && operand.position == Operand::kAlone;
    for (size_t i = place; i < (is_for_all ? places.size() : place + 1); ++i)
      places[i].push_back(&operand);
  }
  std::vector<Judgement> judgements;
  judgements.reserve(places.size());
  for (auto& place : places) judgements.emplace_back(op, facts, stack, std::move(place));

  const torch::jit::Stack arguments = stack;
  run_judged(op, stack, judgements[0]);
  size_t next = 0;
  for (c10::IValue& result : stack) {
    if (result.isTensor() && result.toTensor().defined()) {
      result = judgements[0].finish(result.toTensor(), arguments);
    } else if (result.isTensorList()) {
      for (const at::Tensor& each : result.toTensorVector())
        judgements.at(facts.is_foreach ? next++ : 0).finish(each, arguments);
    }
  }
}

}  // namespace

void guard_op(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  // An interpreter's stack has other things below the arguments.
  const size_t count = op.schema().arguments().size();
  torch::jit::Stack own = torch::jit::pop(stack, count);
  int64_t reduction = at::Reduction::None;
  if (facts_of(op).kind == OpKind::pointwise) {  // A loss is such an op, and then a sum or a mean.
    if (const auto index = op.schema().argumentIndexWithName("reduction"))
      reduction = std::exchange(own[*index], reduction).toInt();
  }
  judge_and_run(op, own);
  if (reduction != at::Reduction::None) {
    const c10::impl::ForceDispatchKeyGuard restoring;
    set_guarding(true);
    own[0] = reduction == at::Reduction::Sum ? own[0].toTensor().sum() : own[0].toTensor().mean();
  }
  stack.insert(stack.end(), own.begin(), own.end());
}

}  // namespace strop::distributed
