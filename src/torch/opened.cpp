#include "torch/opened.h"

#include "torch/aten_host.h"
#include "torch/feature_ops.h"

namespace strop {

Opened::Opened(engine::Package package) : interface_(std::move(package.interface)) {
  register_feature_ops();
  std::unordered_map<std::string, size_t> numbers;
  for (auto& [graph, sources] : package.programs) {
    Dims& places = places_.emplace_back();
    for (const engine::Source& source : sources) {
      const auto* name = std::get_if<std::string>(&source);
      if (name != nullptr && numbers.try_emplace(*name, weights_.size()).second)
        weights_.push_back(*name);
      places.push_back(static_cast<int64_t>(
          name != nullptr ? interface_.inputs.size() + numbers[*name] : std::get<size_t>(source)));
    }
    executables_.push_back(std::make_shared<const Executable>(std::move(graph)));
    variants_.emplace_back(executables_.back()->program().graph(), std::move(sources));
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

}  // namespace strop
