// Ops that shrink or stretch images.
#include <algorithm>
#include <cmath>

#include "kernels/resample.h"
#include "kernels/window_gradients.h"
#include "ops/along.h"
#include "ops/definitions.h"
#include "ops/image.h"

namespace strop::ops {
namespace {

/// pool(x, kind, size, stride, dilation, padding): the kind is "max", "mean", or "padded_mean",
/// which counts the padding. A second result gets the int32 places of the maxima.
void pool(Planning& p, const Node& node) {
  const Tensor x = p.dense(p.read(node["x"]).expect(DType::f32, 4), channels_last());
  const Tensor out = p.result(node.result(), channels_last());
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
       count_padding = node["kind"].text() == "padded_mean"](const Call& call) {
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
  const Tensor out = p.result(node.result(), channels_last());
  const kernels::Window w = window_of(p, node, out, grad, p.integers(node["size"].shape()));
  require(grad.sizes[1] == w.channels, "cannot pool ", out.sizes, " to ", grad.sizes);
  p.emit(
      [=, from = grad.address, to = out.address,
       count_padding = node["kind"].text() == "padded_mean"](const Call& call) {
        if (is_max)
          return kernels::max_pool_gradient(w, call.at<float>(from), call.at<int32_t>(places),
                                            call.at<float>(to), call.team);
        kernels::average_pool_gradient(w, count_padding, call.at<float>(from), call.at<float>(to),
                                       call.team);
      },
      static_cast<double>(grad.count() * w.taps()) / 8);
}

/// The taps of torch's interpolation modes. Positions are computed in float, as torch computes
/// them, because the nearest modes round them.
class Interpolation {
 public:
  Interpolation(const Node& node, int64_t in, int64_t out)
      : mode_(node["mode"].text()), corners_(node["align_corners"].flag()), in_(in), out_(out) {
    const double factor = node["factor"].none() ? 0 : node["factor"].real();
    require(!(factor > 0 && factor < 0x1p-20), "the factor ", factor, " is too small");
    if (corners_) {
      scale_ = out > 1 ? static_cast<float>(in - 1) / static_cast<float>(out - 1) : 0;
    } else {
      scale_ = factor > 0 ? static_cast<float>(1 / factor)
                          : static_cast<float>(in) / static_cast<float>(out);
    }
  }

  kernels::Resampling taps() {
    for (int64_t i = 0; i < out_; ++i) {
      add_result(i);
      plan_.starts.push_back(std::ssize(plan_.taps));
    }
    return std::move(plan_);
  }

 private:
  void add(int64_t position, float weight) {
    plan_.taps.push_back({std::clamp<int64_t>(position, 0, in_ - 1), weight});
  }

  void add_result(int64_t i) {
    const auto at = static_cast<float>(i);
    if (mode_ == "area") {
      const int64_t begin = i * in_ / out_;
      const int64_t end = ceil_div((i + 1) * in_, out_);
      for (int64_t j = begin; j < end; ++j) add(j, 1 / static_cast<float>(end - begin));
      return;
    }
    if (mode_ == "nearest") return add(static_cast<int64_t>(at * scale_), 1.0F);
    if (mode_ == "nearest_exact")
      return add(static_cast<int64_t>(static_cast<float>((at + 0.5) * scale_)), 1.0F);

    float source = corners_ ? scale_ * at : std::fma(scale_, at + 0.5F, -0.5F);
    if (mode_ == "linear") source = in_ == out_ ? at : std::max(source, 0.0F);
    const int64_t left = std::min(static_cast<int64_t>(std::floor(source)), in_ - 1);
    const float t = std::clamp(source - static_cast<float>(left), 0.0F, 1.0F);
    if (mode_ == "linear") {
      add(left, 1 - t);
      return add(in_ == out_ ? left : left + 1, t);
    }
    require(mode_ == "cubic", "there is no mode ", mode_);
    // Keys's cubic convolution.
    constexpr float kA = -0.75F;
    const auto near = [](float d) { return ((kA + 2) * d - (kA + 3)) * d * d + 1; };
    const auto far = [](float d) { return ((kA * d - 5 * kA) * d + 8 * kA) * d - 4 * kA; };
    add(left - 1, far(t + 1));
    add(left, near(t));
    add(left + 1, near(1 - t));
    add(left + 2, far(2 - t));
  }

  std::string mode_;
  bool corners_;
  int64_t in_, out_;
  float scale_;
  kernels::Resampling plan_;
};

/// resample(x, dim, mode, align_corners, factor): to the result's length along `dim`. The mode is
/// "area", "nearest", "nearest_exact", "linear" or "cubic"; the factor is optional. With the
/// argument is_gradient, it is the transpose of the resampling from the result to `x`.
void resample(Planning& p, const Node& node) {
  const int64_t dim = node["dim"].integer();
  const Along along(p, p.read(node["x"]).expect(DType::f32, node.result()->rank()), {dim});
  const int64_t length = p.sizes(node.result())[dim];
  const Tensor out = along.result(p, node.result(), length).expect(DType::f32);
  if (out.count() == 0) return;
  require(along.axis.length > 0, "there is nothing to resample");
  // An axis of length 1 has no place in memory, so it takes the one that it has in the result.
  kernels::Axis axis = along.axis;
  if (length > 1) axis = {out.count() / length / out.strides[dim], axis.length, out.strides[dim]};
  p.emit(
      [plan = node.find("is_gradient") != nullptr
                  ? Interpolation(node, length, axis.length).taps().transposed(length)
                  : Interpolation(node, axis.length, length).taps(),
       axis, in = along.x.address, to = out.address](const Call& call) {
        plan.run(axis, call.at<float>(in), call.at<float>(to), call.team);
      },
      static_cast<double>(out.count() + along.x.count()));
}

}  // namespace

Definitions pooling() {
  return {{"pool", {pool}}, {"pool_gradient", {pool_gradient}}, {"resample", {resample}}};
}

}  // namespace strop::ops
