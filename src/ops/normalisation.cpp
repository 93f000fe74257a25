// Ops that rescale each line along the last dimension.
#include <algorithm>

#include "kernels/norm.h"
#include "ops/definitions.h"

namespace strop::ops {
namespace {

/// The order that `x` lies in, but with its last dimension innermost.
Dims order_by_rows(const Tensor& x) {
  require(x.rank() >= 1, "expected at least one dimension");
  Dims order = x.order();
  std::ranges::stable_partition(order, [&](int64_t dim) { return dim + 1 != std::ssize(order); });
  return order;
}

/// norm(x, addend, weight, bias, epsilon, centre): layer norm or, without `centre`, RMS norm of
/// x + addend. The addend, weight and bias are optional. A second result, if any, is the sum.
void norm(Planning& p, const Node& node) {
  Tensor x = p.read(node["x"]).expect(DType::f32);
  const Dims order = order_by_rows(x);
  x = p.dense(x, order);
  const int64_t cols = x.sizes.back();
  const auto optional = [&](const char* name, const Dims& sizes, const Dims& in_order) {
    return node[name].none()
               ? Address()
               : p.dense(p.read(node[name]).expect(DType::f32, sizes), in_order).address;
  };
  const Address addend = optional("addend", x.sizes, order);
  const Address weight = optional("weight", {cols}, {0});
  const Address bias = optional("bias", {cols}, {0});
  const Address out = p.result(node.result(), order).expect(DType::f32, x.sizes).address;
  Address sum;
  if (node.results.size() > 1) {
    require(addend.buffer >= 0, "there is no sum without an addend");
    sum = p.result(node.results[1], order).expect(DType::f32, x.sizes).address;
  }
  if (x.count() == 0) return;
  p.emit(
      [=, rows = x.count() / cols, in = x.address,
       epsilon = static_cast<float>(node["epsilon"].real()),
       centre = node["centre"].flag()](const Call& call) {
        kernels::normalise({rows, cols, epsilon, centre, call.at<float>(in), call.at<float>(addend),
                            call.at<float>(weight), call.at<float>(bias), call.at<float>(out),
                            call.at<float>(sum)},
                           call.team);
      },
      static_cast<double>(x.count()));
}

/// softmax(x, kind): the kind is "plain", "log" or "safe".
void softmax(Planning& p, const Node& node) {
  using kernels::Softmax;
  Tensor x = p.read(node["x"]).expect(DType::f32);
  const Dims order = order_by_rows(x);
  x = p.dense(x, order);
  const Address out = p.result(node.result(), order).expect(DType::f32, x.sizes).address;
  const std::string& name = node["kind"].text();
  const Softmax kind = name == "log"    ? Softmax::logarithm
                       : name == "safe" ? Softmax::safe
                                        : Softmax::plain;
  if (x.count() == 0) return;
  p.emit(
      [=, cols = x.sizes.back(), rows = x.count() / x.sizes.back(),
       in = x.address](const Call& call) {
        kernels::softmax(kind, call.at<float>(in), rows, cols, call.at<float>(out), call.team);
      },
      2 * static_cast<double>(x.count()));
}

}  // namespace

Definitions normalisation() { return {{"norm", {norm}}, {"softmax", {softmax}}}; }

}  // namespace strop::ops
