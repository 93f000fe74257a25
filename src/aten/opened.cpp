#include "aten/opened.h"

#include <c10/core/GradMode.h>

#include <pthread.h>

#include <mutex>

#include "aten/aten_memory.h"
#include "aten/autograd.h"
#include "aten/feature_ops.h"
#include "aten/invocation.h"

namespace strop {

Opened::Opened(engine::Package package) : interface_(std::move(package.interface)) {
  register_feature_ops();
  std::unordered_map<std::string, size_t> numbers;
  for (engine::Package::Part& part : package.programs) {
    Dims& places = places_.emplace_back();
    for (const engine::Source& source : part.sources) {
      const auto* name = std::get_if<std::string>(&source);
      if (name != nullptr && numbers.try_emplace(*name, weights_.size()).second)
        weights_.push_back(*name);
      places.push_back(static_cast<int64_t>(
          name != nullptr ? interface_.inputs.size() + numbers[*name] : std::get<size_t>(source)));
    }
    if (part.backward) {
      // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the check loses track in this loop.
      auto& backward = *part.backward;
      Halves halves{std::move(part.graph), std::move(backward.graph), std::move(backward.wiring)};
      trainables_.push_back(std::make_shared<const Trainable>(std::move(halves), false));
      executables_.push_back(trainables_.back()->forward());
    } else {
      executables_.push_back(std::make_shared<const Executable>(std::move(part.graph)));
    }
    variants_.emplace_back(executables_.back()->program().graph(), std::move(part.sources));
  }
}

size_t Opened::choose(std::span<at::Tensor> inputs) const {
  require(inputs.size() == interface_.inputs.size(), "expected the inputs ", interface_.inputs);
  thread_local std::vector<Actual> actuals;
  actuals.clear();
  for (at::Tensor& input : inputs) {
    const std::string& name = interface_.inputs[actuals.size()];
    const auto dtype = from_torch(input.scalar_type());
    require(input.is_cpu() && input.layout() == c10::kStrided, "input '", name,
            "' is not a dense tensor on the CPU");
    if (!dtype) fail("input '", name, "' has the dtype ", input.scalar_type());
    if (!input.is_contiguous()) input = input.contiguous();
    actuals.push_back({.dtype = *dtype, .sizes = input.sizes()});
  }
  return engine::choose(variants_, actuals);
}

std::vector<at::Tensor> Opened::arguments(size_t program, std::span<const at::Tensor> inputs,
                                          std::span<const at::Tensor> weights) const {
  const Dims& places = places_[program];
  std::vector<bool> is_varied(places.size());
  if (!trainables_.empty()) {
    for (const int64_t input : trainables_[program]->wiring().varied) is_varied[input] = true;
  }
  std::vector<at::Tensor> all;
  for (const size_t place : places) {
    const bool is_input = place < inputs.size();
    const at::Tensor& tensor = is_input ? inputs[place] : weights[place - inputs.size()];
    if (tensor.requires_grad() && !is_varied[all.size()] && c10::GradMode::is_enabled()) {
      fail("'", is_input ? interface_.inputs[place] : weights_[place - inputs.size()],
           "' needs a gradient, but the model was exported ",
           trainables_.empty() ? "without train=True" : "when it needed none");
    }
    all.push_back(tensor);
  }
  return all;
}

std::vector<c10::IValue> Opened::run(std::span<at::Tensor> inputs,
                                     std::span<const at::Tensor> weights,
                                     ModuleCache& cache) const {
  const size_t chosen = choose(inputs);
  const std::vector<at::Tensor> all = arguments(chosen, inputs, weights);
  if (!trainables_.empty())
    return run_with_gradients(trainables_[chosen], {all.begin(), all.end()}, nullptr, nullptr);
  const c10::NoGradGuard no_gradients;
  Invocation invocation;
  invocation.start(executables_[chosen]);
  for (const at::Tensor& tensor : all) invocation.add(tensor);
  {
    static std::mutex preparing;  // The watchers of weights are shared by every model.
    // Being registered after the runtime's, this takes its lock first, as a call does.
    [[maybe_unused]] static const int fork_waits = pthread_atfork(
        [] { preparing.lock(); }, [] { preparing.unlock(); }, [] { preparing.unlock(); });
    const std::scoped_lock lock(preparing);
    invocation.prepare(cache);
  }
  invocation.run();
  return {invocation.results().begin(), invocation.results().end()};
}

}  // namespace strop
