// Layer norm, group norm and softmax, and their gradients.
#include <limits>

#include "passes/lower/lowering.h"

namespace strop::lowering {
namespace {

/// With its statistics, if the source's second or third result is used.
std::vector<Value*> norm(Lowering& l, Value* rows, Value* weight, Value* bias, double epsilon,
                         bool centre) {
  Value* plain = l.norm(rows, weight, bias, epsilon, centre);
  if (!centre || !(l.wants(1) || l.wants(2))) return {plain};
  return l.make_all("norm", plain->producer->arguments());
}

/// Reads the arguments mean and rstd.
std::vector<Value*> norm_gradients(Lowering& l, Value* grad, Value* rows, Value* weight) {
  const Shape each_row = with_size(rows->sizes(), rows->rank() - 1, 1);
  return l.make_all("norm_gradient", {{"grad", l.reshape(grad, rows->sizes())},
                                      {"x", rows},
                                      {"means", l.reshape(l.statistic("mean"), each_row)},
                                      {"factors", l.reshape(l.statistic("rstd"), each_row)},
                                      {"weight", weight}});
}

Value* layer_rows(Lowering& l) {
  Value* x = l.floats("input");
  const auto kept = x->sizes().size() - l["normalized_shape"].list().size();
  Shape rows(x->sizes().begin(), x->sizes().begin() + static_cast<int64_t>(kept));
  rows.push_back(product(std::span(x->sizes()).subspan(kept)));
  return l.reshape(x, rows);
}

Value* flat(Lowering& l, const std::string& name) {
  Value* x = l.parameter(name);
  return x != nullptr ? l.reshape(x, {product(x->sizes())}) : nullptr;
}

Results layer_norm(Lowering& l) {
  const double epsilon = l["eps"].none() ? std::numeric_limits<float>::epsilon() : l["eps"].real();
  return norm(l, layer_rows(l), flat(l, "weight"), flat(l, "bias"), epsilon,
              l.name() == "native_layer_norm");
}

Results layer_norm_gradient(Lowering& l) {
  l.ignore({"bias", "output_mask"});
  return norm_gradients(l, l.floats("grad_out"), layer_rows(l), flat(l, "weight"));
}

Value* group_rows(Lowering& l, Value* x, const Expr& groups) {
  const Expr length =
      Expr::apply("floordiv", {x->sizes()[1], groups}) * product(std::span(x->sizes()).subspan(2));
  return l.reshape(x, {x->sizes()[0], groups, length});
}

Results group_norm(Lowering& l) {
  l.ignore({"N", "C", "HxW"});
  return normalise_groups(l, l.floats("input"), l["group"].expr());
}

Results group_norm_gradient(Lowering& l) {
  l.ignore({"N", "C", "HxW", "output_mask"});
  Value* x = l.floats("input");
  Value* grad = l.floats("grad_out");
  Value* weight = l.parameter("weight");
  Value* rows = group_rows(l, x, l["group"].expr());
  const auto each_row = [&](const char* name) {
    return l.reshape(l.statistic(name), with_size(rows->sizes(), 2, 1));
  };
  Value* normed = l.call("mul", {l.call("sub", {rows, each_row("mean")}), each_row("rstd")});
  Dims others = natural_order(x->rank());
  std::erase(others, 1);
  Value* scaled = weight != nullptr ? l.call("mul", {grad, per_channel(l, weight, x)}) : grad;
  return {norm_gradients(l, scaled, rows, nullptr)[0],
          l.reduce("sum", l.call("mul", {grad, l.reshape(normed, x->sizes())}), others),
          l.reduce("sum", grad, others)};
}

/// Swaps the argument dim with the last dimension.
Value* with_dim_last(Lowering& l, Value* x) {
  if (x->rank() == 0) x = l.reshape(x, {1});
  return l.transpose(x, l.dim("dim", x->rank()), x->rank() - 1);
}

Results softmax(Lowering& l) {
  l.ignore({"half_to_float", "dtype"});
  require(is_real(l.dtype()), "there is no kernel for ", l.dtype());
  Value* rows = with_dim_last(l, l.widen(l.operand("self", l.dtype())));
  const char* kind = l.name() == "_log_softmax"    ? "log"
                     : l.name() == "_safe_softmax" ? "safe"
                                                   : "plain";
  return with_dim_last(l, l.make("softmax", {{"x", rows}, {"kind", kind}}));
}

Results softmax_gradient(Lowering& l) {
  l.ignore({"input_dtype"});
  Value* grad = with_dim_last(l, l.floats("grad_output"));
  Value* y = with_dim_last(l, l.floats("output"));
  return with_dim_last(
      l, l.make("softmax_gradient",
                {{"grad", grad}, {"y", y}, {"is_log", l.name().starts_with("_log")}}));
}

}  // namespace

Value* per_channel(Lowering& l, Value* vector, const Value* x) {
  return l.reshape(vector, with_size(Shape(x->rank() - 1, 1), 0, x->sizes()[1]));
}

Results normalise_groups(Lowering& l, Value* x, const Expr& groups) {
  if (l.purpose == Purpose::inference && !l.wants(1) && !l.wants(2)) {
    const auto affine = l.make_all("group_affine", {{"x", x},
                                                    {"weight", l.parameter("weight")},
                                                    {"bias", l.parameter("bias")},
                                                    {"groups", groups},
                                                    {"epsilon", Expr::real(l["eps"].real())}});
    return l.call("add", {l.call("mul", {l.call("sub", {x, affine[0]}), affine[1]}), affine[2]});
  }
  auto results = norm(l, group_rows(l, x, groups), nullptr, nullptr, l["eps"].real(), true);
  Value*& y = results[0];
  y = l.reshape(y, x->sizes());
  if (Value* weight = l.parameter("weight")) y = l.call("mul", {y, per_channel(l, weight, x)});
  if (Value* bias = l.parameter("bias")) y = l.call("add", {y, per_channel(l, bias, x)});
  return results;
}

void add_norms(Rules& rules) {
  rules.add({"native_layer_norm", "_fused_rms_norm"}, layer_norm);
  rules.add({"native_layer_norm_backward"}, layer_norm_gradient);
  rules.add({"native_group_norm"}, group_norm);
  rules.add({"native_group_norm_backward"}, group_norm_gradient);
  rules.add({"_softmax", "_log_softmax", "_safe_softmax"}, softmax);
  rules.add({"_softmax_backward_data", "_log_softmax_backward_data"}, softmax_gradient);
}

}  // namespace strop::lowering
