// Matrix products.
#include "passes/lower/lowering.h"

namespace strop::lowering {
namespace {

Value* product_of(Lowering& l, Value* a, Value* b) {
  if (a->rank() == 3) return l.make("matmul", {{"a", a}, {"b", b}});
  if (b->rank() == 2) return l.linear(a, b);
  return l.reshape(l.linear(a, l.reshape(b, {b->sizes()[0], 1})), l.sizes());
}

Rule plain_product(const char* second) {
  return [second](Lowering& l) { return product_of(l, l.floats("self"), l.floats(second)); };
}

Rule product_plus(const char* first, const char* second) {
  return [first, second](Lowering& l) {
    const auto scaled = [&](Value* x, const char* factor) {
      return l.call("mul", {x, l.operand(factor, DType::f32)});
    };
    // A factor of zero means that its term is not even read, NaNs and all.
    require(l["alpha"].real() != 0, "its product is scaled by zero");
    Value* term = l.floats("self");
    Value* product = scaled(product_of(l, l.floats(first), l.floats(second)), "alpha");
    return l["beta"].real() == 0 ? product : l.call("add", {product, scaled(term, "beta")});
  };
}

Rule grouped_product(const char* first, const char* second) {
  return [first, second](Lowering& l) {
    Value* x = l.floats(first);
    Value* weights = l.floats(second);
    require(x->rank() == 2 && weights->rank() == 3 && !l["offs"].none(),
            "there is no kernel unless its groups are runs of rows");
    return l.make("grouped_linear",
                  {{"x", x}, {"weights", weights}, {"ends", l.operand("offs", DType::i64)}});
  };
}

}  // namespace

void add_products(Rules& rules) {
  rules.add({"mm", "bmm"}, plain_product("mat2"));
  rules.add({"_grouped_mm"}, grouped_product("self", "mat2"));
  // What Transformers traces in its place, unless the weights are bfloat16.
  rules.add({"transformers.grouped_mm_fallback"}, grouped_product("input", "weight"));
  rules.add({"mv"}, plain_product("vec"));
  rules.add({"dot"}, plain_product("tensor"));
  rules.add({"addmm"}, product_plus("mat1", "mat2"));
  rules.add({"addmv"}, product_plus("mat", "vec"));
  rules.add({"baddbmm"}, product_plus("batch1", "batch2"));
}

}  // namespace strop::lowering
