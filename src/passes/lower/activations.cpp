// Activations that are short chains of the elementwise functions.
#include "passes/lower/lowering.h"

namespace strop::lowering {
namespace {

Value* if_positive(Lowering& l, Value* x, Value* positive, Value* otherwise) {
  return l.call("where", {l.test("lt", l.real(0), x), positive, otherwise});
}

Value* times(Lowering& l, Value* x, const std::string& factor) {
  return l.call("mul", {x, l.operand(factor, DType::f32)});
}

/// x + 3, held between 0 and 6.
Value* ramp(Lowering& l, Value* x) {
  return l.call("minimum", {l.call("relu", {l.call("add", {x, l.real(3)})}), l.real(6)});
}

Results softplus(Lowering& l) {
  Value* x = l.floats("self");
  Value* scaled = times(l, x, "beta");
  return l.call("where",
                {l.test("lt", l.operand("threshold", DType::f32), scaled), x,
                 l.call("div", {log_one_plus_exp(l, scaled), l.operand("beta", DType::f32)})});
}

Results elu(Lowering& l) {
  Value* x = l.floats("self");
  Value* negative = times(l, l.call("expm1", {times(l, x, "input_scale")}), "alpha");
  return times(l, if_positive(l, x, x, negative), "scale");
}

Results glu(Lowering& l) {
  Value* x = l.floats("self");
  const int64_t dim = l.dim("dim", x->rank());
  const Expr& half = l.sizes().at(dim);
  return l.call("mul",
                {l.slice(x, dim, 0, half), l.call("sigmoid", {l.slice(x, dim, half, half)})});
}

}  // namespace

Value* log_one_plus_exp(Lowering& l, Value* x) { return l.call("log1p", {l.call("exp", {x})}); }

Value* log_sigmoid(Lowering& l, Value* x) {
  return l.call("sub", {l.call("minimum", {x, l.real(0)}),
                        log_one_plus_exp(l, l.call("neg", {l.call("abs", {x})}))});
}

void add_activations(Rules& rules) {
  rules.add({"softplus"}, softplus);
  rules.add({"elu"}, elu);
  rules.add({"glu"}, glu);
  rules.add({"log_sigmoid_forward"}, [](Lowering& l) { return log_sigmoid(l, l.floats("self")); });
  rules.add({"gelu"}, [](Lowering& l) {
    return l.call(l["approximate"].text() == "tanh" ? "gelu_tanh" : "gelu_erf", {l.floats("self")});
  });
  rules.add({"leaky_relu", "_prelu_kernel"}, [](Lowering& l) {
    const char* slope = l.name() == "leaky_relu" ? "negative_slope" : "weight";
    return l.call("leak", {l.floats("self"), l.operand(slope, DType::f32)});
  });
  rules.add({"hardsigmoid"},
            [](Lowering& l) { return l.call("div", {ramp(l, l.floats("self")), l.real(6)}); });
  rules.add({"mish"}, [](Lowering& l) {
    Value* x = l.floats("self");
    return l.call("mul", {x, l.call("tanh", {log_one_plus_exp(l, x)})});
  });
  rules.add({"threshold"}, [](Lowering& l) {
    Value* x = l.floats("self");
    return l.call("where", {l.test("le", x, l.operand("threshold", DType::f32)),
                            l.operand("value", l.dtype()), x});
  });
}

}  // namespace strop::lowering
