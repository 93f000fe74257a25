#include "engine/plain_package.h"

#include <algorithm>

#include "base/loop_nest.h"
#include "kernels/move.h"
#include "runtime/block_cache.h"
#include "runtime/lock.h"
#include "runtime/run.h"

namespace strop::engine {
namespace {

std::shared_ptr<std::byte> own_memory(int64_t bytes) {
  const auto memory = std::make_shared<Memory>(bytes);
  return {memory, memory->data()};
}

class PlainMemory final : public CallMemory {
 public:
  explicit PlainMemory(int buffers) : slots_(buffers) {}

  std::byte* allocate(int buffer, int64_t bytes) override {
    Slot& slot = slots_[buffer] = {nullptr, bytes};
    if (bytes >= BlockCache::kSmallest) {
      slot.memory = {BlockCache::take(bytes), BlockCache::give_back};
    } else {
      slot.memory = own_memory(bytes);
    }
    return slot.memory.get();
  }
  std::byte* allocate_cache(int buffer, int64_t bytes) override {
    const int64_t room = cache_capacity(bytes);
    return (slots_[buffer] = {own_memory(room), bytes, room}).memory.get();
  }
  std::byte* extend_cache(int buffer, int past, int64_t /*kept*/, int64_t bytes) override {
    if (bytes > slots_[past].room) return nullptr;
    slots_[buffer] = {slots_[past].memory, bytes, std::exchange(slots_[past].room, 0)};
    return slots_[buffer].memory.get();
  }
  void release(int buffer) override { slots_[buffer] = {}; }

  void hold(size_t buffer, const View& input) { slots_[buffer] = {input.data, 0, input.room}; }

  /// The inputs have the first buffers.
  void give(const strop::Tensor& view, std::span<const Actual> inputs, View& to) {
    const auto buffer = static_cast<size_t>(view.address.buffer);
    Slot& slot = slots_[buffer];
    to.dtype = view.dtype;
    to.layout = view;
    if (view.is_ragged) to.layout = Layout::contiguous({slot.bytes / size_of(view.dtype)});
    std::byte* data = buffer < inputs.size() ? inputs[buffer].data : slot.memory.get();
    require(data != nullptr || to.layout.count() == 0, "a result has no memory");
    to.data = {slot.memory, data == nullptr ? nullptr : data + view.address.bytes};
    to.room = std::max<int64_t>(std::exchange(slot.room, 0) - view.address.bytes, 0);
  }

