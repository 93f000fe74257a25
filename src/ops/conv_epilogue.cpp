#include "ops/conv_epilogue.h"

#include <algorithm>
#include <cmath>

namespace strop {
namespace {

/// In the order in which a kernel takes them.
enum class Stage : uint8_t { none, bias, scale, shift, residual, low, high };

std::optional<float> bound_in(const Value* value) {
  if (value == nullptr || !value->constant || value->rank() != 0 || value->dtype() != DType::f32)
    return std::nullopt;
  const float bound = kernels::Reals(value->constant->data(), DType::f32)[0];
  return std::isnan(bound) ? std::nullopt : std::optional(bound);
}

/// The stage after `last` that applies `function` with `operand`, if there is one.
Stage stage_for(std::string_view function, const Value* operand, const Value* result, int64_t dim,
                Stage last) {
  Stage stage = Stage::none;
  if (function == "relu" || (function == "maximum" && bound_in(operand))) stage = Stage::low;
  if (function == "minimum" && bound_in(operand)) stage = Stage::high;
  if (operand != nullptr && is_channel_vector(operand, result, dim)) {
    if (function == "add") stage = last == Stage::none ? Stage::bias : Stage::shift;
    if (function == "mul") stage = Stage::scale;
  } else if (operand != nullptr && function == "add" && operand->dtype() == DType::f32 &&
             operand->sizes() == result->sizes()) {
    stage = Stage::residual;
  }
  return stage > last ? stage : Stage::none;
}

/// The calls after the first `taken`, with the last of those as the raw result.
Chain rest_of(const Chain& chain, size_t taken) {
  if (taken == 0) return chain;
  const auto inputs = std::ssize(chain.inputs);
  const auto raw = inputs + static_cast<int64_t>(taken) - 1;
  Chain rest{{nullptr}, {chain.calls.begin() + static_cast<int64_t>(taken), chain.calls.end()}};
  std::vector<int> places(chain.inputs.size());
  for (const auto& call : rest.calls) {
    for (const int argument : call.arguments) {
      if (argument >= inputs || places.at(argument) != 0) continue;
      places[argument] = static_cast<int>(rest.inputs.size());
      rest.inputs.push_back(chain.inputs[argument]);
    }
  }
  for (auto& call : rest.calls) {
    for (int& argument : call.arguments) {
      argument = argument < inputs ? places[argument]
                 : argument == raw ? 0
                                   : static_cast<int>(argument - raw - 1 + std::ssize(rest.inputs));
    }
  }
  return rest;
}

}  // namespace

bool is_channel_vector(const Value* value, const Value* result, int64_t dim) {
  const int64_t own = value->rank() - result->rank() + dim;
  return value->dtype() == DType::f32 && own >= 0 && own <= dim &&
         value->sizes() == with_size(Shape(value->rank(), 1), own, result->sizes().at(dim));
}

CommonSteps::CommonSteps(const Argument& epilogue, const Value* result, int64_t dim) {
  if (epilogue.none()) return;
  const Chain chain = Chain::from_argument(epilogue);
  chain.compile();  // It may come from a file.
  require(!chain.inputs.empty() && chain.inputs[0] == nullptr,
          "an epilogue starts from the result");
  size_t taken = 0;
  Stage last = Stage::none;
  for (int current = 0; taken < chain.calls.size(); ++taken) {
    const auto& [function, type, arguments] = chain.calls[taken];
    int64_t uses = 0;
    for (const auto& call : chain.calls) uses += std::ranges::count(call.arguments, current);
    if (type != DType::f32 || uses != 1 || std::ranges::count(arguments, current) != 1) break;
    const int other = arguments[0] == current ? arguments.back() : arguments[0];
    Value* operand = other < std::ssize(chain.inputs) ? chain.inputs[other] : nullptr;
    last = stage_for(function, operand, result, dim, last);
    if (last == Stage::none) break;
    if (last == Stage::bias) bias = operand;
    if (last == Stage::scale) scale = operand;
    if (last == Stage::shift) shift = operand;
    if (last == Stage::residual) residual = operand;
    if (last == Stage::low) low = bound_in(operand).value_or(0);
    if (last == Stage::high) high = bound_in(operand).value_or(0);
    current = static_cast<int>(chain.inputs.size() + taken);
  }
  if (taken < chain.calls.size()) rest = rest_of(chain, taken);
}

ConvEpilogue::ConvEpilogue(Planning& planning, const CommonSteps& steps, const Tensor& out,
                           const Dims& order)
    : low_(steps.low),
      high_(steps.high),
      has_rest_(steps.rest),
      rest_(planning, steps.rest ? steps.rest->to_argument() : Argument(), out, order) {
  const auto vector = [&](const Value* value) {
    return value == nullptr ? Address() : planning.contiguous(planning.read(value)).address;
  };
  bias_ = vector(steps.bias);
  scale_ = vector(steps.scale);
  shift_ = vector(steps.shift);
  if (steps.residual != nullptr)
    residual_ = planning.dense(planning.read(steps.residual), order).address;
}

ConvEpilogue::Bound::Bound(const ConvEpilogue& epilogue, const Call& call)
    : finish{call.at<float>(epilogue.bias_),
             call.at<float>(epilogue.scale_),
             call.at<float>(epilogue.shift_),
             call.at<float>(epilogue.residual_),
             epilogue.low_,
             epilogue.high_},
      epilogue_(epilogue),
      call_(call) {
  if (epilogue.has_rest_) finish.rest.emplace(*this);
}

}  // namespace strop
