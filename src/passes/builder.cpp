#include "passes/builder.h"

#include "kernels/map.h"

namespace strop {

Shape broadcast(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t d = 0; d < shorter.size(); ++d) {
    Expr& size = result[result.size() - shorter.size() + d];
    const Expr& other = shorter[d];
    if (size == other || other == 1) continue;
    if (size != 1 && other.constant()) {
      size = other;
    } else {
      size = Expr::apply("if", {Expr::apply("eq", {size, 1}), other, size});
    }
  }
  return result;
}

Node& Builder::node(std::string op, Arguments arguments, const std::vector<Type>& results) {
  for (const Type& type : results) {
    require(type.sizes.size() <= kMaxRank, "it would take more than ", kMaxRank, " dimensions");
  }
  if (is_half(arithmetic_) && op_named(op).multiplies())
    arguments.emplace_back("arithmetic", std::string(name_of(arithmetic_)));
  Node& added = graph_.add_node(std::move(op), std::move(arguments), results, path_, before_);
  if (before_ != nullptr) added.checkpoint = before_->checkpoint;
  return added;
}

Value* Builder::add(std::string op, Arguments arguments, DType dtype, Shape sizes) {
  return node(std::move(op), std::move(arguments), {{dtype, std::move(sizes)}}).result();
}

std::vector<Value*> Builder::make_all(std::string op, Arguments arguments, size_t most) {
  const Op& definition = op_named(op);
  require(definition.results != nullptr, "the types of its results must be given");
  Types types = definition.results({arguments});
  types.resize(std::min(types.size(), most));
  return node(std::move(op), std::move(arguments), types).results;
}

Value* Builder::make(std::string op, Arguments arguments) {
  return make_all(std::move(op), std::move(arguments), 1).at(0);
}

Value* Builder::scalar(DType dtype, const Expr& value) {
  require(is_computable(dtype), "there is no kernel for ", dtype);
  if (value.symbols_needed() > 0) return add("scalar", {{"value", value}}, dtype, {});
  const auto element = std::make_shared<const Memory>(size_of(dtype));
  store_number(dtype, value.evaluate({}), element->data());
  return graph_.add_constant({dtype, {}}, element);
}

Value* Builder::vector(std::span<const float> numbers) {
  const auto memory = std::make_shared<const Memory>(4 * std::ssize(numbers));
  std::ranges::copy(std::as_bytes(numbers), memory->data());
  return graph_.add_constant({DType::f32, {std::ssize(numbers)}}, memory);
}

Value* Builder::arange(const Expr& count, const Expr& start, const Expr& step) {
  return add("arange", {{"start", start}, {"step", step}}, DType::i64, {count});
}

Value* Builder::apply(const std::string& function, const std::vector<Value*>& operands,
                      DType dtype) {
  const kernels::Function* facts = kernels::find_function(function);
  require(facts != nullptr && facts->arity == std::ssize(operands), "there is no such ", function);
  Arguments arguments;
  Shape sizes;
  for (Value* operand : operands) {
    // Python's floats arrive as float64 tensors, so those can at least become float32.
    const bool narrows =
        function == "cast" && operand->dtype() == DType::f64 && dtype == DType::f32;
    require(is_computable(operand->dtype()) || narrows, "there is no kernel for ",
            operand->dtype());
    arguments.emplace_back(std::string(1, static_cast<char>('a' + arguments.size())),
                           function == "cast" ? operand : widen(operand));
    sizes = broadcast(sizes, operand->sizes());
  }
  require(is_computable(dtype), "there is no kernel for ", dtype);
  require(facts->accepts(operands.back()->dtype()), "there is no kernel for ",
          operands.back()->dtype());
  return add(function, std::move(arguments), dtype, std::move(sizes));
}

Value* Builder::call(const std::string& function, const std::vector<Value*>& operands) {
  return apply(function, operands, widened(operands.back()->dtype()));
}

Value* Builder::test(const std::string& function, Value* a, Value* b) {
  return apply(function, {exactly(a), exactly(b)}, DType::boolean);
}

Value* Builder::cast(Value* x, DType dtype) {
  if (x->dtype() == dtype) return x;
  if (dtype == DType::boolean) return test("ne", x, scalar(x->dtype(), 0));
  // Half precision is only ever made from float32, and only ever becomes that.
  if (dtype != DType::f32 && (is_half(x->dtype()) || is_half(dtype)))
    x = is_half(dtype) ? cast(x, DType::f32) : exactly(x);
  return apply("cast", {x}, dtype);
}

Value* Builder::widen(Value* x) { return x != nullptr ? cast(x, widened(x->dtype())) : nullptr; }

