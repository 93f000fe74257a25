#include "runtime/plan.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "graph/print.h"
#include "ops/op.h"
#include "runtime/arena.h"

namespace strop {
namespace {

std::vector<Number> bind_symbols(const Graph& graph, std::span<const Actual> actuals) {
  require(actuals.size() == graph.inputs().size(), "found ", actuals.size(), " inputs, expected ",
          graph.inputs().size());
  std::vector<Number> symbols(graph.symbol_count());
  const auto bind = [&](const Expr& expr, const Number& value) {
    if (const auto symbol = expr.as_symbol(); symbol && symbols[*symbol].index() == 0)
      symbols[*symbol] = value;
  };
  for (size_t i = 0; i < actuals.size(); ++i) {
    const Input& input = graph.inputs()[i];
    const Actual& actual = actuals[i];
    if (input.value == nullptr) {
      bind(input.number, actual.number);
      continue;
    }
    const Shape& sizes = input.value->sizes();
    for (size_t d = 0; d < std::min(sizes.size(), actual.sizes.size()); ++d) {
      bind(sizes[d], actual.sizes[d]);
      if (input.value->traced) bind(input.value->traced->strides.at(d), actual.strides[d]);
    }
  }
  return symbols;
}

class Planner final : private Planning {
 public:
  Planner(const Program& program, Plan& plan)
      : program_(program), plan_(plan), tensors_(program.graph().value_count()) {}

  void build(std::span<const Actual> actuals) {
    add_inputs(actuals);
    for (size_t i = 0; i < program_.derived().size(); ++i) {
      const Value* value = program_.derived()[i].value;
      plan_.in_weights.push_back({add_fixed(value), i});
    }
    for (const auto& [value, memory] : program_.packed_constants())
      plan_.in_constants.push_back({add_fixed(value), memory->data()});
    for (const Node* node : program_.schedule()) {
      node_ = node;
      if (node->op == "output") {
        add_output(*node);
      } else if (node->is_foreign()) {
        add_foreign(*node);
      } else if (program_.loose().is_planned_late(*node)) {
        add_late(*node);
      } else {
        plan_node(*this, *node);
      }
      for (const int buffer : touched_) {
        buffers_[buffer].life.last = std::max<size_t>(plan_.steps.size(), 1) - 1;
      }
      touched_.clear();
    }
    place_buffers();
  }

 private:
  enum class Home : uint8_t {
    caller,  // An input.
    fixed,   // A constant or a derived weight.
    arena,
    call,  // Allocated by the call's memory, because a foreign op or the caller will see it.
    late,  // Made by the step itself: a foreign op's result, or a ragged one.
  };

  struct Buffer {
    Home home;
    Lifetime life;
    bool is_output = false;
    std::vector<int> viewed;  // The buffers of which a loose tensor may be a view.
  };

  std::span<const Number> symbols() const override { return plan_.symbols; }

  Tensor read(const Value* value) override {
    if (value->constant && !tensors_[value->id]) {
      plan_.in_constants.push_back({add_fixed(value), value->constant->data()});
    }
    const auto& tensor = tensors_[value->id];
    if (!tensor) fail("%", value->id, " was never computed");
    touched_.push_back(tensor->address.buffer);
    std::ranges::copy(buffers_[tensor->address.buffer].viewed, std::back_inserter(touched_));
    return *tensor;
  }

  Tensor allocate(DType dtype, Layout layout) override {
    require(layout.count() <= kMaxElements, "a tensor of the sizes ", layout.sizes,
            " is too large");
    const int buffer = add_buffer(Home::arena, product(Dims{layout.count(), size_of(dtype)}));
    return {std::move(layout), dtype, {buffer, 0}};
  }

  Tensor ragged_result(const Value* value) override {
    const Tensor tensor{{{0}, {1}}, value->dtype(), {add_buffer(Home::late), 0}, true};
    record(value, tensor);
    return tensor;
  }

  Tensor cache_result(const Value* value, const Layout& layout) override {
    Tensor tensor{layout, value->dtype(), {add_buffer(Home::late), 0}};
    tensor.is_loose = plan_.loose.varies(*value);
    define(value, tensor);
    return tensor;
  }

  void emit(Kernel kernel, double cycles, int64_t scratch_bytes) override {
    plan_.steps.push_back({.node = node_, .kernel = std::move(kernel), .cycles = cycles});
    plan_.scratch_bytes = std::max(plan_.scratch_bytes, round_up(scratch_bytes, kAlignment));
  }

  void record(const Value* value, Tensor tensor) override {
    tensors_[value->id] = std::move(tensor);
  }

  int add_buffer(Home home, int64_t bytes = 0) {
    buffers_.push_back({home, {bytes, plan_.steps.size(), plan_.steps.size()}});
    touched_.push_back(plan_.buffer_count);
    return plan_.buffer_count++;
  }

  int add_fixed(const Value* value) {
    const int buffer = add_buffer(Home::fixed);
    record(value, {Layout::contiguous(sizes(value)), value->dtype(), {buffer, 0}});
    return buffer;
  }

