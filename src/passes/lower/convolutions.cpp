// Convolution and its gradients. Those of volumes are made of those of images.
#include <algorithm>
#include <numeric>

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

bool is_pointwise(const Geometry& g, const ConvMethod& method) {
  return method.name == "gemm" && g.stride == Shape{1, 1};
}

/// A contiguous copy of rearranged filters, which is kept between calls.
Value* kept_copy(Lowering& l, Value* filters) {
  if (l.purpose != Purpose::inference) return filters;
  return l.add("pack_cast", {{"x", filters}}, DType::f32, filters->sizes());
}

/// With a stride of 1 it is a convolution too, by the filters turned round.
Value* image_gradient(Lowering& l, Value* grad, Value* filters, const Geometry& g,
                      const Shape& sizes) {
  const ConvMethod method = g.method(l, filters->sizes(), grad->sizes());
  Value* turned = l.transpose(filters, 0, 1);
  // Only with a dilation can a transposed convolution of stride 1 have output padding.
  if (is_pointwise(g, method) && g.dilation == Shape{1, 1})
    return convolve(l, grad, turned, g, sizes);
  Geometry back = g;
  for (Expr& padding : back.padding) padding = 2 - padding;
  if (method.patch() == 0 || g.groups > 1 || std::ranges::min(constants(back.padding)) < 0 ||
      back.method(l, turned->sizes(), sizes).patch() == 0)
    return l.add("conv_image_gradient", g.after({{"grad", grad}, {"filters", filters}}), DType::f32,
                 sizes);
  // Tuning repacks a convolution's filters as they are, so it must see them turned already.
  if (l.purpose == Purpose::inference) {
    for (const int64_t side : {2, 3}) turned = l.take(turned, side, l.arange(3, 2, -1));
    return convolve(l, grad, kept_copy(l, turned), back, sizes);
  }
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

/// Of a transposed convolution.
bool windows_touch(Lowering& l, const Shape& filters) {
  const auto all_are = [&](const char* name, int64_t value) {
    return l[name].shape() == Shape(l[name].list().size(), value);
  };
  Shape stride = l["stride"].shape();
  stride.resize(filters.size() - 2, stride.at(0));
  return l["groups"].integer() == 1 && std::ranges::equal(stride, std::span(filters).subspan(2)) &&
         all_are("dilation", 1) && all_are("padding", 0) && all_are("output_padding", 0);
}

/// A transposed convolution whose windows just touch is a linear layer that gives each pixel a
/// patch.
Value* spread_patches(Lowering& l, Value* x, Value* filters, const Shape& sizes) {
  const int64_t sides = x->rank() - 2;
  const auto rotated = [](auto all, int64_t by) {
    std::rotate(all.begin() + 1, all.begin() + 1 + by, all.end());
    return all;
  };
  Value* pixels = l.permute(x, rotated(natural_order(x->rank()), 1));
  filters = l.permute(filters, rotated(natural_order(x->rank()), 1));
  const Shape& f = filters->sizes();
  Shape split(pixels->sizes().begin(), pixels->sizes().end() - 1);
  split.insert(split.end(), f.begin() + 1, f.end());
  Dims interleaved{0};
  for (int64_t side = 1; side <= sides; ++side)
    interleaved.insert(interleaved.end(), {side, sides + side});
  interleaved.push_back(2 * sides + 1);
  Value* weight = l.reshape(filters, {f[0], product(std::span(f).subspan(1))});
  Value* patches = l.linear(pixels, l.transpose(kept_copy(l, l.transpose(weight, 0, 1)), 0, 1));
  patches = l.reshape(l.permute(l.reshape(patches, split), interleaved), rotated(sizes, 1));
  return l.permute(patches, rotated(natural_order(x->rank()), sides));
}

/// A convolution of volumes, and its gradients. Each plane of a result is a convolution of images
/// whose channels are those of all the planes in its window.
class Volumes {
 public:
  Volumes(Lowering& l, const Geometry& g, const Shape& filters)
      : l_(l),
        g_(g),
        size_(Argument(filters.at(2)).integer()),
        stride_(l["stride"][0].integer()),
        dilation_(l["dilation"][0].integer()),
        padding_(l["padding"][0].integer()),
        is_depthwise_(g.groups > 1 && filters[0] == g.groups && filters[1] == 1) {
    require(product(filters) != 0, "it has no filters");
  }

  Value* convolved(Value* x, Value* filters, Value* bias, const Shape& sizes) const {
    const Shape& f = filters->sizes();
    Value* sum = nullptr;
    for (const Taps& taps : bundles({0, size_, 1})) {
      Value* own = l_.transpose(l_.slice(filters, 2, taps.first, taps.count), 1, 2);
      sum = plus(sum, convolve(l_, windows(x, taps, sizes[2]),
                               rearranged(own, {f[0], taps.count * f[1], f[3], f[4]}), g_,
                               {sizes[0] * sizes[2], sizes[1], sizes[3], sizes[4]}));
    }
    // Here the bias can be the convolution's epilogue.
    if (bias != nullptr) sum = plus(sum, per_channel(l_, bias, sum));
    return from_planes(l_, sum, sizes[0], sizes[2]);
  }

  /// Planes that are a stride apart form a *phase*: they get something from the same taps.
  Value* volume_gradient(Value* grad, Value* filters, const Shape& sizes) const {
    const Shape& f = filters->sizes();
    const Expr own_filters = Expr::apply("floordiv", {f[0], g_.groups});
    const Expr depth =
        stride_ == 1 ? sizes[2] : Expr::apply("floordiv", {sizes[2] + (stride_ - 1), stride_});
    const Shape planes{sizes[0] * depth, sizes[1], sizes[3], sizes[4]};
    std::vector<Value*> phases;
    for (int64_t phase = 0; phase < stride_; ++phase) {
      Value* sum = nullptr;
      for (const Taps& taps : bundles(reaching(phase))) {
        Dims starts;
        for (int64_t i = 0; i < taps.count; ++i)
          starts.push_back((phase - offset(taps.first + i * taps.step)) / stride_);
        Value* own = l_.reshape(l_.slice(filters, 2, taps.first, taps.count, taps.step),
                                {g_.groups, own_filters, f[1], taps.count, f[3], f[4]});
        own =
            rearranged(l_.permute(own, {0, 3, 1, 2, 4, 5}), {taps.count * f[0], f[1], f[3], f[4]});
        sum = plus(sum, image_gradient(l_, unfolded(grad, starts, 1, depth), own, g_, planes));
      }
      phases.push_back(l_.reshape(l_.permute(sum != nullptr ? sum : l_.zeros(planes), {0, 2, 3, 1}),
                                  {planes[0], 1, sizes[3], sizes[4], sizes[1]}));
    }
    Value* all =
        l_.reshape(l_.concat(phases, 1), {sizes[0], depth * stride_, sizes[3], sizes[4], sizes[1]});
    return l_.permute(l_.slice(all, 1, 0, sizes[2]), {0, 4, 1, 2, 3});
  }

  Value* filters_gradient(Value* grad, Value* x, const Shape& f) const {
    std::vector<Value*> parts;
    Value* planes = as_planes(l_, grad);
    for (const Taps& taps : bundles({0, size_, 1})) {
      Value* part = filter_gradient(l_, planes, windows(x, taps, grad->sizes()[2]), g_,
                                    {f[0], taps.count * f[1], f[3], f[4]});
      parts.push_back(l_.transpose(l_.reshape(part, {f[0], taps.count, f[1], f[3], f[4]}), 1, 2));
    }
    return l_.concat(parts, 2);
  }

 private:
  /// Some planes of the filters.
  struct Taps {
    int64_t first;
    int64_t count;
    int64_t step;
  };

  int64_t offset(int64_t tap) const { return tap * dilation_ - padding_; }

  Taps reaching(int64_t phase) const {
    const int64_t step = stride_ / std::gcd(stride_, dilation_);
    int64_t first = 0;
    while (first < size_ && (phase - offset(first)) % stride_ != 0) ++first;
    return {first, ceil_div(size_ - first, step), step};
  }

  /// The taps that each convolution of images takes. One that is depthwise stays so with one tap.
  std::vector<Taps> bundles(const Taps& taps) const {
    if (!is_depthwise_ && taps.count > 0) return {taps};
    std::vector<Taps> each(taps.count);
    for (int64_t i = 0; i < taps.count; ++i) each[i] = {taps.first + i * taps.step, 1, 1};
    return each;
  }

  Value* unfolded(Value* x, const Dims& starts, int64_t step, const Expr& depth) const {
    if (starts == Dims{0} && step == 1 && depth == x->sizes()[2]) return as_planes(l_, x);
    const Shape sizes = with_size(x->sizes(), 1, x->sizes()[1] * std::ssize(starts));
    return as_planes(l_,
                     l_.add("unfold_depth",
                            {{"x", x}, {"starts", starts}, {"step", step}, {"groups", g_.groups}},
                            DType::f32, with_size(sizes, 2, depth)));
  }

  Value* windows(Value* x, const Taps& taps, const Expr& depth) const {
    Dims starts(taps.count);
    for (int64_t i = 0; i < taps.count; ++i) starts[i] = offset(taps.first + i);
    return unfolded(x, starts, stride_, depth);
  }

  Value* rearranged(Value* filters, const Shape& sizes) const {
    return l_.reshape(size_ > 1 ? kept_copy(l_, filters) : filters, sizes);
  }

  Value* plus(Value* sum, Value* term) const {
    return sum == nullptr ? term : l_.call("add", {sum, term});
  }

  Lowering& l_;
  Geometry g_;
  int64_t size_;
  int64_t stride_;
  int64_t dilation_;
  int64_t padding_;
  bool is_depthwise_;
};

int64_t sides_of(Lowering& l) { return l.tensor("weight")->rank() - 2; }

Shape image_or_volume(Lowering& l, const Shape& sizes) {
  require(std::ssize(sizes) == sides_of(l) + 2, "its input has no batch dimension");
  return sides_of(l) == 3 ? sizes : as_image(sizes, sides_of(l));
}

Value* image_or_volume(Lowering& l, const std::string& name) {
  Value* x = l.floats(name);
  return l.reshape(x, image_or_volume(l, x->sizes()));
}

/// A transposed convolution is the gradient of a plain one's input.
Value* input_gradient(Lowering& l, Value* grad, Value* filters, const Geometry& g,
                      const Shape& sizes) {
  return sides_of(l) == 3 ? Volumes(l, g, filters->sizes()).volume_gradient(grad, filters, sizes)
                          : image_gradient(l, grad, filters, g, sizes);
}

Results convolution(Lowering& l) {
  l.ignore({"output_padding"});
  Value* x = image_or_volume(l, "input");
  Value* filters = image_or_volume(l, "weight");
  Value* bias = l.floats("bias");
  const Geometry g(l, sides_of(l));
  Value* out = nullptr;
  if (l.flag("transposed")) {
    const Shape sizes = image_or_volume(l, l.sizes());
    out = windows_touch(l, l.tensor("weight")->sizes()) ? spread_patches(l, x, filters, sizes)
                                                        : input_gradient(l, x, filters, g, sizes);
  } else if (sides_of(l) == 3) {
    return Volumes(l, g, filters->sizes()).convolved(x, filters, bias, l.sizes());
  } else {
    out = convolve(l, x, filters, g, l.sizes());
  }
  return bias == nullptr ? out : l.call("add", {out, per_channel(l, bias, out)});
}

/// For a transposed convolution, the roles are swapped.
Results convolution_gradients(Lowering& l) {
  l.ignore({"bias_sizes", "output_padding", "output_mask"});
  Value* grad = image_or_volume(l, "grad_output");
  Value* x = image_or_volume(l, "input");
  Value* filters = image_or_volume(l, "weight");
  const Geometry g(l, sides_of(l));
  const bool is_volume = sides_of(l) == 3;
  const auto for_filters = [&](Value* small, Value* large) {
    return is_volume
               ? Volumes(l, g, filters->sizes()).filters_gradient(small, large, filters->sizes())
               : filter_gradient(l, small, large, g, filters->sizes());
  };
  Value* for_bias = l.reduce("sum", grad, is_volume ? Dims{0, 2, 3, 4} : Dims{0, 2, 3});
  if (!l.flag("transposed"))
    return {input_gradient(l, grad, filters, g, x->sizes()), for_filters(grad, x), for_bias};
  require(l["output_padding"].shape() == Shape(l["output_padding"].list().size(), 0) ||
              g.dilation == Shape{1, 1},
          "there is no kernel for its output padding");
  return {is_volume ? Volumes(l, g, filters->sizes()).convolved(grad, filters, nullptr, x->sizes())
                    : convolve(l, grad, filters, g, x->sizes()),
          for_filters(x, grad), for_bias};
}

}  // namespace

void add_convolutions(Rules& rules) {
  rules.add({"convolution"}, convolution);
  rules.add({"convolution_backward"}, convolution_gradients);
}

}  // namespace strop::lowering
