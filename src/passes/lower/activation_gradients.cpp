// The gradients of activations. Each has eager's value where the slope jumps, and for a NaN.
#include "passes/lower/lowering.h"

namespace strop::lowering {
namespace {

/// `body(l, grad, x)`, where x is the argument self.
template <class Body>
Rule from_input(Body body) {
  return
      [body](Lowering& l) -> Results { return body(l, l.floats("grad_output"), l.floats("self")); };
}

Value* times(Lowering& l, Value* a, Value* b) { return l.call("mul", {a, b}); }
Value* one_minus(Lowering& l, Value* x) { return l.call("sub", {l.real(1), x}); }
Value* factor(Lowering& l, const char* name) { return l.operand(name, DType::f32); }

Value* zero_if(Lowering& l, Value* condition, Value* otherwise) {
  return l.call("where", {condition, l.real(0), otherwise});
}

Value* if_between(Lowering& l, Value* x, Value* low, Value* high, Value* inside) {
  return l.call("where", {l.call("minimum", {l.test("lt", low, x), l.test("lt", x, high)}), inside,
                          l.real(0)});
}

Value* silu_gradient(Lowering& l, Value* grad, Value* x) {
  Value* s = l.call("sigmoid", {x});
  return times(l, times(l, grad, s), l.call("add", {l.real(1), times(l, x, one_minus(l, s))}));
}

Value* softplus_gradient(Lowering& l, Value* grad, Value* x) {
  Value* scaled = times(l, x, factor(l, "beta"));
  return l.call("where", {l.test("lt", factor(l, "threshold"), scaled), grad,
                          times(l, grad, l.call("sigmoid", {scaled}))});
}

Value* hardswish_gradient(Lowering& l, Value* grad, Value* x) {
  Value* slope = l.call("add", {l.call("div", {x, l.real(3)}), l.real(0.5)});
  return zero_if(l, l.test("le", x, l.real(-3)),
                 l.call("where", {l.test("lt", x, l.real(3)), times(l, grad, slope), grad}));
}

Value* mish_gradient(Lowering& l, Value* grad, Value* x) {
  Value* t = l.call("tanh", {log_one_plus_exp(l, x)});
  Value* inner = times(l, times(l, x, l.call("sigmoid", {x})), one_minus(l, times(l, t, t)));
  return times(l, grad, l.call("add", {t, inner}));
}

Results elu_gradient(Lowering& l) {
  Value* x = l.floats("self_or_result");
  Value* height = times(l, factor(l, "alpha"), factor(l, "scale"));
  Value* curve = l.flag("is_result")
                     ? l.call("add", {x, height})
                     : times(l, height, l.call("exp", {times(l, x, factor(l, "input_scale"))}));
  Value* slope = l.call("where", {l.test("le", x, l.real(0)),
                                  times(l, curve, factor(l, "input_scale")), factor(l, "scale")});
  return times(l, l.floats("grad_output"), slope);
}

}  // namespace

void add_activation_gradients(Rules& rules) {
  rules.add({"silu_backward"}, from_input(silu_gradient));
  rules.add({"softplus_backward"}, from_input(softplus_gradient));
  rules.add({"hardswish_backward"}, from_input(hardswish_gradient));
  rules.add({"mish_backward"}, from_input(mish_gradient));
  rules.add({"elu_backward"}, elu_gradient);
  rules.add({"threshold_backward"}, from_input([](Lowering& l, Value* grad, Value* x) {
              return zero_if(l, l.test("le", x, factor(l, "threshold")), grad);
            }));
  rules.add({"hardtanh_backward"}, from_input([](Lowering& l, Value* grad, Value* x) {
              return if_between(l, x, factor(l, "min_val"), factor(l, "max_val"), grad);
            }));
  rules.add({"hardsigmoid_backward"}, from_input([](Lowering& l, Value* grad, Value* x) {
              return if_between(l, x, l.real(-3), l.real(3), times(l, grad, l.real(1.0 / 6)));
            }));
  rules.add({"leaky_relu_backward"}, from_input([](Lowering& l, Value* grad, Value* x) {
              require(!l.flag("self_is_result") || l["negative_slope"].real() >= 0,
                      "its result does not tell the sign");
              return l.call("where", {l.test("lt", l.real(0), x), grad,
                                      times(l, grad, factor(l, "negative_slope"))});
            }));
  rules.add(
      {"gelu_backward"}, from_input([](Lowering& l, Value* grad, Value* x) {
        return times(
            l, grad,
            l.call(l["approximate"].text() == "tanh" ? "gelu_tanh_slope" : "gelu_erf_slope", {x}));
      }));
  rules.add({"sigmoid_backward"}, [](Lowering& l) {
    Value* y = l.floats("output");
    return times(l, times(l, l.floats("grad_output"), one_minus(l, y)), y);
  });
  rules.add({"tanh_backward"}, [](Lowering& l) {
    Value* y = l.floats("output");
    return times(l, l.floats("grad_output"), one_minus(l, times(l, y, y)));
  });
  rules.add({"sgn"}, [](Lowering& l) { return l.call("sign", {l.floats("self")}); });
}

}  // namespace strop::lowering
