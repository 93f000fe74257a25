#include "runtime/evaluator.h"

#include "ops/op.h"

namespace strop {

Tensor Evaluator::adopt(DType dtype, Layout layout, std::byte* data,
                        std::shared_ptr<const Memory> owner) {
  buffers_.push_back(data);
  owners_.push_back(std::move(owner));
  return {std::move(layout), dtype, {static_cast<int>(buffers_.size() - 1), 0}};
}

void Evaluator::provide(const Value* input, Layout layout, std::byte* data) {
  define(input, adopt(input->dtype(), std::move(layout), data, nullptr));
}

std::shared_ptr<const Memory> Evaluator::compute(const Value* value) {
  const Tensor tensor = contiguous(read(value));
  const auto& owner = owners_[tensor.address.buffer];
  if (owner && owner->size() == tensor.count() * size_of(tensor.dtype)) return owner;
  const Tensor own = allocate(tensor.dtype, tensor);
  copy(tensor, own);
  return owners_[own.address.buffer];
}

Tensor Evaluator::read(const Value* value) {
  if (!tensors_.contains(value)) {
    if (value->constant) {
      record(value, adopt(value->dtype(), Layout::contiguous(sizes(value)), value->constant->data(),
                          value->constant));
    } else {
      require(value->producer != nullptr, "%", value->id, " has no value yet");
      plan_node(*this, *value->producer);
    }
  }
  return tensors_.at(value);
}

Tensor Evaluator::allocate(DType dtype, Layout layout) {
  const auto memory = std::make_shared<const Memory>(product(Dims{layout.count(), size_of(dtype)}));
  return adopt(dtype, std::move(layout), memory->data(), memory);
}

void Evaluator::emit(Kernel kernel, double cycles, int64_t scratch_bytes) {
  const int threads = pool_ != nullptr && cycles > 1e5 ? pool_->size() : 1;
  const int64_t stride = round_up(scratch_bytes, kAlignment);
  const Memory scratch(stride * threads);
  const auto run = [&](const Team& team) { kernel({buffers_.data(), team}); };
  if (pool_ == nullptr) return run(Team(scratch.data()));
  Team::gather(*pool_, threads, scratch.data(), stride, run);
}

bool is_static(const Node& node) {
  bool fixed = !node.is_foreign() && !node.has_effects && node.bindings.empty();
  const auto check = [&](const Expr& expr) { fixed = fixed && expr.symbols_needed() == 0; };
  for (const auto& entry : node.arguments()) entry.second.for_each<Expr>(check);
  for (const auto& values : {node.inputs(), node.results}) {
    for (const Value* value : values) {
      fixed = fixed && !value->is_ragged();
      for (const Expr& size : value->sizes()) check(size);
    }
  }
  return fixed;
}

}  // namespace strop