  void add_inputs(std::span<const Actual> actuals) {
    for (size_t i = 0; i < actuals.size(); ++i) {
      const Input& input = program_.graph().inputs()[i];
      const Actual& actual = actuals[i];
      Tensor tensor{{{actual.sizes.begin(), actual.sizes.end()},
                     {actual.strides.begin(), actual.strides.end()}},
                    actual.dtype,
                    {add_buffer(Home::caller), 0}};
      const bool is_left_out =
          input.value != nullptr && input.value->uses.empty() && actual.sizes.empty();
      if (input.value == nullptr || is_left_out) continue;
      if (input.value->is_ragged()) {
        require(tensor.dtype == input.value->dtype() && is_contiguous_vector(actual), "input '",
                input.name, "' is ", tensor.dtype, tensor.sizes,
                ", expected a contiguous vector of ", input.value->dtype());
        record(input.value, {{{0}, {1}}, tensor.dtype, tensor.address, true});
        continue;
      }
      if (!input.value->is_opaque() &&
          (tensor.dtype != input.value->dtype() || tensor.sizes != sizes(input.value))) {
        fail("input '", input.name, "' is ", tensor.dtype, tensor.sizes, ", expected ",
             describe(input.value->type));
      }
      tensor.is_loose = plan_.loose.varies(*input.value);
      record(input.value, tensor);
    }
  }

  void add_late(const Node& node) {
    Plan::Bindings bindings;
    for (const Value* input : node.inputs()) bindings.emplace_back(input, read(input));
    const std::set<int> viewed(touched_.begin(), touched_.end());
    for (const Value* value : node.results) {
      Tensor tensor{Layout::contiguous(sizes(value)), value->dtype()};
      tensor.is_loose = plan_.loose.varies(*value);
      if (tensor.is_loose) {
        tensor.address.buffer = add_buffer(Home::late);
        buffers_.back().viewed.assign(viewed.begin(), viewed.end());
      } else {
        tensor = allocate(tensor.dtype, tensor);
      }
      record(value, tensor);
      bindings.emplace_back(value, tensor);
    }
    plan_.steps.push_back({.node = &node, .bindings = std::move(bindings)});
  }

  Tensor copy_of(const Tensor& tensor, const Layout& layout) {
    Tensor fresh = allocate(tensor.dtype, layout);
    // Even an empty buffer needs a step at which to be allocated.
    if (fresh.count() == 0) emit([](const Call&) {}, 0, 0);
    copy(tensor, fresh);
    return fresh;
  }

  Held held(const Value* value, const Tensor& tensor) const {
    require(!tensor.is_ragged || buffers_[tensor.address.buffer].home == Home::late,
            "only native ops can read a ragged input");
    return {value->is_opaque() && !tensor.is_ragged, tensor};
  }

  void add_foreign(const Node& node) {
    ForeignCall call{&node, &program_.foreign_op(node)};
    for (const Value* input : node.inputs()) {
      Tensor tensor = read(input);
      if (buffers_[tensor.address.buffer].home == Home::fixed)
        tensor = copy_of(tensor, Layout::dense(tensor.sizes, tensor.order()));
      Home& home = buffers_[tensor.address.buffer].home;
      if (home == Home::arena) home = Home::call;
      call.inputs.push_back(held(input, tensor));
    }
    for (const Value* result : node.results) {
      Tensor tensor{{}, result->dtype(), {add_buffer(Home::late), 0}};
      if (!result->is_opaque()) {
        tensor.sizes = sizes(result);
        if (result->traced) tensor.strides = integers(result->traced->strides);
        if (!result->traced || !tensor.is_dense())
          tensor.strides = Layout::contiguous(tensor.sizes).strides;
        buffers_.back().life.bytes = tensor.count() * size_of(tensor.dtype);
      }
      record(result, tensor);
      call.results.push_back({result->is_opaque(), std::move(tensor)});
    }
    plan_.steps.push_back({.node = &node, .foreign = std::move(call)});
  }

  /// A buffer of the call's own that holds exactly `value`, with these strides, and is no other
  /// output.
  Tensor own(const Value* value, const Dims& strides) {
    Tensor tensor = read(value);
    const Layout layout{tensor.sizes, strides};
    require(strides.size() == layout.rank() && layout.is_dense(), "a result's memory has gaps");
    const Buffer& now = buffers_[tensor.address.buffer];
    const bool usable = now.home != Home::caller && now.home != Home::fixed && !now.is_output &&
                        tensor.same_as(layout) && tensor.count() > 0 &&
                        now.life.bytes == tensor.count() * size_of(tensor.dtype);
    tensor = usable ? tensor.view(layout) : copy_of(tensor, layout);
    Home& home = buffers_[tensor.address.buffer].home;
    if (home == Home::arena) home = Home::call;
    return tensor;
  }

