// Ops that write or add at positions given by a tensor, such as the gradients of those of
// indexing.cpp.
#include <algorithm>
#include <cmath>

#include "passes/lower/lowering.h"
#include "passes/match.h"

namespace strop::lowering {
namespace {

/// The argument self, with values for it and their places, as the scattering ops take them.
struct Scatter {
  Value* x;
  Value* values;
  Argument::List from;
  bool wrap = false;

  Value* written(Lowering& l) const {
    Arguments arguments{{"x", x}, {"values", values}, {"from", from}};
    if (wrap) arguments.emplace_back("wrap", true);
    return l.make("scatter", std::move(arguments));
  }

  /// The result is in float32 or int64.
  Value* combined(Lowering& l, const std::string& kind) const {
    const Scatter wide = in_lane(l);
    if (kind == "sum" && is_floating(x->dtype()))
      return l.scatter_add(wide.x, wide.values, from, wrap);
    return l.make(
        "scatter_reduce",
        {{"x", wide.x}, {"values", wide.values}, {"from", from}, {"wrap", wrap}, {"kind", kind}});
  }

  Scatter in_lane(Lowering& l) const {
    require(is_computable(x->dtype()), "there is no kernel for ", x->dtype());
    const DType lane = is_floating(x->dtype()) ? DType::f32 : DType::i64;
    return {l.cast(x, lane), l.cast(values, lane), from, wrap};
  }

