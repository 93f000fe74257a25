#include "ops/chain.h"

#include <algorithm>
#include <array>

namespace strop {

using kernels::Map;

std::optional<Chain> Chain::of(const Node& node) {
  if (node.op == "map") return from_argument(node["chain"]);
  const kernels::Function* function = kernels::find_function(node.op);
  if (function == nullptr) return std::nullopt;
  Chain chain{{}, {{function->name, node.result()->dtype(), {}}}};
  for (Value* input : node.inputs()) {
    auto place = std::ranges::find(chain.inputs, input);
    if (place == chain.inputs.end()) place = chain.inputs.insert(place, input);
    chain.calls[0].arguments.push_back(static_cast<int>(place - chain.inputs.begin()));
  }
  return chain;
}

// The form is [[input, ...], [function, dtype, [argument, ...]], ...].
Chain Chain::from_argument(const Argument& argument) {
  Chain chain;
  for (const Argument& input : argument[0].list()) chain.inputs.push_back(input.optional());
  for (const Argument& call : std::span(argument.list()).subspan(1)) {
    const kernels::Function* function = kernels::find_function(call[0].text());
    const auto dtype = dtype_named(call[1].text());
    if (function == nullptr || !dtype) fail("there is no ", call[0].text(), " of ", call[1].text());
    const Dims arguments = call[2].integers();
    chain.calls.push_back({function->name, *dtype, {arguments.begin(), arguments.end()}});
  }
  return chain;
}

Argument Chain::to_argument() const {
  Argument::List list{Argument(inputs)};
  for (const Map::Call& call : calls) {
    list.emplace_back(Argument::List{std::string(call.function), std::string(name_of(call.type)),
                                     call.arguments});
  }
  return list;
}

std::optional<Chain> Chain::inlining(const Value* value, const Chain& inner) const {
  Chain merged{inner.inputs, {}};
  for (Value* input : inputs) {
    if (input != value && std::ranges::count(merged.inputs, input) == 0)
      merged.inputs.push_back(input);
  }
  if (merged.inputs.size() > Map::kMaxInputs ||
      calls.size() + inner.calls.size() > Map::kMaxCalls) {
    return std::nullopt;
  }
  const auto append = [&](const Chain& chain) {
    const auto first_call = std::ssize(merged.inputs) + std::ssize(merged.calls);
    for (Map::Call call : chain.calls) {
      for (int& argument : call.arguments) {
        if (argument >= std::ssize(chain.inputs)) {
          argument += static_cast<int>(first_call - std::ssize(chain.inputs));
        } else if (chain.inputs[argument] == value) {
          argument = inner.calls.empty() ? 0 : static_cast<int>(first_call - 1);
        } else {
          argument = static_cast<int>(std::ranges::find(merged.inputs, chain.inputs[argument]) -
                                      merged.inputs.begin());
        }
      }
      merged.calls.push_back(std::move(call));
    }
  };
  append(inner);
  append(*this);
  return merged;
}

Map Chain::compile() const {
  std::vector<DType> types;
  types.reserve(inputs.size());
  for (const Value* input : inputs) types.push_back(input != nullptr ? input->dtype() : DType::f32);
  return {types, calls};
}

Value* only_cast_of(const Value* value) {
  const Node* node = value->producer;
  if (node != nullptr && node->op == "pack_cast") return (*node)["x"].value();
  const auto chain = node != nullptr ? Chain::of(*node) : std::nullopt;
  const bool casts = chain && chain->calls.size() == 1 && chain->calls[0].function == "cast";
  return casts ? chain->inputs.at(0) : nullptr;
}

Epilogue::Epilogue(Planning& planning, const Argument& chain, const Tensor& out, const Dims& order)
    : raw_(chain.none() || out.dtype == DType::f32
               ? out.expect(DType::f32)
               : planning.allocate(DType::f32, out.expect_real())) {
  if (chain.none() || out.count() == 0) return;
  const Chain parsed = Chain::from_argument(chain);
  map_ = parsed.compile();
  require(!parsed.inputs.empty() && parsed.inputs[0] == nullptr &&
              parsed.calls.back().type == out.dtype,
          "an epilogue turns the raw result into ", out.dtype);
  const int64_t cols = out.sizes[order.back()];
  const auto add = [&](Tensor operand) {
    operand = planning.reshaped(operand.view(operand.broadcast_to(out.sizes).permuted(order)),
                                {out.count() / cols, cols});
    operands_.push_back(
        {operand.address, size_of(operand.dtype), operand.strides[0], operand.strides[1]});
  };
  for (const Value* input : parsed.inputs) add(input != nullptr ? planning.read(input) : raw_);
  add(out);
}

kernels::Block Epilogue::block_of(const Call& call, const Operand& operand,
                                  const kernels::Rectangle& area) {
  const int64_t offset = area.row * operand.row_stride + area.col * operand.col_stride;
  return {call.at<std::byte>(operand.address, offset * operand.size), operand.row_stride,
          operand.col_stride};
}

void Epilogue::apply(const Call& call, const kernels::Rectangle& area) const {
  if (map_) apply(call, area, block_of(call, operands_[0], area));
}

void Epilogue::apply(const Call& call, const kernels::Rectangle& area, kernels::Block raw) const {
  if (!map_) return;
  std::array<kernels::Block, Map::kMaxInputs + 1> blocks;
  blocks[0] = raw;
  for (size_t i = 1; i < operands_.size(); ++i) blocks[i] = block_of(call, operands_[i], area);
  const kernels::Block& out = blocks[operands_.size() - 1];
  map_->run(area.rows, area.cols, blocks.data(), out.data != nullptr ? out : raw);
}

}  // namespace strop