  /// output(x), for anything. A tensor may also have: `strides`, to be laid out with them;
  /// `storage`, a number that it shares with the outputs that share its memory; `is_input`, to be
  /// left where it is; and `view` = [sizes, strides, offset], for the caller to get that view of
  /// it. With `is_saved`, it keeps whatever order it lies in. With `window` = [start, length], it
  /// is those positions of a KV cache, where they lie.
  void add_output(const Node& node) {
    if (node["x"].get<Value*>() == nullptr) return plan_.outputs.push_back({.other = node["x"]});
    const Value* value = node["x"].value();
    if (const Argument* window = node.find("window")) {
      require(value->producer != nullptr && value->producer->op == "append",
              "a result is not a cache");
      const Tensor cache = read(value);
      buffers_[cache.address.buffer].is_output = true;
      const std::array range{(*window)[0].expr(), (*window)[1].expr(), value->sizes()[2]};
      return plan_.outputs.push_back({.held = Held{false, cache}, .window = range});
    }
    const Argument* storage = node.find("storage");
    const bool is_input = node.find("is_input") != nullptr;
    Tensor tensor;
    if (value->is_opaque() || is_input) {
      tensor = read(value);
      const Home home = buffers_[tensor.address.buffer].home;
      require(home == Home::caller || home == Home::late, "a result is not where it is said to be");
    } else if (storage != nullptr && shared_.contains(storage->integer())) {
      tensor = shared_[storage->integer()];
    } else if (node.find("is_saved") != nullptr) {
      tensor = own(value, Layout::dense(sizes(value), read(value).order()).strides);
    } else {
      const Argument* strides = node.find("strides");
      tensor = own(value, strides != nullptr ? integers(strides->shape())
                                             : Layout::contiguous(sizes(value)).strides);
      if (storage != nullptr) shared_[storage->integer()] = tensor;
    }
    Buffer& buffer = buffers_[tensor.address.buffer];
    buffer.is_output = true;
    if (const Argument* view = node.find("view")) {
      const Layout layout{integers((*view)[0].shape()), integers((*view)[1].shape())};
      const int64_t offset = integer((*view)[2]);
      require(layout.strides.size() == layout.rank() && offset >= 0 &&
                  (layout.count() == 0 || layout.extent() <= tensor.extent() - offset),
              "a result reaches outside its memory");
      tensor = tensor.view(layout, offset);
    }
    // An opaque tensor is torch's own, which notices writes to what it shares.
    const bool may_share =
        is_input || storage != nullptr || (value->is_opaque() && node.find("is_saved") != nullptr);
    plan_.outputs.push_back({held(value, tensor), {}, buffer.home != Home::call && !may_share});
  }

  void place_buffers() {
    std::vector<Lifetime> lifetimes;
    for (int i = 0; i < plan_.buffer_count; ++i) {
      const Buffer& buffer = buffers_[i];
      // A backward program may be the last to hold an activation.
      if (buffer.home == Home::caller && !buffer.is_output && !plan_.steps.empty())
        plan_.steps.at(buffer.life.last).releases.push_back(i);
      if (buffer.home == Home::caller || buffer.home == Home::fixed) continue;
      if (buffer.home == Home::arena) {
        plan_.in_arena.push_back({i, 0});
        lifetimes.push_back(buffer.life);
        continue;
      }
      if (buffer.home == Home::call)
        plan_.steps.at(buffer.life.first).allocations.emplace_back(i, buffer.life.bytes);
      if (!buffer.is_output) plan_.steps.at(buffer.life.last).releases.push_back(i);
    }
    const ArenaLayout arena = lay_out_arena(lifetimes);
    for (size_t i = 0; i < lifetimes.size(); ++i) plan_.in_arena[i].place = arena.offsets[i];
    plan_.arena_bytes = arena.bytes;
  }

  const Program& program_;
  Plan& plan_;
  const Node* node_ = nullptr;
  std::vector<std::optional<Tensor>> tensors_;  // By value.
  std::vector<Buffer> buffers_;
  std::vector<int> touched_;                    // By the current node.
  std::unordered_map<int64_t, Tensor> shared_;  // By storage.
};

}  // namespace

Plan::Plan(const Program& program, std::span<const Actual> inputs)
    : symbols(bind_symbols(program.graph(), inputs)),
      ragged_inputs(program.ragged_inputs()),
      loose(program.loose()) {
  Planner(program, *this).build(inputs);
}

const Held& Plan::Output::held_in(std::span<const Number> symbols, Held& room) const {
  if (!held) fail("a result is not a tensor");
  if (!window) return *held;
  const auto number = [&](size_t i) { return as_integer((*window)[i].evaluate(symbols)); };
  const int64_t start = number(0);
  const int64_t length = number(1);
  require(start >= 0 && length >= 0 && length <= number(2) - start,
          "a result reaches outside its cache");
  room = *held;
  room.tensor.sizes[2] = length;
  room.tensor.address.bytes += start * room.tensor.strides[2] * size_of(room.tensor.dtype);
  return room;
}

}  // namespace strop
