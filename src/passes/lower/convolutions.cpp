// Convolution and its gradients.
#include <algorithm>

#include "ops/conv_method.h"
#include "passes/lower/lowering.h"

namespace strop::lowering {
namespace {

Dims constants(const Shape& shape) { return Argument(shape).integers(); }

struct Geometry {
  Geometry(Lowering& l, int64_t sides)
      : stride(pair_of(l["stride"], sides, 1)),
        dilation(pair_of(l["dilation"], sides, 1)),
        padding(pair_of(l["padding"], sides, 0)),
        groups(l["groups"].integer()) {}

  /// `sizes` are the result's.
  ConvMethod method(const Lowering& l, const Shape& filters, const Shape& sizes) const {
    require(product(filters) != 0, "it has no filters");
    return ConvMethod::choose(constants(filters), constants(stride), constants(dilation),
                              constants(padding), groups,
                              as_integer(l.graph().example(sizes[0] * sizes[2] * sizes[3])),
                              l.purpose == Purpose::training);
  }

  Arguments after(Arguments first) const {
    first.insert(
        first.end(),
        {{"stride", stride}, {"dilation", dilation}, {"padding", padding}, {"groups", groups}});
    return first;
  }

  Shape stride;
  Shape dilation;
  Shape padding;
  int64_t groups;
};

/// `sizes` may leave out a height of 1.
Value* convolve(Lowering& l, Value* x, Value* filters, const Geometry& g, const Shape& sizes) {
  ConvMethod method = g.method(l, filters->sizes(), as_image(sizes, std::ssize(sizes) - 2));
  // The larger squares round three times as much. That tips more ReLUs over, each of which changes
  // the gradients by far more than it does the result. In the backward pass nothing can tip.
  if (l.purpose == Purpose::training && l.name() == "convolution" && method.patch() == 4)
    method = ConvMethod::named("winograd2", constants(filters->sizes()), g.groups);
  // Half precision is read in place, which halves what comes from memory.
  if (!is_half(l.source().result()->dtype()) && l.purpose == Purpose::inference)
    method =
        method.for_kept_filters(constants(filters->sizes()),
                                as_integer(l.graph().example(product(with_size(sizes, 1, 1)))));
  Value* packed =
      method.packed_floats == 0
          ? nullptr
          : l.make("pack_filters",
                   {{"filters", filters}, {"method", method.name}, {"groups", g.groups}});
  Value* out =
      l.add("conv",
            g.after({{"x", x}, {"filters", filters}, {"packed", packed}, {"method", method.name}}),
            DType::f32, sizes);
  l.graph().set(*out->producer, "epilogues", Argument::List(1));
  return out;
}

/// A transposed convolution whose windows just touch is a linear layer that gives each pixel a
/// patch.
Value* spread_patches(Lowering& l, Value* x, Value* filters, const Geometry& g,
                      const Shape& sizes) {
  const Shape& in = x->sizes();
  const Shape& f = filters->sizes();
  require(g.groups == 1 && g.stride == Shape{f[2], f[3]} && g.dilation == Shape{1, 1} &&
              g.padding == Shape{0, 0} &&
              l["output_padding"].shape() == Shape(l["output_padding"].list().size(), 0),
          "there is no kernel for a transposed convolution whose windows overlap or leave gaps");
  Value* patches =
      l.linear(l.permute(x, {0, 2, 3, 1}), l.reshape(filters, {f[0], f[1] * f[2] * f[3]}));
  patches =
      l.permute(l.reshape(patches, {in[0], in[2], in[3], f[1], f[2], f[3]}), {0, 1, 4, 2, 5, 3});
  return l.permute(l.reshape(patches, {sizes[0], sizes[2], sizes[3], sizes[1]}), {0, 3, 1, 2});
}

Value* image(Lowering& l, const std::string& name) {
  Value* x = l.floats(name);
  const int64_t sides = l.floats("weight")->rank() - 2;
  require(x->rank() == sides + 2, "its input has no batch dimension");
  return l.reshape(x, as_image(x->sizes(), sides));
}

Results convolution(Lowering& l) {
  l.ignore({"output_padding"});
  const int64_t sides = l.floats("weight")->rank() - 2;
  Value* x = image(l, "input");
  Value* filters = image(l, "weight");
  const Geometry geometry(l, sides);
  Value* out = l.flag("transposed")
                   ? spread_patches(l, x, filters, geometry, as_image(l.sizes(), sides))
                   : convolve(l, x, filters, geometry, l.sizes());
  Value* bias = l.floats("bias");
  return bias == nullptr ? out : l.call("add", {out, per_channel(l, bias, out)});
}

bool is_pointwise(const Geometry& g, const ConvMethod& method) {
  return method.name == "gemm" && g.stride == Shape{1, 1};
}

/// With a stride of 1 it is a convolution too, by the filters turned round.
Value* image_gradient(Lowering& l, Value* grad, Value* filters, const Geometry& g,
                      const Shape& sizes) {
  const ConvMethod method = g.method(l, filters->sizes(), grad->sizes());
  Value* turned = l.transpose(filters, 0, 1);
  if (is_pointwise(g, method)) return convolve(l, grad, turned, g, sizes);
  Geometry back = g;
  for (Expr& padding : back.padding) padding = 2 - padding;
  if (method.patch() == 0 || std::ranges::min(constants(back.padding)) < 0 ||
      back.method(l, turned->sizes(), sizes).patch() == 0)
    return l.add("conv_image_gradient", g.after({{"grad", grad}, {"filters", filters}}), DType::f32,
                 sizes);
  Value* out = convolve(l, grad, turned, back, sizes);
  for (Node* node : {out->producer, (*out->producer)["packed"].value()->producer})
    l.graph().set(*node, "is_flipped", true);
  return out;
}

Value* filter_gradient(Lowering& l, Value* grad, Value* x, const Geometry& g, const Shape& sizes) {
  const ConvMethod method = g.method(l, sizes, grad->sizes());
  if (!is_pointwise(g, method))
    return l.add("conv_filter_gradient",
                 g.after({{"grad", grad}, {"x", x}, {"method", method.name}}), DType::f32, sizes);
  const auto pixels = [&](Value* images) {
    const Shape& all = images->sizes();
    return l.reshape(l.permute(images, {0, 2, 3, 1}), {all[0] * all[2] * all[3], all[1]});
  };
  return l.linear(l.transpose(pixels(grad), 0, 1), pixels(x));
}

/// A transposed convolution is the gradient of a plain one's image, so the roles are swapped.
Results convolution_gradients(Lowering& l) {
  l.ignore({"bias_sizes", "output_padding", "output_mask"});
  Value* grad = image(l, "grad_output");
  Value* x = image(l, "input");
  Value* filters = image(l, "weight");
  const Geometry g(l, l.floats("weight")->rank() - 2);
  Value* for_bias = l.reduce("sum", grad, {0, 2, 3});
  if (!l.flag("transposed"))
    return {image_gradient(l, grad, filters, g, x->sizes()),
            filter_gradient(l, grad, x, g, filters->sizes()), for_bias};
  require(l["output_padding"].shape() == Shape(l["output_padding"].list().size(), 0) ||
              g.dilation == Shape{1, 1},
          "there is no kernel for its output padding");
  return {convolve(l, grad, filters, g, x->sizes()),
          filter_gradient(l, x, grad, g, filters->sizes()), for_bias};
}

}  // namespace

void add_convolutions(Rules& rules) {
  rules.add({"convolution"}, convolution);
  rules.add({"convolution_backward"}, convolution_gradients);
}

}  // namespace strop::lowering
