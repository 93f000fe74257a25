#include "engine/plain_runner.h"

#include <cstring>

#include "base/loop_nest.h"
#include "kernels/move.h"
#include "runtime/block_cache.h"
#include "runtime/lock.h"
#include "runtime/run.h"

namespace strop::engine {
namespace {

class PlainMemory final : public CallMemory {
 public:
  explicit PlainMemory(int buffers) : slots_(buffers) {}

  std::byte* allocate(int buffer, int64_t bytes) override {
    Slot& slot = slots_[buffer] = {nullptr, bytes};
    if (bytes >= BlockCache::kSmallest) {
      slot.memory = {BlockCache::take(bytes), BlockCache::give_back};
    } else {
      const auto memory = std::make_shared<Memory>(bytes);
      slot.memory = {memory, memory->data()};
    }
    return slot.memory.get();
  }
  void release(int buffer) override { slots_[buffer] = {}; }

  /// A contiguous result that shares its memory with nothing. The inputs have the first buffers.
  Tensor take(const strop::Tensor& view, std::span<const Actual> inputs) {
    const auto buffer = static_cast<size_t>(view.address.buffer);
    Slot& slot = slots_[buffer];
    const int64_t size = size_of(view.dtype);
    const Layout layout = view.is_ragged ? Layout::contiguous({slot.bytes / size}) : Layout(view);
    std::byte* data = buffer < inputs.size() ? inputs[buffer].data : slot.memory.get();
    if (layout.count() == 0) return {outer_type(view.dtype), layout.sizes};
    require(data != nullptr, "a result has no memory");
    data += view.address.bytes;
    const std::array layouts{Layout::contiguous(layout.sizes), layout};
    if (slot.memory.use_count() == 1 && layout.same_as(layouts[0]))
      return {outer_type(view.dtype), layout.sizes, {slot.memory, data}};
    Tensor copy(outer_type(view.dtype), layout.sizes);
    const LoopNest nest(layouts);
    nest.for_each(Team(), 1, [&](const LoopNest::Offsets& at, int64_t rows, int64_t cols) {
      kernels::copy(size, rows, cols, {data + at[1] * size, nest.row_stride(1), nest.col_stride(1)},
                    {static_cast<std::byte*>(copy.mutable_data()) + at[0] * size,
                     nest.row_stride(0), nest.col_stride(0)});
    });
    return copy;
  }

 private:
  struct Slot {
    std::shared_ptr<std::byte> memory;
    int64_t bytes = 0;
  };
  std::vector<Slot> slots_;
};

Number number_in(const Argument& argument, std::span<const Number> symbols) {
  if (const auto* real = argument.get<double>()) return *real;
  if (const auto* flag = argument.get<bool>()) return int64_t{*flag};
  return argument.expr().evaluate(symbols);
}

}  // namespace

PlainRunner::PlainRunner(const store::Reader& file, const Options& options)
    : pool_(options.threads), mapped_(file.map()) {
  if (options.verify) file.verify(file.everything(), pool_, [](int64_t) {}, mapped_.get());
  Package package = Package::read(file);
  std::vector<std::string> foreign;
  for (const auto& entry : package.torch_ops()) foreign.push_back(entry.first);
  if (!foreign.empty())
    throw Error(Error::Kind::needs_torch,
                str(file.path().string(), ": it needs libtorch for ", foreign));

  for (auto& [graph, sources, backward] : package.programs) {
    Loaded& loaded = programs_.emplace_back(std::move(graph));
    for (size_t i = 0; i < sources.size(); ++i) {
      const auto* name = std::get_if<std::string>(&sources[i]);
      const Value& value = *loaded.program.graph().inputs()[i].value;
      loaded.actuals.push_back(name != nullptr && !value.is_opaque()
                                   ? stored(*file.find(*name), value.dtype())
                                   : Actual());
    }
    variants_.emplace_back(loaded.program.graph(), std::move(sources));
  }
  stored_.clear();
  describe(package.interface, variants_);
}

Actual PlainRunner::stored(const store::Entry& entry, strop::DType dtype) {
  const auto [known, is_new] = stored_.try_emplace(&entry);
  if (!is_new) return known->second;
  std::byte* data = mapped_.get() + entry.begin;
  if (reinterpret_cast<uintptr_t>(data) % size_of(dtype) != 0)
    data = static_cast<std::byte*>(
        std::memcpy(aligned_.emplace_back(entry.bytes).data(), data, entry.bytes));
  const Layout& layout = layouts_.emplace_back(Layout::contiguous(entry.sizes));
  return known->second = {data, dtype, layout.sizes, layout.strides, {}, 1};
}

std::vector<Tensor> PlainRunner::run(std::span<const Tensor* const> inputs) const {
  std::vector<Actual> given;
  std::vector<Dims> strides;
  strides.reserve(inputs.size());
  for (const Tensor* input : inputs) {
    given.push_back({static_cast<std::byte*>(const_cast<void*>(input->data())),
                     inner_type(input->dtype()), input->sizes(),
                     strides.emplace_back(Layout::contiguous(input->sizes()).strides)});
  }
  const size_t chosen = choose(variants_, given);
  const Loaded& loaded = programs_[chosen];
  std::vector<Actual> actuals = loaded.actuals;
  for (size_t i = 0; i < actuals.size(); ++i) {
    if (const auto* number = std::get_if<size_t>(&variants_[chosen].sources()[i]))
      actuals[i] = given[*number];
  }
  const auto plan = loaded.plans.plan_for(actuals);

  std::shared_ptr<const Weights> weights;
  if (!loaded.program.derived().empty()) {
    if (const auto lock = lock_runtime(); loaded.weights) weights = loaded.weights;
    if (!weights) {
      // Threads whose first calls come together each derive them; none waits for another.
      weights = Weights::refresh(loaded.program, actuals, nullptr, pool_);
      if (const auto lock = lock_runtime(); !loaded.weights) loaded.weights = weights;
    }
  }
  PlainMemory memory(plan->buffer_count);
  std::vector<Tensor> results;
  strop::run(*plan, actuals, {memory, pool_, weights.get()}, [&](std::span<const Number> symbols) {
    for (const Plan::Output& output : plan->outputs) {
      require(!output.held || !output.held->opaque, "a result is opaque");
      Held room{};
      results.push_back(output.held ? memory.take(output.held_in(symbols, room).tensor, actuals)
                                    : tensor_of(number_in(output.other, symbols)));
    }
  });
  return results;
}

}  // namespace strop::engine