Value* Builder::exactly(Value* x) {
  Value* wide = widen(x);
  if (wide != x) graph_.set(*wide->producer, "is_exact", true);
  return wide;
}

Value* Builder::store_as(Value* x, DType dtype) {
  Value* stored = cast(x, dtype);
  if (stored != x && is_half(dtype)) graph_.set(*stored->producer, "is_implicit", true);
  return stored;
}

Value* Builder::view_like(const Node& view, Value* x) {
  Value* result = add(view.op, view.arguments(), x->dtype(), view.result()->sizes());
  graph_.set(*result->producer, "x", x);
  return result;
}

Value* Builder::reshape(Value* x, Shape sizes) {
  return x->sizes() == sizes ? x : add("reshape", {{"x", x}}, x->dtype(), std::move(sizes));
}

Value* Builder::expand(Value* x, Shape sizes) {
  return x->sizes() == sizes ? x : add("expand", {{"x", x}}, x->dtype(), std::move(sizes));
}

Value* Builder::permute(Value* x, const Dims& dims) {
  if (dims == natural_order(x->rank())) return x;
  return make("permute", {{"x", x}, {"dims", dims}});
}

Value* Builder::transpose(Value* x, int64_t a, int64_t b) {
  if (a == b) return x;
  Dims dims = natural_order(x->rank());
  std::swap(dims.at(a), dims.at(b));
  return permute(x, dims);
}

Value* Builder::slice(Value* x, int64_t dim, const Expr& start, const Expr& length,
                      const Expr& step) {
  if (length == x->sizes().at(dim)) return x;
  return add("slice", {{"x", x}, {"dim", dim}, {"start", start}, {"step", step}}, x->dtype(),
             with_size(x->sizes(), dim, length));
}

Value* Builder::concat(const std::vector<Value*>& parts, int64_t dim) {
  if (parts.size() == 1) return parts[0];
  return make("concat", {{"parts", parts}, {"dim", dim}});
}

Value* Builder::reduce(const std::string& kind, Value* x, const Dims& dims) {
  const DType lane = is_floating(x->dtype()) ? DType::f32 : DType::i64;
  require(is_computable(x->dtype()), "there is no kernel for ", x->dtype());
  return cast(make("reduce", {{"x", cast(x, lane)}, {"dims", dims}, {"kind", kind}}),
              widened(x->dtype()));
}

Value* Builder::mean(Value* x, const Dims& dims) {
  return call("div", {reduce("sum", x, dims), scalar(widened(x->dtype()), count_along(x, dims))});
}

Expr count_along(const Value* x, const Dims& dims) {
  Expr count = 1;
  for (const int64_t dim : dims) count = count * x->sizes().at(dim);
  return count;
}

std::pair<Shape, Argument::List> Builder::taken(const Value* x, int64_t dim, Value* positions) {
  const Shape& before = x->sizes();
  Shape sizes(before.begin(), before.begin() + dim);
  sizes.insert(sizes.end(), positions->sizes().begin(), positions->sizes().end());
  sizes.insert(sizes.end(), before.begin() + dim + 1, before.end());
  Shape spread = positions->sizes();
  spread.resize(sizes.size() - dim, 1);
  Argument::List from;
  for (int64_t d = 0; d < x->rank(); ++d)
    from.emplace_back(d < dim ? d : d + positions->rank() - 1);
  from.at(dim) = reshape(cast(positions, DType::i64), spread);
  return {std::move(sizes), std::move(from)};
}

Value* Builder::take(Value* x, int64_t dim, Value* positions, bool wrap) {
  const auto [sizes, from] = taken(x, dim, positions);
  return add("gather", {{"x", x}, {"from", from}, {"wrap", wrap}}, x->dtype(), sizes);
}

Value* Builder::add_at(Value* x, int64_t dim, Value* positions, Value* values) {
  const auto [sizes, from] = taken(x, dim, positions);
  return scatter_add(x, reshape(values, sizes), from);
}

Value* Builder::scatter_add(Value* x, Value* values, const Argument::List& from, bool wrap) {
  return make("scatter_add", {{"x", x}, {"values", values}, {"from", from}, {"wrap", wrap}});
}

Value* Builder::linear(Value* x, Value* weight, Value* bias) {
  Value* out = make("linear",
                    {{"x", x}, {"weights", std::vector{weight}}, {"epilogues", Argument::List(1)}});
  return bias != nullptr ? call("add", {out, bias}) : out;
}

Value* Builder::norm(Value* x, Value* weight, Value* bias, double epsilon, bool centre) {
  return make("norm", {{"x", x},
                       {"addend", {}},
                       {"weight", weight},
                       {"bias", bias},
                       {"epsilon", epsilon},
                       {"centre", centre}});
}

}  // namespace strop