 private:
  struct Slot {
    std::shared_ptr<std::byte> memory;
    int64_t bytes = 0;
    int64_t room = 0;
  };
  std::vector<Slot> slots_;
};

Number number_in(const Argument& argument, std::span<const Number> symbols) {
  if (const auto* real = argument.get<double>()) return *real;
  if (const auto* flag = argument.get<bool>()) return int64_t{*flag};
  return argument.expr().evaluate(symbols);
}

Actual actual_of(const View& view) {
  return {view.data.get(), view.dtype, view.layout.sizes, view.layout.strides, {}, 1};
}

}  // namespace

View View::of(const Tensor& tensor) {
  auto* data = static_cast<std::byte*>(const_cast<void*>(tensor.data()));
  return {{std::make_shared<Tensor>(tensor), data},
          inner_type(tensor.dtype()),
          Layout::contiguous(tensor.sizes())};
}

Tensor View::take() && {
  const std::shared_ptr<std::byte> own = std::move(data);
  const std::array layouts{Layout::contiguous(layout.sizes), layout};
  if (layout.count() == 0) return {outer_type(dtype), layout.sizes};
  if (own.use_count() == 1 && layout.same_as(layouts[0]))
    return {outer_type(dtype), layout.sizes, own};
  Tensor copy(outer_type(dtype), layout.sizes);
  const int64_t size = size_of(dtype);
  const LoopNest nest(layouts);
  nest.for_each(Team(), 1, [&](const LoopNest::Offsets& at, int64_t rows, int64_t cols) {
    kernels::copy(size, rows, cols,
                  {own.get() + at[1] * size, nest.row_stride(1), nest.col_stride(1)},
                  {static_cast<std::byte*>(copy.mutable_data()) + at[0] * size, nest.row_stride(0),
                   nest.col_stride(0)});
  });
  return copy;
}

PlainPackage::PlainPackage(Package package,
                           FunctionRef<View(const std::string&, strop::DType)> weight_named)
    : interface_(std::move(package.interface)) {
  for (auto& [graph, sources, backward] : package.programs) {
    Loaded& loaded = programs_.emplace_back(std::move(graph));
    loaded.actuals.resize(sources.size());
    for (size_t i = 0; i < sources.size(); ++i) {
      const auto* name = std::get_if<std::string>(&sources[i]);
      const Value& value = *loaded.program.graph().inputs()[i].value;
      if (name == nullptr || value.is_opaque()) continue;
      const auto [known, is_new] = stored_.try_emplace(*name);
      if (is_new) known->second = weight_named(*name, value.dtype());
      loaded.actuals[i] = actual_of(known->second);
    }
    variants_.emplace_back(loaded.program.graph(), std::move(sources));
  }
}

bool PlainPackage::derives_weights() const {
  return std::ranges::any_of(programs_,
                             [](const Loaded& each) { return !each.program.derived().empty(); });
}

int64_t PlainPackage::plans_made() const {
  int64_t count = 0;
  for (const Loaded& each : programs_) count += each.plans.made();
  return count;
}

std::shared_ptr<const Weights> PlainPackage::weights_for(const Loaded& loaded,
                                                         ThreadPool& pool) const {
  if (loaded.program.derived().empty()) return nullptr;
  std::vector<const Weights*> others;
  {
    const auto lock = lock_runtime();
    if (loaded.weights) return loaded.weights;
    for (const Loaded& each : programs_) {
      if (each.weights) others.push_back(each.weights.get());
    }
  }
  // Threads whose first calls come together each derive them; none waits for another.
  auto weights = Weights::refresh(loaded.program, loaded.actuals, nullptr, pool, others);
  const auto lock = lock_runtime();
  if (!loaded.weights) loaded.weights = weights;
  return weights;
}

void PlainPackage::run(std::span<const View> inputs, ThreadPool& pool,
                       std::vector<View>& results) const {
  std::vector<Actual> given(inputs.size());
  std::ranges::transform(inputs, given.begin(), actual_of);
  const size_t chosen = choose(variants_, given);
  const Loaded& loaded = programs_[chosen];
  const std::vector<Source>& sources = variants_[chosen].sources();
  std::vector<Actual> actuals = loaded.actuals;
  for (size_t i = 0; i < actuals.size(); ++i) {
    if (const auto* number = std::get_if<size_t>(&sources[i])) actuals[i] = given[*number];
  }
  const auto plan = loaded.plans.plan_for(actuals);
  const auto weights = weights_for(loaded, pool);
  PlainMemory memory(plan->buffer_count);
  for (size_t i = 0; i < actuals.size(); ++i) {
    if (const auto* number = std::get_if<size_t>(&sources[i])) memory.hold(i, inputs[*number]);
  }
  strop::run(*plan, actuals, {memory, pool, weights.get()}, [&](std::span<const Number> symbols) {
    results.resize(plan->outputs.size());
    Held room{};
    for (size_t i = 0; i < results.size(); ++i) {
      const Plan::Output& output = plan->outputs[i];
      if (!output.held) {
        results[i] = View::of(tensor_of(number_in(output.other, symbols)));
        continue;
      }
      require(!output.held->opaque, "a result is opaque");
      memory.give(output.held_in(symbols, room).tensor, actuals, results[i]);
    }
  });
}

}  // namespace strop::engine
