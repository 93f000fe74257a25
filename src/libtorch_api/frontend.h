#pragma once

#include <tuple>
#include <variant>

#include "aten/checkpoint.h"
#include "distributed/sharded/units.h"
#include "strop/job.h"

// What is needed of libtorch's modules and optimizers, whose headers are slow to compile.
namespace strop::frontend {

struct Outline {
  distributed::Tree tree;
  std::vector<const torch::nn::Module*> modules;  ///< By the tree's numbers.
  NamedTensors parameters;                        ///< Likewise, under their first names.
  NamedTensors buffers;
  NamedTensors state;  ///< Both, under every name, in the order of Python's `state_dict`.
};
Outline outline(const torch::nn::Module& root);

/// Where an optimizer keeps an option.
using Option = std::variant<double*, bool*, std::tuple<double, double>*>;

struct ParameterGroup {
  std::vector<at::Tensor> parameters;
  std::vector<std::pair<std::string, Option>> options;  ///< By Python's names.
};
std::vector<ParameterGroup> groups_of(torch::optim::Optimizer& optimizer);
/// Whether it decays weights as AdamW does, and not through the gradient.
bool decouples_weight_decay(const torch::optim::Optimizer& optimizer);

/// The names that one parameter's state may have, which are Python's. "step" is a number.
std::vector<std::string> state_names(const torch::optim::Optimizer& optimizer);
NamedTensors state_of(torch::optim::Optimizer& optimizer, const at::Tensor& parameter);
void set_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
               const NamedTensors& state);

Guard bf16_autocast();
void seed(uint64_t value);

}  // namespace strop::frontend
