// Ops that make tensors from numbers, or rearrange elements at positions that no data decides.
#include "passes/lower/lowering.h"

namespace strop::lowering {
namespace {

Rule filled_with(const std::function<Value*(Lowering&)>& element) {
  return [element](Lowering& l) {
    l.ignore({"self", "size", "stride", "dtype"});
    return l.expand(element(l), l.sizes());
  };
}

Results arange(Lowering& l) {
  l.ignore({"end", "dtype"});
  const Expr start = l["start"].none() ? 0 : l.number("start");
  const Expr step = l["step"].none() ? 1 : l.number("step");
  const DType lane = is_floating(l.dtype()) ? DType::f32 : DType::i64;
  for (const Expr& number : {start, step}) {
    require(lane == DType::f32 || std::holds_alternative<int64_t>(l.graph().example(number)),
            "it counts integers by real steps");
  }
  return l.cast(l.add("arange", {{"start", start}, {"step", step}}, lane, l.sizes()), l.dtype());
}

Results join(Lowering& l) {
  const int64_t dim = l.dim("dim", std::ssize(l.sizes()));
  std::vector<Value*> parts;
  for (Value* part : l["tensors"].values()) {
    if (l.name() == "stack") {
      part = l.reshape(part, with_size(l.sizes(), dim, 1));
    } else if (part->sizes() == Shape{0} || part->rank() != std::ssize(l.sizes()) ||
               part->sizes()[dim] == 0) {
      continue;  // An empty vector may stand for an empty tensor of any shape.
    }
    parts.push_back(l.cast(part, l.dtype()));
  }
  // The first step of a KV cache, for grow_caches.cpp to find.
  if (l.purpose == Purpose::inference && parts.size() == 1 && l.sizes().size() == 4 && dim == 2 &&
      l["tensors"].list().size() == 2)
    return l.make("concat", {{"parts", parts}, {"dim", dim}});
  return parts.empty() ? l.expand(l.scalar(l.dtype(), 0), l.sizes()) : l.concat(parts, dim);
}

Results repeat(Lowering& l) {
  Value* x = l.tensor("self");
  const Shape repeats = l["repeats"].shape();
  Shape sizes(repeats.size() - x->rank(), 1);
  sizes.insert(sizes.end(), x->sizes().begin(), x->sizes().end());
  Shape narrow;
  Shape wide;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (repeats[d] != 1) {
      narrow.emplace_back(1);
      wide.push_back(repeats[d]);
    }
    narrow.push_back(sizes[d]);
    wide.push_back(sizes[d]);
  }
  return l.expand(l.reshape(x, narrow), wide);
}

Results roll(Lowering& l) {
  Value* x = l.tensor("self");
  Dims dims = l["dims"].integers();
  if (dims.empty() || x->rank() == 0) {
    x = l.reshape(x, {product(x->sizes())});
    dims = {0};
  }
  for (size_t i = 0; i < dims.size(); ++i) {
    const int64_t dim = Lowering::wrap_dim(dims[i], x->rank());
    const Shape sizes = x->sizes();
    const Expr shift =
        Expr::apply("mod", {l["shifts"][i].expr(), Expr::apply("max", {sizes[dim], 1})});
    const Expr rest = sizes[dim] - shift;
    x = l.add("concat",
              {{"parts", std::vector{l.slice(x, dim, rest, shift), l.slice(x, dim, 0, rest)}},
               {"dim", dim}},
              x->dtype(), sizes);
  }
  return x;
}

Results flip(Lowering& l) {
  Value* x = l.tensor("self");
  for (const int64_t given : l["dims"].integers()) {
    if (x->rank() == 0) break;
    const int64_t dim = Lowering::wrap_dim(given, x->rank());
    x = l.take(x, dim, l.arange(x->sizes()[dim], x->sizes()[dim] - 1, -1));
  }
  return x;
}

/// Negative padding crops.
Results pad_with_constant(Lowering& l) {
  Value* x = l.tensor("self");
  const Shape amounts = l["pad"].shape();
  Shape before(x->rank(), 0);
  for (size_t i = 0; i < amounts.size(); i += 2) {
    const int64_t dim = x->rank() - 1 - static_cast<int64_t>(i / 2);
    const Expr front = Expr::apply("min", {amounts[i], 0});
    const Expr back = Expr::apply("min", {amounts[i + 1], 0});
    x = l.slice(x, dim, front * -1, x->sizes()[dim] + front + back);
    before[dim] = Expr::apply("max", {amounts[i], 0});
  }
  return l.add("pad", {{"x", x}, {"before", before}, {"border", l.operand("value", l.dtype())}},
               l.dtype(), l.sizes());
}

Results pad_with_edges(Lowering& l) {
  Value* x = l.tensor("self");
  const Shape amounts = l["padding"].shape();
  for (size_t i = 0; i < amounts.size(); i += 2) {
    const int64_t dim = x->rank() - 1 - static_cast<int64_t>(i / 2);
    Value* last = l.scalar(DType::i64, x->sizes()[dim] - 1);
    Value* at = l.arange(l.sizes()[dim], amounts[i] * -1);
    at = l.name().starts_with("reflection")
             ? l.call("sub", {last, l.call("abs", {l.call("sub", {last, l.call("abs", {at})})})})
             : l.call("minimum", {l.call("relu", {at}), last});
    x = l.take(x, dim, at);
  }
  return x;
}

Results triangle(Lowering& l) {
  Value* x = l.tensor("self");
  const Expr& rows = x->sizes().at(x->rank() - 2);
  Value* row = l.reshape(l.arange(rows, l["diagonal"].expr()), {rows, 1});
  Value* col = l.arange(x->sizes().back());
  return l.call("where", {l.name() == "tril" ? l.test("le", col, row) : l.test("le", row, col), x,
                          l.scalar(l.dtype(), 0)});
}

/// What a write to a slice becomes in a functional graph. A slice's gradient is written to zeros.
Results overwrite(Lowering& l) {
  l.ignore({"end", "input_sizes"});
  const bool is_gradient = l["self"].none();
  Value* x = is_gradient ? l.expand(l.scalar(l.dtype(), 0), l.sizes()) : l.tensor("self");
  Value* part = l.operand(is_gradient ? "grad_output" : "src", l.dtype());
  const int64_t dim = l.dim("dim", x->rank());
  const Expr& size = x->sizes()[dim];
  const bool is_select = l.name().starts_with("select");
  if (is_select) part = l.reshape(part, with_size(x->sizes(), dim, 1));
  require(part->rank() == x->rank(), "its source is broadcast");
  return l.add(
      "overwrite",
      {{"x", x},
       {"part", part},
       {"dim", dim},
       {"start", is_select ? from_front(l["index"].expr(), size) : slice_start(l["start"], size)},
       {"step", is_select ? 1 : l["step"].expr()}},
      l.dtype(), l.sizes());
}

Results shuffle_pixels(Lowering& l) {
  Value* x = l.tensor("self");
  const bool spreads = l.name() == "pixel_shuffle";
  const Expr factor = l[spreads ? "upscale_factor" : "downscale_factor"].expr();
  const Shape& deep = spreads ? x->sizes() : l.sizes();
  const size_t rank = deep.size();
  const Expr planes = product(std::span(spreads ? l.sizes() : x->sizes()).first(rank - 2));
  if (spreads)
    return l.permute(l.reshape(x, {planes, factor, factor, deep[rank - 2], deep[rank - 1]}),
                     {0, 3, 1, 4, 2});
  return l.permute(l.reshape(x, {planes, deep[rank - 2], factor, deep[rank - 1], factor}),
                   {0, 2, 4, 1, 3});
}

}  // namespace