  /// How many values go to each place, for one tensor of positions with all the dimensions. The
  /// result has a size of 1 where the count cannot vary.
  Value* hits(Lowering& l, int64_t dim) const {
    Value* positions = from[dim].value();
    const Value* narrow = operand(made_by(positions, "expand"), "x");
    const Shape given =
        broadcast((narrow != nullptr ? narrow : positions)->sizes(), Shape(x->rank(), 1));
    Shape places = x->sizes();
    Shape listed = values->sizes();
    for (int64_t d = 0; d < x->rank(); ++d) {
      if (d != dim && given[d] == 1 && listed[d] == places[d]) places[d] = listed[d] = 1;
    }
    if (narrow != nullptr) positions = l.reshape(operand(positions->producer, "x"), given);
    const auto all = [&](int64_t number, const Shape& sizes) {
      return l.expand(l.scalar(x->dtype(), number), sizes);
    };
    return Scatter{all(0, places), all(1, listed), along(dim, positions), wrap}.combined(l, "sum");
  }
};

/// Eager refuses another type, and tracing does not always.
Value* like_self(Lowering& l, const std::string& name) {
  require(l.tensor(name)->dtype() == l.dtype(), "its operands are of different types");
  return l.tensor(name);
}

Value* index_of(Lowering& l) {
  const DType type = l.tensor("index")->dtype();
  require(type == DType::i64 || type == DType::i32, "there is no kernel for an index of ", type);
  return at_least_vector(l, l.operand("index", DType::i64));
}

/// For `torch.scatter` and its kin, whose index has a position for each value.
Scatter by_element(Lowering& l) {
  Value* x = at_least_vector(l, l.tensor("self"));
  Value* positions = index_of(l);
  Value* values = l["src"].none() ? l.expand(l.operand("value", l.dtype()), positions->sizes())
                                  : at_least_vector(l, like_self(l, "src"));
  require(positions->rank() == x->rank() && values->rank() == x->rank(),
          "its index has another number of dimensions");
  for (int64_t d = 0; d < x->rank(); ++d) values = l.slice(values, d, 0, positions->sizes()[d]);
  return {x, values, along(l.dim("dim", x->rank()), positions)};
}

/// For `torch.index_add` and its kin, whose index has a position for each slice.
Scatter by_slice(Lowering& l) {
  Value* x = at_least_vector(l, l.tensor("self"));
  Value* positions = index_of(l);
  require(positions->rank() == 1, "its index is not a vector");
  const int64_t dim = l.dim("dim", x->rank());
  const Expr count = positions->sizes()[0];
  const Shape sizes = with_size(x->sizes(), dim, count);
  Value* values = l["source"].none() ? l.expand(l.operand("value", l.dtype()), sizes)
                                     : at_least_vector(l, like_self(l, "source"));
  const auto agree = [&](const Expr& a, const Expr& b) {
    return l.graph().example(a) == l.graph().example(b);
  };
  require(std::ranges::equal(values->sizes(), sizes, agree), "its source is of other sizes");
  for (int64_t d = 0; d < x->rank(); ++d) {
    if (values->sizes()[d] == sizes[d]) continue;
    l.effects.push_back(&l.node("check",
                                {{"condition", Expr::apply("eq", {values->sizes()[d], sizes[d]})},
                                 {"message", "its source is of other sizes"}},
                                {}));
  }
  return {x, values, along(dim, l.reshape(positions, with_size(Shape(x->rank(), 1), dim, count)))};
}

/// What changes no result of this kind.
Expr identity_of(const std::string& kind, DType lane) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (kind == "max") return lane == DType::f32 ? Expr::real(-kInfinity) : INT64_MIN;
  if (kind == "min") return lane == DType::f32 ? Expr::real(kInfinity) : INT64_MAX;
  return kind == "product" ? 1 : 0;
}

/// Reads the arguments reduce and include_self.
Value* reduced(Lowering& l, const Scatter& given) {
  static const std::unordered_map<std::string, std::string> kKinds{
      {"sum", "sum"},          {"add", "sum"},  {"mean", "sum"}, {"prod", "product"},
      {"multiply", "product"}, {"amax", "max"}, {"amin", "min"}};
  const std::string& name = l["reduce"].text();
  require(kKinds.contains(name), "there is no kernel for the reduction '", name, "'");
  const std::string& kind = kKinds.at(name);
  const bool includes_self = l["include_self"].none() || l.flag("include_self");
  Scatter s = given.in_lane(l);
  const DType lane = s.x->dtype();
  if (includes_self && name != "mean") return s.combined(l, kind);
  Value* hits = s.hits(l, l.dim("dim", s.x->rank()));
  if (!includes_self)
    s.x = l.call("where", {l.test("eq", hits, l.scalar(lane, 0)), s.x,
                           l.scalar(lane, identity_of(kind, lane))});
  Value* total = s.combined(l, kind);
  if (name != "mean") return total;
  require(l.dtype() != DType::boolean, "there is no kernel for a mean of booleans");
  // Eager sums and counts in the integers' own type, in which both may wrap.
  const DType type = widened(l.dtype());
  Value* counts = l.cast(includes_self ? l.call("add", {hits, l.scalar(lane, 1)}) : hits, type);
  counts = l.call("where", {l.test("eq", counts, l.scalar(type, 0)), l.scalar(type, 1), counts});
  return l.call(lane == DType::f32 ? "div" : "floor_divide", {l.cast(total, type), counts});
}

Results scatter(Lowering& l) {
  const Scatter s = by_element(l);
  return l["reduce"].none() ? s.written(l) : reduced(l, s);
}

Results index_add(Lowering& l) {
  Scatter s = by_slice(l).in_lane(l);
  Value* alpha = l.cast(l.operand("alpha", widened(l.dtype())), s.x->dtype());
  s.values = l.call("mul", {s.values, alpha});
  return s.combined(l, "sum");
}

Results index_fill(Lowering& l) {
  require(l.tensor("index")->dtype() == DType::i64, "its index is not of int64");
  require(l["value"].get<Value*>() == nullptr || like_self(l, "value")->rank() == 0,
          "its value has dimensions");
  Scatter s = by_slice(l);
  s.wrap = true;
  return s.written(l);
}

Results index_copy(Lowering& l) {
  require(l.tensor("index")->dtype() == DType::i64, "its index is not of int64");
  return by_slice(l).written(l);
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

Value* masked_scatter(Lowering& l, Value* x, Value* mask, Value* values, bool takes_all) {
  return l.make("masked_scatter",
                {{"x", x}, {"mask", mask}, {"values", values}, {"takes_all", takes_all}});
}

/// The index is one mask, which starts at the dimension `first`. In the values, one dimension
/// stands for all of the mask's.
Value* put_by_mask(Lowering& l, Value* x, Value* mask, int64_t first, Value* values) {
  const int64_t end = first + mask->rank();
  require(mask->rank() > 0 && end <= x->rank() &&
              std::ranges::equal(mask->sizes(), std::span(x->sizes()).subspan(first, mask->rank())),
          "its mask may be of other sizes");
  Shape listed = x->sizes();
  listed.erase(listed.begin() + first + 1, listed.begin() + end);
  require(values->rank() <= std::ssize(listed), "its values have more dimensions");
  Shape given = values->sizes();
  given.insert(given.begin(), listed.size() - given.size(), 1);
  const auto spread_mask = [&](int64_t start) {
    Shape sizes = mask->sizes();
    sizes.resize(x->rank() - start, 1);
    return l.reshape(mask, sizes);
  };
  if (given[first] == 1) {
    given.insert(given.begin() + first, mask->rank() - 1, 1);
    values = l.expand(l.reshape(values, given), x->sizes());
  } else {
    // With the mask's dimensions in front, the values come in the order in which they are needed.
    const auto rotated = [&](Value* v, int64_t middle, int64_t last) {
      Dims dims = natural_order(v->rank());
      std::rotate(dims.begin(), dims.begin() + middle, dims.begin() + last);
      return l.permute(v, dims);
    };
    listed[first] = given[first];
    values = rotated(l.expand(l.reshape(values, given), listed), first, first + 1);
    values = rotated(masked_scatter(l, rotated(x, first, end), spread_mask(0), values, true),
                     mask->rank(), end);
    if (!l.flag("accumulate")) return values;
  }
  if (l.flag("accumulate"))
    values = x->dtype() == DType::boolean ? l.call("where", {values, values, x})
                                          : l.call("add", {x, values});
  return l.call("where", {spread_mask(first), values, x});
}

/// Makes one of the dimensions [first, end) of the values, along which the positions vary. So the
/// last of a place's values in row-major order stays, however they lie in memory.
void join_listed(Lowering& l, Scatter& s, int64_t first, int64_t end) {
  const Shape sizes = s.values->sizes();
  const auto joined = [&](Value* v, Shape all) {
    v = l.expand(v, all);
    all[first] = product(std::span(all).subspan(first, end - first));
    all.erase(all.begin() + first + 1, all.begin() + end);
    return l.reshape(v, all);
  };
  Shape listed(sizes.size(), 1);
  std::copy(sizes.begin() + first, sizes.begin() + end, listed.begin() + first);
  for (Argument& entry : s.from) {
    if (entry.get<Value*>() != nullptr) {
      entry = joined(entry.value(), listed);
    } else if (entry.integer() >= end) {
      entry = entry.integer() - (end - first - 1);
    }
  }
  s.values = joined(s.values, sizes);
}

Results index_put(Lowering& l) {
  Value* x = l.tensor("self");
  Value* values = like_self(l, "values");
  std::vector<Value*> indices;
  l["indices"].for_each<Value*>([&](Value* index) { indices.push_back(index); });
  if (indices.size() == 1 && indices[0]->dtype() == DType::boolean) {
    const Argument::List& all = l["indices"].list();
    return put_by_mask(l, x, indices[0],
                       std::ranges::find_if_not(all, &Argument::none) - all.begin(), values);
  }
  Shape listed;
  for (const Value* index : indices) listed = broadcast(listed, index->sizes());
  const int64_t rank = x->rank() - std::ssize(indices) + std::ssize(listed);
  require(values->rank() <= rank, "its values have more dimensions");
  Scatter s{x, values, numpy_index(l, x, rank), true};
  Shape sizes(rank, 1);
  Dims indexed = natural_order(rank);
  for (int64_t d = 0; d < x->rank(); ++d) {
    if (const auto* positions = s.from[d].get<Value*>()) {
      sizes = broadcast(sizes, (*positions)->sizes());
    } else {
      sizes[s.from[d].integer()] = x->sizes()[d];
      std::erase(indexed, s.from[d].integer());
    }
  }
  s.values = l.expand(values, sizes);
  if (l.flag("accumulate")) return s.combined(l, "sum");
  if (indexed.size() > 1) join_listed(l, s, indexed.front(), indexed.back() + 1);
  return s.written(l);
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

/// Has the arguments of a bag's gradient, and gives a row of it for each id.
constexpr const char* kBagRows = "strop.bag_rows.default";

bool is_plain_bag_gradient(const Node& node) {
  const bool is_of_table = node.op == "aten._embedding_bag_backward.default" || node.op == kBagRows;
  if (!is_of_table && node.op != "aten._embedding_bag_per_sample_weights_backward.default")
    return false;
  for (const char* name : {"grad", "indices", "offsets", "per_sample_weights"}) {
    const Argument* given = node.find(name);
    if (given != nullptr && !given->none() && given->value()->is_opaque()) return false;
  }
  if (node.result()->is_opaque() && !(is_of_table && node["sparse"].flag())) return false;
  if (!is_of_table) return is_real(node.result()->dtype()) && !node["weight"].value()->is_opaque();
  return is_real(node["grad"].value()->dtype()) && node["mode"].integer() != 2 &&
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

Value* bag_rows(Lowering& l) {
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
  return values;
}

Results bag_gradient(Lowering& l) {
  Value* ids = l.operand("indices", DType::i64);
  return l.add_at(l.zeros(l.sizes()), 0, ids, without_padding(l, ids, bag_rows(l)));
}

/// The engine computes the rows of a sparse gradient, and torch only makes a tensor of them.
void split_sparse_bag_gradient(Graph& graph, Node& node) {
  const Value* grad = node["grad"].value();
  const Type type{grad->dtype(), {node["indices"].value()->sizes().at(0), grad->sizes().at(1)}};
  const Node& rows = graph.add_node(kBagRows, node.arguments(), {type}, node.path, &node);
  const Node& tensor = graph.add_node("aten.embedding_sparse_backward.default",
                                      {{"grad", rows.result()},
                                       {"indices", node["indices"]},
                                       {"num_weights", node["num_weights"]},
                                       {"padding_idx", node["padding_idx"]},
                                       {"scale_grad_by_freq", false}},
                                      node.types(), node.path, &node);
  graph.replace(node.result(), tensor.result());
  graph.erase(node);
}

}  // namespace

void drop_bag_leftovers(Graph& graph) {
  for (Node* node : graph.snapshot()) {
    if (!is_plain_bag_gradient(*node)) continue;
    for (const char* name : {"offset2bag", "bag_size", "maximum_indices"}) {
      if (node->find(name) != nullptr) graph.set(*node, name, {});
    }
    if (node->result()->is_opaque()) split_sparse_bag_gradient(graph, *node);
  }
}

void add_scattering(Rules& rules) {
  rules.add({"index_add"}, index_add);
  rules.add({"index_copy"}, index_copy);
  rules.add({"histc"}, histogram);
  rules.add({"index_fill"}, index_fill);
  rules.add({"index_reduce"}, [](Lowering& l) { return reduced(l, by_slice(l)); });
  rules.add({"scatter", "scatter_reduce"}, scatter);
  rules.add({"scatter_add"}, [](Lowering& l) { return by_element(l).combined(l, "sum"); });
  rules.add({"masked_scatter"}, [](Lowering& l) {
    require(l.tensor("mask")->dtype() == DType::boolean, "its mask is not of booleans");
    return masked_scatter(l, l.expand(l.tensor("self"), l.sizes()), l.tensor("mask"),
                          like_self(l, "source"), false);
  });
  rules.add({"index_put", "_unsafe_index_put"}, index_put);
  rules.add({"embedding_dense_backward"}, embedding_gradient);
  rules.add({"_embedding_bag_backward"}, bag_gradient);
  rules.add({"strop.bag_rows"}, [](Lowering& l) {
    l.ignore({"padding_idx"});
    return bag_rows(l);
  });
  rules.add({"_embedding_bag_per_sample_weights_backward"}, sample_weights_gradient);
}

}  // namespace strop::lowering
