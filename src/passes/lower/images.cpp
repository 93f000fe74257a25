// Pooling and resizing, and their gradients.
#include <algorithm>
#include <cmath>

#include "passes/lower/lowering.h"
#include "passes/match.h"

namespace strop::lowering {
namespace {

/// The arguments of a `pool`, whose window has the sides that `sides(argument, neutral value)`
/// takes.
template <class Sides>
Arguments pooling_arguments(Lowering& l, const Sides& sides) {
  l.ignore({"ceil_mode"});
  const Shape size = sides(l["kernel_size"], 1);
  const char* kind = l.name().starts_with("max")   ? "max"
                     : l.flag("count_include_pad") ? "padded_mean"
                                                   : "mean";
  return {{"kind", kind},
          {"size", size},
          {"stride", l["stride"].list().empty() ? size : sides(l["stride"], 1)},
          {"dilation", sides(l["dilation"], 1)},
          {"padding", sides(l["padding"], 0)}};
}

Arguments across_planes(Lowering& l) {
  return pooling_arguments(
      l, [](const Argument& given, int64_t neutral) { return pair_of(given, 2, neutral); });
}

/// For images with a row for each plane.
Arguments along_depth(Lowering& l) {
  return pooling_arguments(l, [](const Argument& given, int64_t neutral) {
    return Shape{given.none() ? neutral : given[0].expr(), neutral};
  });
}

Value* image(Lowering& l, Value* x) { return l.reshape(x, as_image(x->sizes(), 2)); }

Shape as_volume(Shape sizes) {
  if (sizes.size() == 4) sizes.insert(sizes.begin(), 1);
  return sizes;
}

/// Where the model itself reads the places of the maxima, ties go as they do in eager.
Value* to_be_pooled(Lowering& l) {
  Value* x = l.floats("self");
  const auto is_gradient = [](const Node* user) {
    return user->op.find("_backward") != std::string::npos;
  };
  if (!l.wants(1) || std::ranges::all_of(l.source().results[1]->uses, is_gradient)) return x;
  return l.exactly(l.tensor("self"));
}

/// With the places of the maxima, if the source's are used.
std::vector<Value*> pooled(Lowering& l, Value* images, Arguments arguments, const Shape& sizes) {
  arguments.emplace(arguments.begin(), "x", images);
  std::vector<Type> types{{DType::f32, sizes}};
  if (l.wants(1)) types.push_back({DType::i32, sizes});
  return l.node("pool", std::move(arguments), types).results;
}

Results pool(Lowering& l) {
  return pooled(l, image(l, to_be_pooled(l)), across_planes(l), as_image(l.sizes(), 2));
}

/// Pooling is separable. Each plane comes first, so that ties go as they do in eager.
std::vector<Value*> pooled_volume(Lowering& l, Value* x, const Arguments& across,
                                  const Arguments& deeper) {
  const Shape in = as_volume(x->sizes());
  const Shape out = as_volume(l.sizes());
  const Expr area = out[3] * out[4];
  const auto as_rows = [&](Value* planes) {
    return l.reshape(from_planes(l, planes, in[0], in[2]), {in[0], in[1], in[2], area});
  };
  const auto flat =
      pooled(l, as_planes(l, l.reshape(x, in)), across, {in[0] * in[2], in[1], out[3], out[4]});
  auto deep = pooled(l, as_rows(flat[0]), deeper, {in[0], in[1], out[2], area});
  if (!l.wants(1)) return deep;
  Value* starts = l.reshape(l.arange(in[2], 0, in[3] * in[4]), {in[2], 1});
  Value* places = l.call("add", {l.cast(as_rows(flat[1]), DType::i64), starts});
  const auto as_list = [&](Value* rows) {
    return l.transpose(l.reshape(rows, {in[0], in[1], rows->sizes()[2] * area}), 1, 2);
  };
  Value* winners = as_list(l.cast(deep[1], DType::i64));
  places = l.add("gather", {{"x", as_list(places)}, {"from", along(1, winners)}, {"wrap", false}},
                 DType::i64, winners->sizes());
  return {deep[0], l.transpose(places, 1, 2)};
}

/// Eager has no such average in half precision, and tracing does not know.
void require_eager_has_it(Lowering& l) {
  require(l.name().starts_with("max") || !is_half(l.dtype()), "there is no kernel for ", l.dtype());
}

Results pool_volume(Lowering& l) {
  require_eager_has_it(l);
  return pooled_volume(l, to_be_pooled(l), across_planes(l), along_depth(l));
}

/// The positions in each of `out` adaptive windows over `in` elements, with the last repeated until
/// there are `length`.
Value* adaptive_windows(Lowering& l, const Expr& in, int64_t out, const Expr& length) {
  const auto edges = [&](const Expr& start) {
    return l.call("floor_divide",
                  {l.reshape(l.arange(out, start, in), {out, 1}), l.scalar(DType::i64, out)});
  };
  Value* positions =
      l.call("minimum", {l.call("add", {edges(0), l.arange(length)}), edges(in - 1)});
  return l.reshape(positions, {length * out});
}

/// Windows that are not all alike are first laid side by side, at one length.
Rule adaptive_max_pool(int64_t sides) {
  return [sides](Lowering& l) -> Results {
    l.ignore({"output_size"});
    Value* x = to_be_pooled(l);
    const int64_t first = x->rank() - sides;
    const Shape area(x->sizes().begin() + first, x->sizes().end());
    Value* origins = l.reshape(l.arange(product(area)), area);
    Shape size;
    for (int64_t side = 0; side < sides; ++side) {
      const Expr& in = area[side];
      const int64_t out = l.sizes()[first + side].constant().value_or(0);
      require(out > 0, "there is no kernel for a result that is empty or of varying size");
      const bool divides = out == 1 || Expr::apply("mod", {in, out}) == 0;
      size.push_back(out == 1 ? in : Expr::apply("floordiv", {in, out}) + (divides ? 0 : 2));
      require(as_integer(l.graph().example(size.back())) <= 1 << 20, "its window is too large");
      if (divides) continue;
      Value* positions = adaptive_windows(l, in, out, size.back());
      x = l.take(x, first + side, positions);
      origins = l.take(origins, side, positions);
    }
    const auto window = [](const Shape& each) {
      return Arguments{{"kind", "max"},
                       {"size", each},
                       {"stride", each},
                       {"dilation", Shape{1, 1}},
                       {"padding", Shape{0, 0}}};
    };
    auto results = sides == 3
                       ? pooled_volume(l, x, window({size[1], size[2]}), window({size[0], 1}))
                       : pooled(l, image(l, x), window(size), as_image(l.sizes(), 2));
    if (l.wants(1) && made_by(origins, "gather") != nullptr)
      results[1] = l.take(l.reshape(origins, {product(origins->sizes())}), 0, results[1]);
    return results;
  };
}

/// For any maxima whose places are numbered through all the sides.
Rule gradient_by_places(int64_t sides) {
  return [sides](Lowering& l) {
    l.ignore({"self", "kernel_size", "stride", "padding", "dilation", "ceil_mode"});
    const auto as_list = [&](const Shape& sizes) {
      const auto others = std::span(sizes).first(sizes.size() - sides);
      return Shape{others.size() == 2 ? others[0] : 1, others.back(),
                   product(std::span(sizes).last(sides))};
    };
    const auto channels_last = [&](Value* x) {
      return l.transpose(l.reshape(x, as_list(x->sizes())), 1, 2);
    };
    Value* sums =
        l.scatter_add(channels_last(l.zeros(l.sizes())), channels_last(l.floats("grad_output")),
                      along(1, channels_last(l.operand("indices", DType::i64))));
    return l.transpose(sums, 1, 2);
  };
}

Results volume_average_gradient(Lowering& l) {
  l.ignore({"self"});
  require_eager_has_it(l);
  Value* grad = l.floats("grad_output");
  const Shape in = as_volume(l.sizes());
  const Shape out = as_volume(grad->sizes());
  const Expr area = out[3] * out[4];
  const auto spread = [&](Value* images, Arguments arguments, const Shape& sizes) {
    arguments.emplace_back("grad", images);
    return l.add("pool_gradient", std::move(arguments), DType::f32, sizes);
  };
  grad = spread(l.reshape(grad, {in[0], in[1], out[2], area}), along_depth(l),
                {in[0], in[1], in[2], area});
  grad = spread(as_planes(l, l.reshape(grad, with_size(out, 2, in[2]))), across_planes(l),
                {in[0] * in[2], in[1], in[3], in[4]});
  return from_planes(l, grad, in[0], in[2]);
}

Results pool_gradient(Lowering& l) {
  l.ignore({"self"});
  Arguments arguments = across_planes(l);
  arguments.emplace_back("grad", image(l, l.floats("grad_output")));
  if (Value* indices = l["indices"].optional()) {
    // Only a window's own places will do, and `pool` gives them in half the bytes.
    Value* places = operand(made_by(before_reshapes(indices), "cast"), "a");
    require(made_by(places, "pool") != nullptr, "its indices are not those of a pooling");
    arguments.emplace_back("places", places);
  }
  return l.add("pool_gradient", std::move(arguments), DType::f32, as_image(l.sizes(), 2));
}

/// Torch has two kernels for "nearest-exact", which part where a pixel's centre falls on an edge.
/// This is whether it would choose the one that rounds a position, for the general case.
Expr rounds_centre(Lowering& l, int64_t sides) {
  if (sides == 1) return 1;
  const Value* x = l.traced(0);
  Expr is_channels_last = 1;
  Expr stride = 1;
  for (const int64_t dim : {1, 3, 2, 0}) {
    const Expr& size = x->sizes()[dim];
    is_channels_last =
        is_channels_last *
        Expr::apply("max", {Expr::apply("eq", {size, 1}),
                            Expr::apply("eq", {x->placement().strides[dim], stride})});
    stride = stride * size;
  }
  return Expr::apply("eq", {is_channels_last * Expr::apply("lt", {3, x->sizes()[1]}), 0}) *
         Expr::apply("lt", {128, l.sizes()[2] + l.sizes()[3]});
}

/// Resizing is separable: the width first, as in torch.
Rule resize(const char* mode, int64_t sides) {
  return [mode, sides](Lowering& l) {
    l.ignore({"output_size", "input_size", "self"});
    const bool is_gradient = !l["grad_output"].none();
    Value* x = l.floats(is_gradient ? "grad_output" : l["input"].none() ? "self" : "input");
    const Argument& factors = l["scale_factors"];
    for (int64_t side = sides - 1; side >= 0; --side) {
      const int64_t dim = x->rank() - sides + side;
      constexpr std::array kNames{"scales_d", "scales_h", "scales_w"};
      const Argument& factor =
          !factors.none() ? factors[side] : l[sides == 1 ? "scales" : kNames.at(3 - sides + side)];
      // Torch's kernels disagree on a factor that does not give the size exactly but rounds to 1
      // or 2.
      if (!factor.none() && factor.real() != std::floor(factor.real())) {
        require(!is_gradient, "there is no kernel for the factor ", factor.real());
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
      if (is_gradient) l.graph().set(*x->producer, "is_gradient", true);
      if (!is_gradient && mode == std::string_view("nearest_exact"))
        l.graph().set(*x->producer, "rounds_centre", rounds_centre(l, sides));
    }
    return x;
  };
}

}  // namespace

Shape as_image(Shape sizes, int64_t sides) {
  if (sides == 1) sizes.insert(sizes.end() - 1, 1);
  if (sizes.size() == 3) sizes.insert(sizes.begin(), 1);
  require(sides <= 2 && sizes.size() == 4, "there is no kernel for ", sides, " spatial dimensions");
  return sizes;
}

Shape pair_of(const Argument& given, int64_t sides, int64_t neutral) {
  const Shape values = given.none() ? Shape{neutral} : given.shape();
  return {sides == 1 ? neutral : values.at(values.size() == 3 ? 1 : 0), values.back()};
}

Value* as_planes(Lowering& l, Value* volume) {
  const Shape& sizes = volume->sizes();
  return l.reshape(l.transpose(volume, 1, 2), {sizes[0] * sizes[2], sizes[1], sizes[3], sizes[4]});
}

Value* from_planes(Lowering& l, Value* planes, const Expr& batch, const Expr& depth) {
  const Shape& sizes = planes->sizes();
  return l.transpose(l.reshape(planes, {batch, depth, sizes[1], sizes[2], sizes[3]}), 1, 2);
}

void add_images(Rules& rules) {
  rules.add({"max_pool2d_with_indices", "max_pool2d", "avg_pool2d"}, pool);
  rules.add({"max_pool2d_with_indices_backward", "avg_pool2d_backward"}, pool_gradient);
  rules.add({"_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward"}, resize("area", 2));
  rules.add({"max_pool3d_with_indices", "avg_pool3d"}, pool_volume);
  rules.add({"avg_pool3d_backward"}, volume_average_gradient);
  rules.add({"adaptive_max_pool2d"}, adaptive_max_pool(2));
  rules.add({"adaptive_max_pool3d"}, adaptive_max_pool(3));
  rules.add({"adaptive_max_pool2d_backward"}, gradient_by_places(2));
  rules.add({"max_pool3d_with_indices_backward", "adaptive_max_pool3d_backward"},
            gradient_by_places(3));
  rules.add({"_adaptive_avg_pool3d", "_adaptive_avg_pool3d_backward"}, resize("area", 3));
  rules.add({"upsample_nearest3d", "upsample_nearest3d_backward"}, resize("nearest", 3));
  rules.add({"upsample_trilinear3d", "upsample_trilinear3d_backward"}, resize("linear", 3));
  rules.add({"upsample_nearest1d", "upsample_nearest1d_backward"}, resize("nearest", 1));
  rules.add({"upsample_nearest2d", "upsample_nearest2d_backward"}, resize("nearest", 2));
  rules.add({"_upsample_nearest_exact1d", "_upsample_nearest_exact1d_backward"},
            resize("nearest_exact", 1));
  rules.add({"_upsample_nearest_exact2d", "_upsample_nearest_exact2d_backward"},
            resize("nearest_exact", 2));
  rules.add({"upsample_linear1d", "upsample_linear1d_backward"}, resize("linear", 1));
  rules.add({"upsample_bilinear2d", "upsample_bilinear2d_backward"}, resize("linear", 2));
  rules.add({"upsample_bicubic2d", "upsample_bicubic2d_backward"}, resize("cubic", 2));
}

}  // namespace strop::lowering