void add_movement(Rules& rules) {
  rules.add({"zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty",
             "new_empty_strided"},
            filled_with([](Lowering& l) { return l.scalar(l.dtype(), 0); }));
  rules.add({"ones", "ones_like", "new_ones"},
            filled_with([](Lowering& l) { return l.scalar(l.dtype(), 1); }));
  rules.add({"full", "full_like", "new_full"},
            filled_with([](Lowering& l) { return l.operand("fill_value", l.dtype()); }));
  rules.add({"scalar_tensor"}, filled_with([](Lowering& l) {
              // In half precision, torch rounds a number that is too large to infinity.
              if (!is_half(l.dtype())) l.require_fit("s", l.dtype());
              return l.scalar(l.dtype(), l.number("s"));
            }));
  rules.add({"fill"}, filled_with([](Lowering& l) { return l.operand("value", l.dtype()); }));
  rules.add({"copy"}, filled_with([](Lowering& l) {
              Value* source = l.operand("src", l.dtype());
              require(source->rank() <= std::ssize(l.sizes()), "its source has more dimensions");
              return source;
            }));
  rules.add({"arange"}, arange);
  rules.add({"cat", "stack"}, join);
  rules.add({"repeat"}, repeat);
  rules.add({"roll"}, roll);
  rules.add({"flip"}, flip);
  rules.add({"constant_pad_nd"}, pad_with_constant);
  rules.add({"reflection_pad1d", "reflection_pad2d", "reflection_pad3d", "replication_pad1d",
             "replication_pad2d", "replication_pad3d"},
            pad_with_edges);
  rules.add({"tril", "triu"}, triangle);
  rules.add({"slice_scatter", "select_scatter", "slice_backward", "select_backward"}, overwrite);
  rules.add({"pixel_shuffle", "pixel_unshuffle"}, shuffle_pixels);
}

}  // namespace strop::lowering
