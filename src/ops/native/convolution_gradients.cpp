// The gradients of `conv`. They take its stride, dilation, padding and groups.
#include "kernels/patches.h"
#include "kernels/window_gradients.h"
#include "kernels/winograd.h"
#include "ops/arithmetic.h"
#include "ops/conv_method.h"
#include "ops/definitions.h"
#include "ops/image.h"
#include "ops/rows.h"

namespace strop::ops {
namespace {

struct Problem {
  /// Only the sizes of `image` and `filters` are used.
  Problem(Planning& p, const Node& node, const Tensor& image, const Dims& filters) {
    require(filters.size() == 4, "expected filters with four dimensions");
    const Tensor given = p.dense(p.read(node["grad"]).expect(DType::f32, 4), channels_last());
    grad = given.address;
    patches = {window_of(p, node, image, given, {filters[2], filters[3]}), filters[0],
               node["groups"].integer(), ArithmeticArgument(node).fixed()};
    require(patches.groups > 0 && filters[0] % patches.groups == 0 &&
                given.sizes[1] == filters[0] &&
                image.sizes[1] == product(std::array{filters[1], patches.groups}) &&
                product(filters) > 0,
            "filters of ", filters, " cannot turn ", image.sizes, " into ", given.sizes);
    is_depthwise = patches.groups > 1 && patches.groups == filters[0] && filters[1] == 1;
    cycles =
        static_cast<double>(patches.window.pixels()) * static_cast<double>(product(filters)) / 16;
  }

  Address grad;
  kernels::Patches patches{};
  bool is_depthwise;
  double cycles;
};

Address allocate_floats(Planning& p, int64_t count) {
  return p.allocate(DType::f32, Layout::contiguous({count})).address;
}

/// conv_image_gradient(grad, filters, ...)
void image_gradient(Planning& p, const Node& node) {
  const Tensor filters = p.read(node["filters"]).expect_real(4);
  const Tensor out = p.result(node.result(), channels_last()).expect(DType::f32);
  const Problem problem(p, node, out, filters.sizes);
  if (problem.is_depthwise) {
    return p.emit(
        [=, weights = p.converted(filters, DType::f32, taps_first()).address](const Call& call) {
          kernels::depthwise_image_gradient(problem.patches.window, call.at<float>(problem.grad),
                                            call.at<float>(weights), call.at<float>(out.address),
                                            call.team);
        },
        problem.cycles);
  }
  const Tensor weights = p.contiguous(filters);
  p.emit(
      [=, workspace = allocate_floats(p, problem.patches.workspace_floats())](const Call& call) {
        problem.patches.image_gradient(call.at<float>(problem.grad), call.reals(weights),
                                       call.at<float>(workspace), call.at<float>(out.address),
                                       call.team);
      },
      problem.cycles, problem.patches.scratch_bytes());
}

/// conv_filter_gradient(grad, x, method, ...): of the method, only Winograd's is heeded.
void filter_gradient(Planning& p, const Node& node) {
  const Tensor x = p.converted(p.read(node["x"]).expect_real(4), DType::f32, channels_last());
  const Dims sizes = p.sizes(node.result());
  const Problem problem(p, node, x, sizes);
  const kernels::Patches& patches = problem.patches;
  if (problem.is_depthwise) {
    const kernels::Slabs slabs = kernels::depthwise_slabs(patches.window);
    const Tensor partials = allocate_partials(p, slabs, slabs.cols);
    p.emit(
        [=](const Call& call) {
          kernels::depthwise_filter_gradient(patches.window, call.at<float>(problem.grad),
                                             call.at<float>(x.address),
                                             call.at<float>(partials.address), call.team);
        },
        problem.cycles);
    return p.define(node.result(),
                    sum_partials(p, partials).view(Layout::dense(sizes, taps_first())));
  }
  const ConvMethod method = ConvMethod::named(node["method"].text(), sizes, patches.groups);
  method.check(patches.window);
  const kernels::Winograd winograd{patches.window, patches.filters, method.patch()};
  const bool transforms = winograd.patch > 0 && patches.groups == 1 &&
                          !(ArithmeticArgument(node).is_bf16() && method.yields_to_pairs());
  const Address workspace = allocate_floats(
      p,
      std::max(patches.workspace_floats(), transforms ? winograd.gradient_workspace_floats() : 0));
  p.emit(
      [=, out = p.result(node.result()).expect(DType::f32).address](const Call& call) {
        const float* grad = call.at<float>(problem.grad);
        const float* in = call.at<float>(x.address);
        if (!transforms || !winograd.filter_gradient(grad, in, call.at<float>(workspace),
                                                     call.at<float>(out), call.team))
          patches.filter_gradient(grad, in, call.at<float>(workspace), call.at<float>(out),
                                  call.team);
      },
      problem.cycles,
      std::max(patches.scratch_bytes(), transforms ? winograd.gradient_scratch_bytes() : 0));
}

}  // namespace

Definitions convolution_gradients() {
  return {{.schema = with_arithmetic(
               "conv_image_gradient(Tensor grad, Real filters, List stride, List dilation, "
               "List padding, int groups"),
           .plan = image_gradient},
          {.schema = with_arithmetic(
               "conv_filter_gradient(Tensor grad, Real x, str method, List stride, List "
               "dilation, List padding, int groups"),
           .plan = filter_gradient}};
}

}  // namespace strop::ops
