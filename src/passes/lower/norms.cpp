// Normalisation layers and softmax.
#include "passes/lower/lowering.h"

namespace strop::lowering {
namespace {

/// A vector with an element for each channel of `x`, shaped to broadcast against it.
Value* per_channel(Lowering& l, Value* vector, const Value* x) {
  return l.reshape(vector, with_size(Shape(x->rank() - 1, 1), 0, x->sizes()[1]));
}

Value* affine(Lowering& l, Value* x, Value* scale, Value* shift) {
  if (scale != nullptr) x = l.call("mul", {x, per_channel(l, scale, x)});
  return shift != nullptr ? l.call("add", {x, per_channel(l, shift, x)}) : x;
}

Results layer_norm(Lowering& l) {
  Value* x = l.floats("input");
  const auto kept = x->sizes().size() - l["normalized_shape"].list().size();
  const Expr length = product(std::span(x->sizes()).subspan(kept));
  Shape rows(x->sizes().begin(), x->sizes().begin() + static_cast<int64_t>(kept));
  rows.push_back(length);
  const auto flat = [&](Value* vector) {
    return vector != nullptr ? l.reshape(vector, {length}) : nullptr;
  };
  const double epsilon = l["eps"].none() ? std::numeric_limits<float>::epsilon() : l["eps"].real();
  return l.norm(l.reshape(x, rows), flat(l.floats("weight")), flat(l.floats("bias")), epsilon,
                l.name() == "native_layer_norm");
}

Value* normalise_groups(Lowering& l, Value* x, const Expr& groups) {
  const Expr length =
      Expr::apply("floordiv", {x->sizes()[1], groups}) * product(std::span(x->sizes()).subspan(2));
  Value* rows = l.norm(l.reshape(x, {x->sizes()[0], groups, length}), nullptr, nullptr,
                       l["eps"].real(), true);
  return affine(l, l.reshape(rows, x->sizes()), l.floats("weight"), l.floats("bias"));
}

Results group_norm(Lowering& l) {
  l.ignore({"N", "C", "HxW"});
  return normalise_groups(l, l.floats("input"), l["group"].expr());
}

/// With stored statistics this is a scale and a shift for each channel. They are worked out on
/// every call, from the buffers as they are then, and a convolution applies them in its epilogue.
Results batch_norm(Lowering& l) {
  l.ignore({"momentum"});
  Value* x = l.floats("input");
  if (l.flag("training")) {
    require(l["running_mean"].none() && l["running_var"].none() && x->sizes()[0] == 1,
            "there is no kernel for batch norm in training");
    return normalise_groups(l, x, x->sizes()[1]);  // Instance norm arrives in this form.
  }
  require(!l["running_mean"].none() && !l["running_var"].none(), "it has no statistics");
  Value* scale =
      l.call("rsqrt", {l.call("add", {l.floats("running_var"), l.operand("eps", DType::f32)})});
  if (Value* weight = l.floats("weight")) scale = l.call("mul", {scale, weight});
  Value* shift = l.call("neg", {l.call("mul", {l.floats("running_mean"), scale})});
  if (Value* bias = l.floats("bias")) shift = l.call("add", {shift, bias});
  return affine(l, x, scale, shift);
}

Results softmax(Lowering& l) {
  l.ignore({"half_to_float", "dtype"});
  Value* x = l.cast(l.floats("self"), l.dtype());
  if (x->rank() == 0) x = l.reshape(x, {1});
  const int64_t dim = l.dim("dim", x->rank());
  Value* rows = l.transpose(x, dim, x->rank() - 1);
  const char* kind = l.name() == "_log_softmax"    ? "log"
                     : l.name() == "_safe_softmax" ? "safe"
                                                   : "plain";
  return l.transpose(l.add("softmax", {{"x", rows}, {"kind", kind}}, DType::f32, rows->sizes()),
                     dim, x->rank() - 1);
}

}  // namespace

void add_norms(Rules& rules) {
  rules.add({"native_layer_norm", "_fused_rms_norm"}, layer_norm);
  rules.add({"native_group_norm"}, group_norm);
  rules.add({"_native_batch_norm_legit_no_training", "_native_batch_norm_legit"}, batch_norm);
  rules.add({"_softmax", "_log_softmax", "_safe_softmax"}, softmax);
}

}  // namespace strop::lowering
