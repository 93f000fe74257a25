#include "runtime/late.h"

#include <algorithm>
#include <array>

#include "graph/print.h"
#include "ops/op.h"
#include "runtime/block_cache.h"

namespace strop {
namespace {

std::shared_ptr<std::byte> lent_block(int64_t bytes) {
  return {BlockCache::take(std::max(bytes, BlockCache::kSmallest)), BlockCache::give_back};
}

}  // namespace

double place_loose_inputs(const Plan& plan, std::span<const Actual> inputs, Frame& frame) {
  if (!plan.loose.has_cache()) return 0;
  frame.loose.resize(std::max(frame.loose.size(), frame.buffers.size()));
  frame.owners.resize(frame.buffers.size());
  const auto bind = [&](const Expr& expr, const Number& value) {
    if (const auto symbol = expr.as_symbol(); symbol && plan.loose.varies(expr))
      frame.symbols[*symbol] = value;
  };
  for (const auto& [position, input, dims, planned_strides] : plan.loose.inputs()) {
    const Actual& actual = inputs[position];
    if (input->value == nullptr) {
      bind(input->number, actual.number);
      continue;
    }
    // The stride of a dimension of size 1 may be anything, so sizes have the last word.
    for (size_t d = 0; d < actual.sizes.size() && input->value->traced; ++d)
      bind(input->value->placement().strides[d], actual.strides[d]);
    for (size_t d = 0; d < actual.sizes.size(); ++d)
      bind(input->value->sizes()[d], actual.sizes[d]);
  }
  double elements = 0;
  for (const auto& [position, input, dims, planned_strides] : plan.loose.inputs()) {
    if (input->value == nullptr) continue;
    const Actual& actual = inputs[position];
    Tensor& tensor = frame.loose[position];
    tensor.sizes.assign(actual.sizes.begin(), actual.sizes.end());
    tensor.strides.assign(actual.strides.begin(), actual.strides.end());
    tensor.dtype = actual.dtype;
    tensor.address = {static_cast<int>(position), 0};
    for (size_t d = 0; d < tensor.rank(); ++d) {
      if (dims[d] &&
          tensor.sizes[d] != as_integer(input->value->sizes()[d].evaluate(frame.symbols)))
        fail("input '", input->name, "' is ", tensor.dtype, tensor.sizes, ", expected ",
             describe(input->value->type));
    }
    elements += static_cast<double>(tensor.count());
  }
  return elements / 4;
}

/// Runs each kernel as soon as it is emitted. Its buffers come after the plan's, in a list of its
/// own, since a kernel that is running may need it.
class LateFacts::Planner final : public Planning {
 public:
  explicit Planner(LateFacts& facts)
      : facts_(facts), frame_(facts.frame_), planned_(std::ssize(frame_.buffers)) {
    addresses().assign(frame_.buffers.begin(), frame_.buffers.end());
  }

  void run(const Plan::Step& step) {
    const auto results = std::span(step.bindings).last(step.node->results.size());
    known_.reserve(step.bindings.size());
    for (const auto& [value, tensor] :
         std::span(step.bindings).first(step.bindings.size() - results.size()))
      record(value, facts_.now(tensor));
    op_of(*step.node).plan(*this, *step.node);
    for (const auto& [value, place] : results)
      place.is_loose ? keep(read(value), place.address.buffer) : copy(read(value), place);
  }

  /// Makes `tensor` the loose tensor of this buffer.
  void keep(const Tensor& tensor, int buffer) {
    const int from = tensor.address.buffer;
    frame_.owners[buffer] = from < planned_ ? frame_.owners[from] : owners_[from - planned_];
    frame_.buffers[buffer] = addresses()[from];
    frame_.loose[buffer] = tensor;
    frame_.loose[buffer].address.buffer = buffer;
  }

  std::span<const Number> symbols() const override { return frame_.symbols; }

  Tensor read(const Value* value) override {
    const auto found = std::ranges::find(known_, value, &Plan::Bindings::value_type::first);
    if (found == known_.end()) fail("%", value->id, " was never computed");
    return found->second;
  }

  Tensor allocate(DType dtype, Layout layout) override {
    const int64_t bytes = product(std::array{layout.count(), size_of(dtype)});
    addresses().push_back(owners_.emplace_back(lent_block(bytes)).get());
    return {std::move(layout), dtype, {static_cast<int>(addresses().size() - 1), 0}};
  }

  Tensor ragged_result(const Value* /*value*/) override { fail("its result cannot be ragged"); }

  void emit(Kernel kernel, double /*cycles*/, int64_t scratch_bytes) override {
    const auto run = [&](const Team& team) {
      kernel({addresses().data(), team, &facts_, facts_.float32_products_});
    };
    if (scratch_bytes == 0) return run(facts_.team_);
    const int64_t stride = round_up(scratch_bytes, kAlignment);
    facts_.team_.with_scratch(lent_block(stride * facts_.team_.size()).get(), stride, run);
  }

 private:
  static std::vector<std::byte*>& addresses() {
    thread_local std::vector<std::byte*> all;
    return all;
  }

  void record(const Value* value, Tensor tensor) override {
    known_.emplace_back(value, std::move(tensor));
  }

  LateFacts& facts_;
  Frame& frame_;
  int64_t planned_;
  Plan::Bindings known_;
  std::vector<std::shared_ptr<std::byte>> owners_;
};

void LateFacts::plan_and_run(const Plan::Step& step) { Planner(*this).run(step); }

std::byte* LateFacts::allocate(const Tensor& ragged, int64_t length) {
  const int buffer = ragged.address.buffer;
  frame_.lengths[buffer] = length;
  return frame_.buffers[buffer] =
             memory_.allocate(buffer, product(std::array{length, size_of(ragged.dtype)}));
}

const Tensor& LateFacts::rows_now(const Tensor& tensor) {
  const Tensor& found = now(tensor);
  if (tensor.is_loose && found.strides.back() != 1) {
    Planner planner(*this);
    planner.keep(planner.with_rows(found), tensor.address.buffer);
  }
  return found;
}

bool LateFacts::grow(const Tensor& cache, int64_t length, const Tensor* past) {
  const int buffer = cache.address.buffer;
  const int64_t position = cache.strides[2] * size_of(cache.dtype);
  const int64_t bytes = product(std::array{length, position});
  std::byte* extended =
      past != nullptr && past->address.bytes == 0
          ? memory_.extend_cache(buffer, past->address.buffer, past->sizes[2] * position, bytes)
          : nullptr;
  frame_.buffers[buffer] = extended != nullptr ? extended : memory_.allocate_cache(buffer, bytes);
  if (cache.is_loose) {
    Tensor& tensor = frame_.loose[buffer] = cache;
    tensor.sizes[2] = length;
    tensor.is_loose = false;
  }
  return extended != nullptr;
}

}  // namespace strop
