// Ops that write or add at positions given by a tensor, such as the gradients of those of
// indexing.cpp.
#include <cmath>

#include "passes/lower/lowering.h"

namespace strop::lowering {
namespace {

Results index_add(Lowering& l) {
  Value* x = l.floats("self");
  require(x->rank() > 0, "it has no dimensions");
  Value* values = l.call("mul", {l.floats("source"), l.operand("alpha", DType::f32)});
  return l.add_at(x, l.dim("dim", x->rank()), l.tensor("index"), values);
}

Results index_copy(Lowering& l) {
  Value* x = l.tensor("self");
  Value* values = l.tensor("source");
  Value* index = l.tensor("index");
  require(x->rank() > 0 && values->rank() == x->rank() && index->rank() == 1,
          "there is no kernel for a tensor with no dimensions");
  require(values->dtype() == x->dtype() && index->dtype() == DType::i64,
          "its operands are of different types");
  const int64_t dim = l.dim("dim", x->rank());
  require(values->sizes() == with_size(x->sizes(), dim, index->sizes()[0]),
          "its source may be of other sizes");
  Value* positions = l.reshape(index, with_size(Shape(x->rank(), 1), dim, index->sizes()[0]));
  return l.make("scatter", {{"x", x}, {"values", values}, {"from", along(dim, positions)}});
}

/// What is out of range is counted in one more bin.
Results histogram(Lowering& l) {
  Value* x = l.tensor("self");
  const auto low = static_cast<float>(l["min"].real());
  const auto high = static_cast<float>(l["max"].real());
  require(x->dtype() == DType::f32, "there is no kernel for ", x->dtype());
  require(low < high && std::isfinite(high - low), "there is no kernel unless its range is given");
  x = l.reshape(x, {product(x->sizes())});
  const int64_t count = l["bins"].integer();
  Value* bins = l.real(static_cast<double>(count));
  Value* place =
      l.call("div", {l.call("mul", {l.call("sub", {x, l.real(low)}), bins}), l.real(high - low)});
  place = l.call("minimum", {place, l.real(static_cast<double>(count - 1))});
  place = l.call("where", {l.test("le", x, l.real(high)), place, bins});
  place = l.call("where", {l.test("le", l.real(low), x), place, bins});
  Value* counts =
      l.add_at(l.zeros({count + 1}), 0, l.cast(place, DType::i64), l.expand(l.real(1), x->sizes()));
  return l.slice(counts, 0, 0, count);
}

Results scatter_add(Lowering& l) {
  Value* x = l.floats("self");
  Value* positions = l.operand("index", DType::i64);
  Value* values = l.floats("src");
  require(x->rank() > 0 && positions->rank() == x->rank() && values->rank() == x->rank(),
          "its index has another number of dimensions");
  for (int64_t d = 0; d < x->rank(); ++d) values = l.slice(values, d, 0, positions->sizes()[d]);
  return l.scatter_add(x, values, along(l.dim("dim", x->rank()), positions));
}

Results index_put(Lowering& l) {
  require(l.flag("accumulate"), "there is no kernel for it unless it accumulates");
  Value* x = l.floats("self");
  Value* values = l.floats("values");
  Shape listed;
  int64_t rank = x->rank();
  l["indices"].for_each<Value*>([&](const Value* index) {
    listed = broadcast(listed, index->sizes());
    --rank;
  });
  rank += std::ssize(listed);
  require(values->rank() <= rank, "its values have more dimensions");
  const Argument::List from = numpy_index(l, x, rank);
  Shape sizes(rank, 1);
  for (int64_t d = 0; d < x->rank(); ++d) {
    if (const auto* positions = from[d].get<Value*>()) {
      sizes = broadcast(sizes, (*positions)->sizes());
    } else {
      sizes[from[d].integer()] = x->sizes()[d];
    }
  }
  return l.scatter_add(x, l.expand(values, sizes), from, true);
}

/// Zeros the rows of `values` whose id is the argument padding_idx.
Value* without_padding(Lowering& l, Value* ids, Value* values) {
  if (l["padding_idx"].expr() == -1) return values;
  Shape sizes = ids->sizes();
  sizes.emplace_back(1);
  return l.call("where", {l.test("eq", l.reshape(ids, sizes), l.operand("padding_idx", DType::i64)),
                          l.real(0), values});
}

Results embedding_gradient(Lowering& l) {
  l.ignore({"num_weights"});
  require(!l.flag("scale_grad_by_freq"), "there is no kernel for scaling by frequency");
  Value* ids = l.operand("indices", DType::i64);
  return l.add_at(l.zeros(l.sizes()), 0, ids, without_padding(l, ids, l.floats("grad_output")));
}

bool is_plain_bag_gradient(const Node& node) {
  const bool is_of_table = node.op == "aten._embedding_bag_backward.default";
  if (!is_of_table && node.op != "aten._embedding_bag_per_sample_weights_backward.default")
    return false;
  for (const Value* value :
       {node["grad"].value(), node["indices"].value(), node["offsets"].value(), node.result()}) {
    if (value->is_opaque()) return false;
  }
  if (!is_of_table) return is_real(node.result()->dtype()) && !node["weight"].value()->is_opaque();
  return is_real(node.result()->dtype()) && node["mode"].integer() != 2 && !node["sparse"].flag() &&
         !node["scale_grad_by_freq"].flag();
}

/// An id's bag is the last that starts at or before it.
Value* bags_of(Lowering& l, const Expr& count) {
  require(is_plain_bag_gradient(l.source()), "there is no kernel for this kind of bag");
  Value* offsets = l.tensor("offsets");
  Value* starts = l.add_at(l.zeros({count + 1}), 0, offsets, l.expand(l.real(1), offsets->sizes()));
  Value* bags = l.make("running_sum", {{"x", l.cast(starts, DType::i64)}, {"dim", 0}});
  return l.call("sub", {l.slice(bags, 0, 0, count), l.scalar(DType::i64, 1)});
}

Results sample_weights_gradient(Lowering& l) {
  l.ignore({"mode"});
  Value* ids = l.operand("indices", DType::i64);
  Value* grad = l.take(l.floats("grad"), 0, bags_of(l, ids->sizes().at(0)));
  Value* products = l.call("mul", {grad, l.take(l.tensor("weight"), 0, ids)});
  return without_padding(l, ids, l.reduce("sum", products, {1}));
}

Results bag_gradient(Lowering& l) {
  l.ignore({"num_weights", "sparse", "scale_grad_by_freq"});
  Value* grad = l.floats("grad");
  Value* ids = l.operand("indices", DType::i64);
  const Expr count = ids->sizes().at(0);
  Value* bags = bags_of(l, count);
  if (l["mode"].integer() == 1) {
    Value* members = without_padding(l, ids, l.expand(l.real(1), {count, 1}));
    grad = l.call("div", {grad, l.add_at(l.zeros({grad->sizes()[0], 1}), 0, bags, members)});
  }
  Value* values = l.take(grad, 0, bags);
  if (Value* weights = l.floats("per_sample_weights"))
    values = l.call("mul", {values, l.reshape(weights, {count, 1})});
  return l.add_at(l.zeros(l.sizes()), 0, ids, without_padding(l, ids, values));
}

}  // namespace

void drop_bag_leftovers(Graph& graph) {
  for (Node* node : graph.snapshot()) {
    if (!is_plain_bag_gradient(*node)) continue;
    for (const char* name : {"offset2bag", "bag_size", "maximum_indices"}) {
      if (node->find(name) != nullptr) graph.set(*node, name, {});
    }
  }
}

void add_scattering(Rules& rules) {
  rules.add({"index_add"}, index_add);
  rules.add({"index_copy"}, index_copy);
  rules.add({"histc"}, histogram);
  rules.add({"scatter_add"}, scatter_add);
  rules.add({"index_put", "_unsafe_index_put"}, index_put);
  rules.add({"embedding_dense_backward"}, embedding_gradient);
  rules.add({"_embedding_bag_backward"}, bag_gradient);
  rules.add({"_embedding_bag_per_sample_weights_backward"}, sample_weights_gradient);
}

}  // namespace strop::lowering
