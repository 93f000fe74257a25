#pragma once

#include <string>
#include <vector>

#include "ops/op.h"

namespace strop {

/// Adds native nodes in front of a node, on behalf of its module, and works out their types.
class Builder {
 public:
  /// With no node, it appends to the graph.
  explicit Builder(Graph& graph, const Node* before = nullptr)
      : graph_(graph), before_(before), path_(before != nullptr ? before->path : "") {}

  Graph& graph() const { return graph_; }
  /// For an op whose definition gives the types of its results: a node with the first of them.
  Value* make(std::string op, Arguments arguments);
  /// The same, with them all, or with the first `most`.
  std::vector<Value*> make_all(std::string op, Arguments arguments, size_t most = SIZE_MAX);
  /// These take the results' types as given.
  Node& node(std::string op, Arguments arguments, const std::vector<Type>& results);
  Value* add(std::string op, Arguments arguments, DType dtype, Shape sizes);

  /// A tensor with no dimensions.
  Value* scalar(DType dtype, const Expr& value);
  Value* real(double value) { return scalar(DType::f32, Expr::real(value)); }
  Value* vector(std::span<const float> numbers);
  Value* arange(const Expr& count, const Expr& start = 0, const Expr& step = 1);

  /// An elementwise function of kernels/functions-inl.h. The result has the type of the last
  /// operand, or float32 if that is in half precision; see keep_float32.cpp.
  Value* call(const std::string& function, const std::vector<Value*>& operands);
  /// A comparison. It sees operands in half precision `exactly`.
  Value* test(const std::string& function, Value* a, Value* b);
  Value* cast(Value* x, DType dtype);
  /// From half precision to float32; any other value, or null, stays as it is. It may later turn
  /// out to be the number that was rounded, unless it is wanted `exactly`.
  Value* widen(Value* x);
  Value* exactly(Value* x);
  /// A cast that only gives a result its type, and is left out where nothing needs it stored.
  Value* store_as(Value* x, DType dtype);

  /// What a view node does, to a value of any type.
  Value* view_like(const Node& view, Value* x);
  Value* reshape(Value* x, Shape sizes);
  Value* expand(Value* x, Shape sizes);
  Value* permute(Value* x, const Dims& dims);
  Value* transpose(Value* x, int64_t a, int64_t b);
  Value* slice(Value* x, int64_t dim, const Expr& start, const Expr& length, const Expr& step = 1);
  Value* concat(const std::vector<Value*>& parts, int64_t dim);

  /// These keep the reduced dimensions, with size 1, and widen half precision.
  Value* reduce(const std::string& kind, Value* x, const Dims& dims);
  Value* mean(Value* x, const Dims& dims);

  /// The entries of `x` at `positions` along `dim`, which the dimensions of `positions` replace.
  Value* take(Value* x, int64_t dim, Value* positions, bool wrap = false);
  /// `x`, plus each slice of `values` at the position from which `take` would have read it.
  Value* add_at(Value* x, int64_t dim, Value* positions, Value* values);
  Value* scatter_add(Value* x, Value* values, const Argument::List& from, bool wrap = false);
  Value* zeros(Shape sizes) { return expand(real(0), std::move(sizes)); }

  /// x times a depth x cols weight, plus an optional bias.
  Value* linear(Value* x, Value* weight, Value* bias = nullptr);
  /// Along the last dimension. The weight and the bias are optional.
  Value* norm(Value* x, Value* weight, Value* bias, double epsilon, bool centre);

 protected:
  /// What the products that it adds may round their operands to.
  DType arithmetic_ = DType::f32;

 private:
  /// The sizes of what `take` gives, and the argument from of its node.
  std::pair<Shape, Argument::List> taken(const Value* x, int64_t dim, Value* positions);
  Value* apply(const std::string& function, const std::vector<Value*>& operands, DType dtype);

  Graph& graph_;
  const Node* before_;
  std::string path_;
};

Shape broadcast(const Shape& a, const Shape& b);

/// How many elements a reduction over `dims` takes in.
Expr count_along(const Value* x, const Dims& dims);

}  // namespace strop
