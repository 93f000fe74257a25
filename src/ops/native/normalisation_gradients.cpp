// The gradients of the ops of normalisation.cpp.
#include "kernels/channel_sums.h"
#include "kernels/norm_gradients.h"
#include "kernels/softmax.h"
#include "ops/definitions.h"
#include "ops/rows.h"

namespace strop::ops {
namespace {

/// Defines the last two results as the halves of the slabs' sums.
void define_sums(Planning& p, const Node& node, const Tensor& partials) {
  require(node.results.size() >= 2, "a result is missing");
  const Tensor sums = sum_partials(p, partials);
  const int64_t cols = sums.sizes[0] / 2;
  p.define(node.results[node.results.size() - 2], sums.slice(0, 0, cols));
  p.define(node.results.back(), sums.slice(0, cols, cols));
}

/// norm_gradient(grad, x, means, factors, weight): of a layer norm's input, weight and bias. The
/// weight is optional.
void norm_gradient(Planning& p, const Node& node) {
  const Rows in(p, p.read(node["x"]), true);
  require(node.results.size() == 3, "expected three results");
  const Address grad = in.alike(p, node["grad"].value());
  const Address means = in.each_row(p, node["means"]);
  const Address factors = in.each_row(p, node["factors"]);
  const Address weight = in.each_column(p, node["weight"]);
  const Address out = in.result(p, node.result());
  const kernels::Slabs slabs{in.rows, in.cols};
  const Tensor partials = allocate_partials(p, slabs, 2 * in.cols);
  p.emit(
      [=](const Call& call) {
        kernels::norm_gradient(
            {slabs, call.at<float>(grad), call.reals(in.x), call.at<float>(means),
             call.at<float>(factors), call.at<float>(weight), call.at<float>(out),
             call.at<float>(partials.address)},
            call.team);
      },
      static_cast<double>(in.x.count()));
  define_sums(p, node, partials);
}

/// centred_sums(grad, x, means): two vectors, with the sums of grad (x - means), and of grad, down
/// each column.
void centred_sums(Planning& p, const Node& node) {
  const Rows in(p, p.read(node["x"]));
  require(node.results.size() == 2, "expected two results");
  const Address grad = in.alike(p, node["grad"].value());
  const Address means = in.each_column(p, node["means"].value());
  const kernels::Slabs slabs{in.rows, in.cols};
  const Tensor partials = allocate_partials(p, slabs, 2 * in.cols);
  p.emit(
      [=](const Call& call) {
        kernels::column_gradient_sums(slabs, call.at<float>(grad), call.at<float>(in.x.address),
                                      call.at<float>(means), call.at<float>(partials.address),
                                      call.team);
      },
      static_cast<double>(in.x.count()) / 2);
  define_sums(p, node, partials);
}

/// softmax_gradient(grad, y, is_log): `y` is the softmax's result.
void softmax_gradient(Planning& p, const Node& node) {
  const Rows y(p, p.read(node["y"]));
  const Address grad = y.alike(p, node["grad"].value());
  p.emit(
      [=, is_log = node["is_log"].flag(), out = y.result(p, node.result())](const Call& call) {
        kernels::softmax_gradient(is_log, call.at<float>(grad), call.at<float>(y.x.address), y.rows,
                                  y.cols, call.at<float>(out), call.team);
      },
      static_cast<double>(y.x.count()));
}

/// cross_entropy_gradient(values, targets, y): the gradient of a log-softmax's input, when that of
/// its result `y` has one value in each row, at the target.
void cross_entropy_gradient(Planning& p, const Node& node) {
  const Rows y(p, p.read(node["y"]));
  const Address values = y.each_row(p, node["values"]);
  const Address targets = y.each_row(p, node["targets"], DType::i64);
  p.emit(
      [=, out = y.result(p, node.result())](const Call& call) {
        kernels::cross_entropy_gradient(call.at<float>(values), call.at<int64_t>(targets),
                                        call.at<float>(y.x.address), y.rows, y.cols,
                                        call.at<float>(out), call.team);
      },
      static_cast<double>(y.x.count()));
}

Types norm_gradient_results(const ArgumentView& a) {
  Types types = two_by_column(a);
  types.insert(types.begin(), {DType::f32, a.sizes("x")});
  return types;
}

Types like_y(const ArgumentView& a) { return {a.type("y")}; }

}  // namespace

Definitions normalisation_gradients() {
  return {{.schema = "norm_gradient(Tensor grad, Real x, Tensor means, Tensor factors, Tensor? "
                     "weight)",
           .plan = norm_gradient,
           .results = norm_gradient_results},
          {.schema = "centred_sums(Tensor grad, Tensor x, Tensor means)",
           .plan = centred_sums,
           .results = two_by_column},
          {.schema = "softmax_gradient(Tensor grad, Tensor y, bool is_log)",
           .plan = softmax_gradient,
           .results = like_y},
          {.schema = "cross_entropy_gradient(Tensor values, Tensor targets, Tensor y)",
           .plan = cross_entropy_gradient,
           .results = like_y}};
}

}  // namespace strop::ops
