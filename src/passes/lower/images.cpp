// Convolution, pooling and resizing. One spatial dimension is two, with a height of 1.
#include <cmath>

#include "ops/convolution.h"
#include "passes/lower/lowering.h"

namespace strop::lowering {
namespace {

/// Sizes as batch x channel x height x width.
Shape as_image(Shape sizes, int64_t sides) {
  if (sides == 1) sizes.insert(sizes.end() - 1, 1);
  if (sizes.size() == 3) sizes.insert(sizes.begin(), 1);
  require(sides <= 2 && sizes.size() == 4, "there is no kernel for three spatial dimensions");
  return sizes;
}

/// A value for the height and one for the width. A single value stands for both.
Shape pair_of(const Argument& given, int64_t sides, int64_t neutral) {
  const Shape values = given.none() ? Shape{neutral} : given.shape();
  return {sides == 1 ? neutral : values.at(0), values.back()};
}

Dims constants(const Shape& shape) { return Argument(shape).integers(); }

struct Geometry {
  Shape stride;
  Shape dilation;
  Shape padding;
  int64_t groups;
};

Value* convolve(Lowering& l, Value* x, Value* filters, const Geometry& g, const Shape& sizes) {
  require(product(filters->sizes()) != 0, "it has no filters");
  const ConvMethod method = ConvMethod::choose(
      constants(filters->sizes()), constants(g.stride), constants(g.dilation), constants(g.padding),
      g.groups, as_integer(l.graph().example(sizes[0] * sizes[2] * sizes[3])));
  Value* packed = method.packed_floats == 0
                      ? nullptr
                      : l.add("pack_filters",
                              {{"filters", filters}, {"method", method.name}, {"groups", g.groups}},
                              DType::f32, {method.packed_floats});
  return l.add("conv",
               {{"x", x},
                {"filters", filters},
                {"packed", packed},
                {"method", method.name},
                {"stride", g.stride},
                {"dilation", g.dilation},
                {"padding", g.padding},
                {"groups", g.groups},
                {"epilogues", Argument::List(1)}},
               DType::f32, l.sizes());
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

Results convolution(Lowering& l) {
  l.ignore({"output_padding"});
  Value* filters = l.floats("weight");
  const int64_t sides = filters->rank() - 2;
  const Shape sizes = as_image(l.sizes(), sides);
  Value* x = l.floats("input");
  require(x->rank() == sides + 2, "its input has no batch dimension");
  const Geometry geometry{pair_of(l["stride"], sides, 1), pair_of(l["dilation"], sides, 1),
                          pair_of(l["padding"], sides, 0), l["groups"].integer()};
  Value* out = (l.flag("transposed") ? spread_patches : convolve)(
      l, l.reshape(x, as_image(x->sizes(), sides)),
      l.reshape(filters, as_image(filters->sizes(), sides)), geometry, sizes);
  Value* bias = l.floats("bias");
  if (bias == nullptr) return out;
  return l.call("add", {out, l.reshape(bias, with_size(Shape(out->rank() - 1, 1), 0, sizes[1]))});
}

Results pool(Lowering& l) {
  l.ignore({"ceil_mode"});
  Value* x = l.floats("self");
  const Shape size = pair_of(l["kernel_size"], 2, 1);
  const char* kind = l.name() != "avg_pool2d"      ? "max"
                     : l.flag("count_include_pad") ? "padded_mean"
                                                   : "mean";
  return l.add("pool",
               {{"x", l.reshape(x, as_image(x->sizes(), 2))},
                {"kind", kind},
                {"size", size},
                {"stride", l["stride"].list().empty() ? size : pair_of(l["stride"], 2, 1)},
                {"dilation", pair_of(l["dilation"], 2, 1)},
                {"padding", pair_of(l["padding"], 2, 0)}},
               DType::f32, as_image(l.sizes(), 2));
}

/// Resizing is separable: the width first, as in torch.
Rule resize(const char* mode, int64_t sides) {
  return [mode, sides](Lowering& l) {
    l.ignore({"output_size"});
    Value* x = l.floats(l["input"].none() ? "self" : "input");
    const Argument& factors = l["scale_factors"];
    for (int64_t side = sides - 1; side >= 0; --side) {
      const int64_t dim = x->rank() - sides + side;
      const Argument& factor = !factors.none() ? factors[side]
                                               : l[sides == 1  ? "scales"
                                                   : side == 0 ? "scales_h"
                                                               : "scales_w"];
      // Torch's kernels disagree on a factor that does not give the size exactly but rounds to 1
      // or 2.
      if (!factor.none() && factor.real() != std::floor(factor.real())) {
        require(factor.real() < 1 || (factor.real() >= 1.5 && factor.real() < 2) ||
                    factor.real() >= 2.5,
                "there is no kernel for the factor ", factor.real());
        require(as_integer(l.graph().example(x->sizes()[dim])) > 1 &&
                    (factor.real() < 1 || x->sizes()[dim].constant()),
                "there is no kernel for the factor ", factor.real(), " at this size");
      }
      x = l.add("resample",
                {{"x", x},
                 {"dim", dim},
                 {"mode", mode},
                 {"align_corners", l.flag("align_corners")},
                 {"factor", factor}},
                DType::f32, with_size(x->sizes(), dim, l.sizes()[dim]));
    }
    return x;
  };
}

}  // namespace

void add_images(Rules& rules) {
  rules.add({"convolution"}, convolution);
  rules.add({"max_pool2d_with_indices", "max_pool2d", "avg_pool2d"}, pool);
  rules.add({"_adaptive_avg_pool2d"}, resize("area", 2));
  rules.add({"upsample_nearest1d"}, resize("nearest", 1));
  rules.add({"upsample_nearest2d"}, resize("nearest", 2));
  rules.add({"_upsample_nearest_exact1d"}, resize("nearest_exact", 1));
  rules.add({"_upsample_nearest_exact2d"}, resize("nearest_exact", 2));
  rules.add({"upsample_linear1d"}, resize("linear", 1));
  rules.add({"upsample_bilinear2d"}, resize("linear", 2));
  rules.add({"upsample_bicubic2d"}, resize("cubic", 2));
}

}  // namespace strop::lowering
