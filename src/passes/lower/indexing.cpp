// Ops that read at positions given by a tensor.
#include <algorithm>

#include "passes/lower/lowering.h"

namespace strop::lowering {
namespace {

Results gather(Lowering& l) {
  l.ignore({"sparse_grad"});
  Value* x = at_least_vector(l, l.tensor("self"));
  Value* positions = at_least_vector(l, l.operand("index", DType::i64));
  require(positions->rank() == x->rank(), "its index has another number of dimensions");
  return l.add("gather",
               {{"x", x}, {"from", along(l.dim("dim", x->rank()), positions)}, {"wrap", false}},
               x->dtype(), positions->sizes());
}

Results index(Lowering& l) {
  Value* x = l.tensor("self");
  return l.add("gather",
               {{"x", x}, {"from", numpy_index(l, x, std::ssize(l.sizes()))}, {"wrap", true}},
               x->dtype(), l.sizes());
}

Results embedding_bag(Lowering& l) {
  l.ignore({"scale_grad_by_freq", "sparse", "include_last_offset"});
  Value* ids = l.tensor("indices");
  require(ids->is_ragged() || ids->rank() == 1, "its ids are not flat");
  require(!l.source().result()->is_opaque() && !l.tensor("weight")->is_opaque() &&
              !l.tensor("offsets")->is_opaque(),
          "a size depends on data");
  if (ids->dtype() != DType::i64) {
    Type wide = ids->type;
    wide.dtype = DType::i64;
    require(ids->dtype() == DType::i32, "there is no kernel for ids of ", ids->dtype());
    ids = l.node("widen", {{"x", ids}}, {wide}).result();
  }
  constexpr std::array kModes{"sum", "mean", "max"};
  const Argument::List part{l.floats("weight"),
                            ids,
                            l.operand("offsets", DType::i64),
                            l.floats("per_sample_weights"),
                            kModes.at(l["mode"].integer()),
                            0,
                            l["padding_idx"]};
  return l.add("bags", {{"parts", Argument::List{Argument(part)}}}, DType::f32, l.sizes());
}

}  // namespace

Value* at_least_vector(Lowering& l, Value* x) { return x->rank() == 0 ? l.reshape(x, {1}) : x; }

Argument::List along(int64_t dim, Value* positions) {
  const Dims dims = natural_order(positions->rank());
  Argument::List from(dims.begin(), dims.end());
  from.at(dim) = positions;
  return from;
}

/// NumPy's rule: the index tensors broadcast together, and their dimensions stand where they did if
/// they are adjacent, and otherwise first.
Argument::List numpy_index(Lowering& l, const Value* x, int64_t rank) {
  Argument::List from = l["indices"].list();
  from.resize(x->rank());
  Dims indexed;
  for (int64_t d = 0; d < x->rank(); ++d) {
    if (!from[d].none()) indexed.push_back(d);
  }
  require(!indexed.empty(), "it has no index");
  const int64_t others = x->rank() - std::ssize(indexed);
  const int64_t added = rank - others;
  const int64_t first =
      indexed.back() - indexed.front() + 1 == std::ssize(indexed) ? indexed.front() : 0;
  int64_t kept = 0;
  for (Argument& entry : from) {
    if (entry.none()) {
      entry = kept < first ? kept : kept + added;
      ++kept;
      continue;
    }
    Value* positions = entry.value();
    require(size_of(positions->dtype()) >= 4, "it is indexed by a mask");
    Shape spread = positions->sizes();
    spread.resize(spread.size() + others - first, 1);
    entry = l.reshape(l.cast(positions, DType::i64), spread);
  }
  return from;
}

void add_indexing(Rules& rules) {
  rules.add({"gather"}, gather);
  rules.add({"index", "_unsafe_index"}, index);
  rules.add_late({"_embedding_bag", "_embedding_bag_forward_only"}, embedding_bag);
  rules.add({"embedding"}, [](Lowering& l) {
    l.ignore({"padding_idx", "scale_grad_by_freq", "sparse"});
    return l.take(l.tensor("weight"), 0, l.tensor("indices"));
  });
  rules.add({"index_select"}, [](Lowering& l) {
    Value* x = at_least_vector(l, l.tensor("self"));
    return l.take(x, l.dim("dim", x->rank()), l.tensor("index"));
  });
}

}  // namespace strop::lowering
