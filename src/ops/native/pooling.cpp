// Ops that pool the windows of images.
#include "kernels/window_gradients.h"
#include "ops/definitions.h"
#include "ops/image.h"

namespace strop::ops {
namespace {

bool counts_padding(const Node& node) {
  return one_of<bool>(node["kind"], {{"max", false}, {"mean", false}, {"padded_mean", true}});
}

/// pool(x, kind, size, stride, dilation, padding): the kind is "max", "mean", or "padded_mean",
/// which counts the padding. A second result gets the int32 places of the maxima.
/// One that `is_deferred` is planned by the `to_bytes` that reads it.
void pool(Planning& p, const Node& node) {
  if (node.find("is_deferred") != nullptr) return;
  const Tensor x = p.dense(p.read(node["x"]).expect(DType::f32, 4), channels_last());
  const Tensor out = p.result(node.result(), channels_last()).expect(DType::f32);
  const kernels::Window w = window_of(p, node, x, out, p.integers(node["size"].shape()));
  require(out.sizes[1] == w.channels, "cannot pool ", x.sizes, " to ", out.sizes);
  const double cycles = static_cast<double>(out.count() * w.taps()) / 8;
  if (node.results.size() > 1) {
    require(w.y.in * w.x.in <= INT32_MAX, "an image of ", x.sizes, " is too large");
    const Tensor places = p.result(node.results[1], channels_last()).expect(DType::i32, out.sizes);
    return p.emit(
        [=](const Call& call) {
          kernels::max_pool_with_places(w, call.at<float>(x.address), call.at<float>(out.address),
                                        call.at<int32_t>(places.address), call.team);
        },
        cycles);
  }
  p.emit(
      [w, in = x.address, to = out.address, is_max = node["kind"].text() == "max",
       count_padding = counts_padding(node)](const Call& call) {
        if (is_max) return kernels::max_pool(w, call.at<float>(in), call.at<float>(to), call.team);
        kernels::average_pool(w, count_padding, call.at<float>(in), call.at<float>(to), call.team);
      },
      cycles);
}

/// pool_gradient(grad, places, ...), with the other arguments of `pool`. Only "max" has places.
void pool_gradient(Planning& p, const Node& node) {
  const Tensor grad = p.dense(p.read(node["grad"]).expect(DType::f32, 4), channels_last());
  const bool is_max = node["kind"].text() == "max";
  const Address places =
      is_max
          ? p.dense(p.read(node["places"]).expect(DType::i32, grad.sizes), channels_last()).address
          : Address();
  const Tensor out = p.result(node.result(), channels_last()).expect(DType::f32);
  const kernels::Window w = window_of(p, node, out, grad, p.integers(node["size"].shape()));
  require(grad.sizes[1] == w.channels, "cannot pool ", out.sizes, " to ", grad.sizes);
  p.emit(
      [=, from = grad.address, to = out.address,
       count_padding = counts_padding(node)](const Call& call) {
        if (is_max)
          return kernels::max_pool_gradient(w, call.at<float>(from), call.at<int32_t>(places),
                                            call.at<float>(to), call.team);
        kernels::average_pool_gradient(w, count_padding, call.at<float>(from), call.at<float>(to),
                                       call.team);
      },
      static_cast<double>(grad.count() * w.taps()) / 8);
}

}  // namespace

Definitions pooling() {
  return {
      {.schema = "pool(Tensor x, str kind, List size, List stride, List dilation, List padding, "
                 "[bool is_deferred])",
       .plan = pool},
      {.schema = "pool_gradient(Tensor grad, [Tensor? places], str kind, List size, List stride,"
                 " List dilation, List padding)",
       .plan = pool_gradient}};
}

}  // namespace strop::ops
