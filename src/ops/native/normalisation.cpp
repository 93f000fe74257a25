// Ops that rescale each line along the last dimension, or measure each line across it.
#include <algorithm>
#include <array>

#include "kernels/channel_sums.h"
#include "kernels/norm.h"
#include "kernels/softmax.h"
#include "ops/definitions.h"
#include "ops/native/padding.h"
#include "ops/rows.h"

namespace strop::ops {
namespace {

/// norm(x, addend, weight, bias, epsilon, centre, spans): layer norm or, without `centre`, RMS norm
/// of x + addend. The addend, weight and bias are optional. After the result may come two more,
/// with each row's mean and the inverse of its deviation; and then one with the sum.
/// The optional argument rounding is a dtype that the rows pass through before the weight.
void norm(Planning& p, const Node& node) {
  const SpansArgument spans(p, node);
  const Rows in(p, spans.is_given() ? p.contiguous(p.read(node["x"])) : p.read(node["x"]), true);
  const auto optional = [&](const char* name, const Dims& sizes, const Dims& order) {
    return node[name].none() ? Tensor() : p.dense(p.read(node[name]).expect_real(sizes), order);
  };
  const auto result = [&](const Value* value) {
    return p.result(value, in.order).expect_real(in.x.sizes);
  };
  const Tensor addend = optional("addend", in.x.sizes, in.order);
  const Tensor weight = optional("weight", {in.cols}, {0});
  const Tensor bias = optional("bias", {in.cols}, {0});
  const Tensor out = result(node.result());
  const size_t count = node.results.size();
  require(count <= 4 && (count % 2 == 1 || !node["addend"].none()),
          "there is no sum without an addend");
  const Address means = count > 2 ? in.result_each_row(p, node.results[1]) : Address();
  const Address factors = count > 2 ? in.result_each_row(p, node.results[2]) : Address();
  const Tensor sum = count % 2 == 0 ? result(node.results.back()) : Tensor();
  if (in.x.count() == 0 && count <= 2) return;
  kernels::Norm sizes{in.rows, in.cols, static_cast<float>(node["epsilon"].real()),
                      node["centre"].flag()};
  if (const Argument* rounding = node.find("rounding"))
    sizes.rounding = one_of<DType>(*rounding, {{"bfloat16", DType::bf16}, {"float16", DType::f16}});
  const bool widens = std::ranges::any_of(
      std::array{in.x.dtype, addend.dtype, weight.dtype, bias.dtype, out.dtype, sum.dtype},
      is_half);
  p.emit(
      [=, x = in.x](const Call& call) {
        kernels::normalise(
            {spans.live(call, sizes.rows), sizes.cols, sizes.epsilon, sizes.centre, call.reals(x),
             call.reals(addend), call.reals(weight), call.reals(bias), call.reals(out),
             call.reals(sum), call.at<float>(means), call.at<float>(factors), sizes.rounding},
            call.team);
      },
      static_cast<double>(in.x.count()), widens ? sizes.scratch_bytes() : 0);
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

/// group_affine(x, weight, bias, groups, epsilon): the means, scales and shifts that make the
/// group norm of `x` (x - mean) * scale + shift. So that can join a chain, and keep its layout.
void group_affine(Planning& p, const Node& node) {
  const Tensor given = p.read(node["x"]).expect_real();
  const int64_t groups = p.integer(node["groups"]);
  require(
      given.rank() >= 2 && groups > 0 && given.sizes[1] % groups == 0 && node.results.size() == 3,
      "cannot normalise ", given.sizes, " in ", groups, " groups");
  const int64_t channels = given.sizes[1];
  const int64_t pixels = product(std::span(given.sizes).subspan(2));
  const bool has_planes = given.strides[1] != 1 || pixels == 1 || channels == 1;
  Dims order = natural_order(given.rank());
  if (!has_planes) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  const Tensor x = p.converted(given, DType::f32, order);
  const auto vector = [&](const char* name) {
    return node[name].none()
               ? Address()
               : p.contiguous(p.read(node[name]).expect(DType::f32, Dims{channels})).address;
  };
  Dims each_channel(x.rank(), 1);
  std::copy_n(x.sizes.begin(), 2, each_channel.begin());
  const auto result = [&](size_t i) {
    return p.result(node.results[i]).expect(DType::f32, each_channel).address;
  };
  const std::array out{result(0), result(1), result(2)};
  if (x.count() == 0) return;
  const kernels::GroupAffine norm{
      x.sizes[0], {pixels, channels}, groups, node["epsilon"].real(), has_planes};
  p.emit(
      [=, weight = vector("weight"), bias = vector("bias"),
       workspace = p.allocate(DType::f32, Layout::contiguous({norm.workspace_floats()})).address](
          const Call& call) {
        norm.run(call.at<float>(x.address), call.at<float>(weight), call.at<float>(bias),
                 call.at<float>(workspace),
                 {call.at<float>(out[0]), call.at<float>(out[1]), call.at<float>(out[2])},
                 call.team);
      },
      static_cast<double>(x.count()) / 2);
}

Types group_affine_results(const ArgumentView& a) {
  Shape sizes = a.sizes("x");
  for (size_t i = 2; i < sizes.size(); ++i) sizes[i] = 1;
  return Types(3, {DType::f32, sizes});
}

Types norm_results(const ArgumentView& a) {
  const Shape& x = a.sizes("x");
  const Type each_row{DType::f32, with_size(x, std::ssize(x) - 1, 1)};
  return {{DType::f32, x}, each_row, each_row};
}

}  // namespace

Definitions normalisation() {
  return {
      {.schema = "norm(Real x, Real? addend, Real? weight, Real? bias, number epsilon, bool "
                 "centre, [Tensor spans], [str rounding])",
       .plan = norm,
       .results = norm_results,
       .first_inner_dim = last_dim,
       .has_weights = true,
       .writes_half = true},
      {.schema = "softmax(Tensor x, str kind)",
       .plan = softmax,
       .results = like_x,
       .first_inner_dim = last_dim},
      {.schema = "group_affine(Real x, Tensor? weight, Tensor? bias, int groups, number epsilon)",
       .plan = group_affine,
       .results = group_affine_results},
      {.schema = "moments(Tensor x)", .plan = moments, .results = two_by_column}};
}

}  // namespace strop::ops
