#include "aten/invocation.h"

#include <c10/core/GradMode.h>

#include <map>

#include "aten/fingerprint.h"
#include "aten/internals.h"
#include "aten/torch_pool.h"
#include "runtime/run.h"

namespace strop {
namespace {

/// Older safetensors files put their tensors at odd addresses. Kernels load vectors from anywhere,
/// as torch's do, so large weights are not worth an aligned copy. Programs with gradients take
/// them as ordinary inputs.
bool is_read_in_place(const at::Tensor& tensor) {
  return (reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) & (tensor.itemsize() - 1)) == 0 ||
         (tensor.is_floating_point() && tensor.storage().nbytes() >= kLeastLeftInFile);
}

c10::IValue to_ivalue(const Argument& argument, std::span<const Number> symbols) {
  if (argument.none()) return {};
  if (const auto* flag = argument.get<bool>()) return *flag;
  if (const auto* real = argument.get<double>()) return *real;
  const Number number = argument.expr().evaluate(symbols);
  return std::holds_alternative<double>(number) ? c10::IValue(as_real(number))
                                                : c10::IValue(as_integer(number));
}

}  // namespace

void Invocation::start(const std::shared_ptr<const Executable>& executable) {
  executable_ = executable;
  memory_.resize(executable->program().graph().inputs().size());
}

const Input& Invocation::next_input() const {
  const auto& inputs = executable_->program().graph().inputs();
  require(actuals_.size() < inputs.size(), "found more than ", inputs.size(), " inputs");
  return inputs[actuals_.size()];
}

void Invocation::add(const at::Tensor& given) {
  const Input& input = next_input();
  const auto buffer = static_cast<int>(actuals_.size());
  require(input.value != nullptr, "input '", input.name, "' is a tensor, expected a number");
  if (input.value->is_opaque() && !input.value->is_ragged()) {
    // Another thread may assign its `data`, and a saved view of it must be none of autograd's.
    memory_.hold_opaque(buffer, given.has_storage() ? at::Tensor(given.tensor_data()) : given);
    return skip();
  }
  const auto dtype = from_torch(given.scalar_type());
  if (!dtype || !is_plain_cpu_tensor(given))
    fail("input '", input.name, "' is not a plain CPU tensor");
  const at::Tensor* tensor = &given;
  if (!is_read_in_place(given)) {
    if (input.is_parameter) own_mapped_memory(given);
    if (!is_read_in_place(given)) tensor = &aligned_.emplace_back(given.detach().clone());
  }
  actuals_.push_back({.data = memory_.hold_memory(buffer, *tensor),
                      .dtype = *dtype,
                      .sizes = tensor->sizes(),
                      .strides = tensor->strides()});
  tensors_.push_back(&given);
}

void Invocation::add(Number number) {
  require(next_input().value == nullptr, "input '", next_input().name,
          "' is a number, expected a tensor");
  actuals_.push_back({.number = number});
  tensors_.push_back(nullptr);
}

void Invocation::skip() {
  actuals_.emplace_back();
  tensors_.push_back(nullptr);
}

void Invocation::prepare(std::shared_ptr<Profile> profile) {
  plan_ = executable_->plans().plan_for(actuals_);
  memory_.resize(plan_->buffer_count);
  profile_ = std::move(profile);
}

void Invocation::prepare(ModuleCache& cache) {
  constexpr int64_t kPacedBytes = 2 << 20;
  const std::shared_ptr<const Executable> shared = executable_;
  for (const bool may_lay_out : {true, false}) {
    executable_ = cache.variant(shared, tensors_, may_lay_out);
    prepare(cache.profile);
    if (prepare_weights(cache, may_lay_out && cache.paces_copies ? kPacedBytes : INT64_MAX)) break;
  }
  cache.note(executable_);
}

bool Invocation::prepare_weights(ModuleCache& cache, int64_t most_bytes) {
  weights_ = nullptr;
  const at::Tensor* first = nullptr;
  for (const Program::Derived& derived : executable_->program().derived()) {
    for (const size_t source : derived.sources) {
      const at::Tensor& parameter = *tensors_[source];
      if (actuals_[source].stamp == 0) actuals_[source].stamp = stamp_of(parameter);
      // Watching may have moved it.
      if (is_read_in_place(parameter))
        actuals_[source].data = memory_.hold_memory(static_cast<int>(source), parameter);
      if (first == nullptr) first = &parameter;
    }
  }
  if (first == nullptr) return true;
  std::shared_ptr<const Weights>& kept = cache.weights(executable_, first->storage());
  const Program& program = executable_->program();
  weights_ = kept;
  if (kept && kept->is_current(program, actuals_)) return true;
  weights_ = Weights::refresh(program, actuals_, kept, torch_pool(), cache.snapshots(), most_bytes);
  // Another process may have been writing meanwhile, and may yet put the old values back.
  const auto is_unchanged = [&](const Program::Derived& derived) {
    return std::ranges::all_of(derived.sources, [&](size_t source) {
      return stamp_of(*tensors_[source]) == actuals_[source].stamp;
    });
  };
  if (std::ranges::all_of(program.derived(), is_unchanged)) kept = weights_;
  return weights_->is_current(program, actuals_);
}

void Invocation::run(bool grows_caches) {
  strop::run(*plan_, actuals_, {memory_, torch_pool(), weights_.get(), profile_.get()},
             [&](std::span<const Number> symbols) { collect_results(symbols); });
  if (!grows_caches) give_caches_eagers_strides();
}

void Invocation::give_caches_eagers_strides() {
  std::map<int, at::Tensor> copies;  // By buffer: windows of one cache share their memory.
  for (size_t i = 0; i < results_.size(); ++i) {
    const Plan::Output& output = plan_->outputs[i];
    if (!output.window || !output.held) continue;
    const auto number = [&](size_t at) {
      return as_integer((*output.window)[at].evaluate(symbols_));
    };
    at::Tensor& whole = copies[output.held->tensor.address.buffer];
    if (!whole.defined()) {
      Held all = *output.held;
      all.tensor.sizes[2] = number(2);
      whole = memory_.get(all).toTensor().clone(at::MemoryFormat::Contiguous);
    }
    results_[i] = number(1) == number(2) ? whole : whole.narrow(2, number(0), number(1));
  }
}

void Invocation::collect_results(std::span<const Number> symbols) {
  symbols_.assign(symbols.begin(), symbols.end());
  for (const Plan::Output& output : plan_->outputs) {
    results_.push_back(output.held ? memory_.get(output.held_in(symbols, window_))
                                   : to_ivalue(output.other, symbols));
  }
  for (size_t i = 0; i < results_.size(); ++i) {
    const Plan::Output& output = plan_->outputs[i];
    if (!output.held || !output.is_unique || !results_[i].isTensor()) continue;
    memory_.release(output.held->tensor.address.buffer);
    at::Tensor& tensor = results_[i].toTensor();
    if (!tensor.defined() || !tensor.has_storage()) continue;
    // A foreign view keeps its base, which is no reason to copy it.
    if (tensor.use_count() == 1 && tensor.is_view()) tensor = tensor.variable_data();
    if (tensor.use_count() > 1 || tensor.storage().use_count() > 1) results_[i] = tensor.clone();
  }
}

void Invocation::clear() {
  actuals_.clear();
  tensors_.clear();
  aligned_.clear();
  memory_.clear();
  results_.clear();
  plan_.reset();
  weights_.reset();
  profile_.reset();
  executable_.reset();
}

}  // namespace strop
