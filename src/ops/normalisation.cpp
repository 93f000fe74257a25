// Ops that rescale each line along the last dimension, or measure each line across it.
#include "kernels/norm.h"
#include "kernels/norm_gradients.h"
#include "kernels/softmax.h"
#include "ops/definitions.h"
#include "ops/padding.h"
#include "ops/rows.h"

namespace strop::ops {
namespace {

/// norm(x, addend, weight, bias, epsilon, centre, spans): layer norm or, without `centre`, RMS norm
/// of x + addend. The addend, weight and bias are optional. After the result may come two more,
/// with each row's mean and the inverse of its deviation; and then one with the sum.
void norm(Planning& p, const Node& node) {
  const SpansArgument spans(p, node);
  const Rows in(p, spans.is_given() ? p.contiguous(p.read(node["x"])) : p.read(node["x"]));
  const Address addend = in.alike(p, node["addend"]);
  const Address weight = in.each_column(p, node["weight"]);
  const Address bias = in.each_column(p, node["bias"]);
  const Address out = in.result(p, node.result());
  const size_t count = node.results.size();
  require(count <= 4 && (count % 2 == 1 || addend.buffer >= 0),
          "there is no sum without an addend");
  const Address means = count > 2 ? in.result_each_row(p, node.results[1]) : Address();
  const Address factors = count > 2 ? in.result_each_row(p, node.results[2]) : Address();
  const Address sum = count % 2 == 0 ? in.result(p, node.results.back()) : Address();
  if (in.x.count() == 0 && count <= 2) return;
  p.emit(
      [=, rows = in.rows, cols = in.cols, x = in.x.address,
       epsilon = static_cast<float>(node["epsilon"].real()),
       centre = node["centre"].flag()](const Call& call) {
        kernels::normalise({spans.live(call, rows), cols, epsilon, centre, call.at<float>(x),
                            call.at<float>(addend), call.at<float>(weight), call.at<float>(bias),
                            call.at<float>(out), call.at<float>(sum), call.at<float>(means),
                            call.at<float>(factors)},
                           call.team);
      },
      static_cast<double>(in.x.count()));
}

/// softmax(x, kind): the kind is "plain", "log" or "safe".
void softmax(Planning& p, const Node& node) {
  using kernels::Softmax;
  const Rows in(p, p.read(node["x"]));
  const Address out = in.result(p, node.result());
  const auto kind = one_of<Softmax>(
      node["kind"],
      {{"plain", Softmax::plain}, {"log", Softmax::logarithm}, {"safe", Softmax::safe}});
  if (in.x.count() == 0) return;
  p.emit(
      [=](const Call& call) {
        kernels::softmax(kind, call.at<float>(in.x.address), in.rows, in.cols, call.at<float>(out),
                         call.team);
      },
      2 * static_cast<double>(in.x.count()));
}

/// moments(x): two vectors, with the mean and the biased variance of each column.
void moments(Planning& p, const Node& node) {
  const Rows in(p, p.read(node["x"]));
  require(in.rows > 0 && node.results.size() == 2, "expected some rows, and two results");
  const kernels::Slabs slabs{in.rows, in.cols};
  p.emit(
      [slabs, x = in.x.address, partials = allocate_partials(p, slabs, 2 * in.cols).address,
       means = p.result(node.results[0]).expect(DType::f32, Dims{in.cols}).address,
       variances =
           p.result(node.results[1]).expect(DType::f32, Dims{in.cols}).address](const Call& call) {
        kernels::column_moments(slabs, call.at<float>(x), call.at<float>(partials),
                                call.at<float>(means), call.at<float>(variances), call.team);
      },
      static_cast<double>(in.x.count()) / 2);
}

}  // namespace

Definitions normalisation() {
  return {{"norm", {norm}}, {"softmax", {softmax}}, {"moments", {moments}}};
}

}  // namespace strop::ops
