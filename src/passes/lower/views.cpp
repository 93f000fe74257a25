// Ops that return views of their operand.
#include <algorithm>

#include "passes/lower/lowering.h"

namespace strop::lowering {
namespace {

Results reshape(Lowering& l) {
  l.ignore({"size", "dim"});
  return l.tensor("self");
}

Results permute(Lowering& l) {
  Value* x = l.tensor("self");
  Dims dims = l["dims"].integers();
  for (int64_t& dim : dims) dim = Lowering::wrap_dim(dim, x->rank());
  return l.permute(x, dims);
}

Results slice(Lowering& l) {
  l.ignore({"end"});
  Value* x = l.tensor("self");
  const int64_t dim = l.dim("dim", x->rank());
  return l.slice(x, dim, slice_start(l["start"], x->sizes()[dim]), l.sizes()[dim],
                 l["step"].expr());
}

Results select(Lowering& l) {
  Value* x = l.tensor("self");
  const int64_t dim = l.dim("dim", x->rank());
  return l.slice(x, dim, from_front(l["index"].expr(), x->sizes()[dim]), 1);
}

/// Each item of the list becomes a view of its own.
Results split(Lowering& l) {
  l.ignore({"split_size", "split_sizes"});
  Value* x = l.tensor("self");
  const int64_t dim = l.dim("dim", x->rank());
  std::vector<Value*> parts;
  Expr start = 0;
  for (const Value* result : l.source().results) {
    const Expr length = l.name() == "unbind" ? 1 : result->sizes()[dim];
    parts.push_back(l.slice(x, dim, start, length));
    start = start + length;
  }
  return parts;
}

/// Any other view is its traced strides, over the memory that it was traced on.
Results restride(Lowering& l) {
  const Value* result = l.source().result();
  Value* root = l.roots().at(result->placement().storage);
  require(!root->is_opaque() && root->dtype() == l.dtype() && root != result,
          "it views a tensor of another type");
  // Nothing holds inputs to sharing their memory, as they did when they were traced.
  const auto shares = [&](const Input& input) {
    return input.value != nullptr && input.value->traced &&
           input.value->traced->storage == result->placement().storage;
  };
  require(std::ranges::count_if(l.graph().inputs(), shares) <= 1,
          "several inputs shared its memory when it was traced");
  // Nor does anything hold an input to the offset that it had when it was traced.
  require(l["storage_offset"].none() || root->producer != nullptr,
          "it gives an offset into an input's memory");
  l.ignore({"self", "size", "stride", "dimension", "step", "offset", "dim1", "dim2"});
  return l.add("restride",
               {{"x", root},
                {"from", root->placement().strides},
                {"strides", result->placement().strides},
                {"offset", result->placement().offset - root->placement().offset}},
               l.dtype(), l.sizes());
}

/// Only where all of the memory is written, as for the gradient of a view with other strides.
Results write_by_strides(Lowering& l) {
  l.ignore({"self", "size"});
  Value* part = l.operand("src", l.dtype());
  const Placement& placed = l.source().result()->placement();
  require(product(part->sizes()) == product(l.sizes()) && placed.offset == 0 &&
              (l["storage_offset"].none() || l["storage_offset"].expr() == 0),
          "there is no kernel for a write to some of the memory");
  return l.add("restride",
               {{"x", part}, {"from", l["stride"]}, {"strides", placed.strides}, {"offset", 0}},
               l.dtype(), l.sizes());
}

}  // namespace

void add_views(Rules& rules) {
  rules.add({"view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "lift_fresh"},
            reshape);
  rules.add({"permute"}, permute);
  rules.add({"slice"}, slice);
  rules.add({"select"}, select);
  rules.add({"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unbind"},
            split);
  rules.add({"as_strided", "unfold", "diagonal"}, restride);
  rules.add({"as_strided_scatter"}, write_by_strides);
  rules.add({"t"}, [](Lowering& l) {
    return l.transpose(l.tensor("self"), 0, l.sizes().size() == 2 ? 1 : 0);
  });
  rules.add({"transpose"}, [](Lowering& l) {
    Value* x = l.tensor("self");
    return l.transpose(x, l.dim("dim0", x->rank()), l.dim("dim1", x->rank()));
  });
  rules.add({"expand"}, [](Lowering& l) {
    l.ignore({"size", "implicit"});
    return l.expand(l.tensor("self"), l.sizes());
  });
}

}  // namespace strop::lowering
