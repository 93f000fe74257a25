// Convolutions in int8, and the images in bytes that pass between them.
//
// Such a convolution keeps all its arguments, so that tuning can be undone, and gains `int8` =
// [image, packed, residual]. An image is [bytes, scales, factors]: the results of a `to_bytes`, and
// its argument. `packed` is from `pack_weight`, or for a depthwise convolution is taps x channels
// floats. The residual is an image or none.
#include "ops/native/byte_images.h"

#include <cmath>

#include "kernels/byte_conv.h"
#include "ops/conv_epilogue.h"
#include "ops/definitions.h"
#include "ops/image.h"
#include "ops/native/convolution.h"
#include "ops/native/quantization.h"

namespace strop {
namespace {

/// A `kernels::ByteImages`, planned.
struct Bytes {
  Address data;
  Address scales;
  Address factors;

  /// `sizes` are those of the images in floats.
  static Dims sizes_for(const Dims& sizes) {
    require(sizes.size() == 4 && sizes[1] > 0, "images of ", sizes, " cannot be in bytes");
    return {sizes[0], sizes[2], sizes[3], kernels::pixel_bytes(sizes[1])};
  }
  static Address factors_of(Planning& p, const Argument& factors, const Dims& sizes) {
    return p.read_vector(factors).expect(DType::f32, Dims{sizes[1]}).address;
  }
  static Bytes read(Planning& p, const Argument& image, const Dims& sizes) {
    const Node* maker = image[0].value()->producer;
    require(maker != nullptr && maker->op == "to_bytes" &&
                maker->results == std::vector{image[0].value(), image[1].value()},
            "an image in bytes comes from to_bytes");
    return {p.read(image[0]).expect(DType::u8, sizes_for(sizes)).address, p.read(image[1]).address,
            factors_of(p, image[2], sizes)};
  }

  kernels::ByteImages of(const Call& call) const {
    return {call.at<uint8_t>(data), call.at<kernels::ByteScale>(scales), call.at<float>(factors)};
  }
};

struct ByteResult {
  Bytes bytes;
  kernels::ByteScale guess{};
};

/// Its result is in floats unless it goes `to` bytes.
void plan_conv(Planning& p, const Node& node, const ByteResult& to) {
  const ConvSizes sizes(p, node);
  const kernels::Window& w = sizes.window;
  const Dims out_sizes = p.sizes(node.result());
  const Argument& int8 = node["int8"];
  const Bytes in = Bytes::read(p, int8[0], p.sizes(node["x"].value()));
  CommonSteps steps(node);
  Bytes residual;
  if (!int8[2].none()) {
    require(std::exchange(steps.residual, nullptr) != nullptr, "it has no residual");
    residual = Bytes::read(p, int8[2], out_sizes);
  }
  const Tensor out = to.bytes.data.buffer >= 0
                         ? Tensor{Layout::dense(out_sizes, channels_last())}
                         : p.result(node.result(), channels_last()).expect_real();
  if (out.count() == 0) return;
  const ConvEpilogue epilogue(p, steps, out, channels_last());
  // Emits `run(call, finish)`.
  const auto emit = [&](int64_t scratch, const auto& run) {
    p.emit(
        [=](const Call& call) {
          run(call, {ConvEpilogue::Bound(epilogue, call).finish, residual.of(call),
                     call.at<float>(epilogue.raw()), to.bytes.of(call), to.guess});
        },
        static_cast<double>(w.pixels()) * static_cast<double>(product(sizes.filters)) / 32,
        scratch);
  };
  const Tensor packed = p.contiguous(p.read(int8[1]));
  if (sizes.method.name == "depthwise") {
    require(w.channels % 4 == 0, "a depthwise convolution on bytes takes whole words");
    packed.expect(DType::f32, Dims{w.taps(), w.channels});
    return emit(kernels::depthwise_scratch_bytes(w),
                [=](const Call& call, const kernels::ByteFinish& finish) {
                  kernels::depthwise_on_bytes(w, in.of(call), call.at<float>(packed.address),
                                              finish, call.team);
                });
  }
  require(sizes.groups == 1, "a convolution in int8 has one group");
  const kernels::ByteConvolution conv(w, sizes.filters[0]);
  expect_packed(packed, Precision::int8, {conv.depth(), sizes.filters[0]});
  const Address workspace =
      p.allocate(DType::u8, Layout::contiguous({conv.workspace_bytes()})).address;
  emit(conv.scratch_bytes(), [=](const Call& call, const kernels::ByteFinish& finish) {
    conv.run(in.of(call), call.at<uint32_t>(packed.address), call.at<uint8_t>(workspace), finish,
             call.team);
  });
}

const Node* deferred(const Value* value, std::string_view op) {
  const Node* node = value->producer;
  return node != nullptr && node->op == op && node->find("is_deferred") != nullptr ? node : nullptr;
}

/// Rounding keeps the order of numbers, so their maxima can be taken in bytes.
void plan_conv_and_pool(Planning& p, const Node& pool, const ByteResult& to) {
  const Value* x = pool["x"].value();
  const Node* conv = deferred(x, "conv");
  const Dims in = p.sizes(x);
  const Dims out = p.sizes(pool.result());
  const kernels::Window w = window_of(p, pool, {Layout::contiguous(in)}, {Layout::contiguous(out)},
                                      p.integers(pool["size"].shape()));
  require(conv != nullptr && pool["kind"].text() == "max" && in[1] == out[1],
          "only a convolution's maxima can be pooled in bytes");
  ByteResult whole = to;
  whole.bytes.data = p.allocate(DType::u8, Layout::contiguous(Bytes::sizes_for(in))).address;
  plan_conv(p, *conv, whole);
  p.emit(
      [=](const Call& call) {
        kernels::max_pool_bytes(w, call.at<uint8_t>(whole.bytes.data),
                                call.at<uint8_t>(to.bytes.data), call.team);
      },
      static_cast<double>(product(out) * w.taps()) / 32);
}

/// to_bytes(x, factors, step, zero): images as `kernels::ByteImages`, with the last two as the
/// guess. It plans the convolution, or the convolution and the pool, that `is_deferred` before it,
/// so that `x` is never stored.
void to_bytes(Planning& p, const Node& node) {
  const Value* x = node["x"].value();
  const Dims sizes = p.sizes(x);
  const double step = p.real(node["step"]);
  const int64_t zero = p.integer(node["zero"]);
  require(step >= 1e-30 && step <= 1e30 && zero >= 0 && zero <= 255, "its scale is out of range");
  const ByteResult to{
      {p.result(node.results.at(0)).expect(DType::u8, Bytes::sizes_for(sizes)).address,
       p.result(node.results.at(1)).expect(DType::f32, Dims{sizes[0], 4}).address,
       Bytes::factors_of(p, node["factors"], sizes)},
      {static_cast<float>(step), static_cast<float>(zero)}};
  if (const Node* conv = deferred(x, "conv")) return plan_conv(p, *conv, to);
  if (const Node* pool = deferred(x, "pool")) return plan_conv_and_pool(p, *pool, to);
  const auto side = [&](size_t dim) { return kernels::Slide{sizes[dim], sizes[dim], 1, 1, 1, 0}; };
  const Address in =
      padded(p, p.read(x).expect_real(4), DType::f32, {sizes[0], sizes[1], side(2), side(3)})
          .address;
  p.emit(
      [=](const Call& call) {
        kernels::to_bytes(call.at<float>(in), sizes[0], sizes[2] * sizes[3], sizes[1],
                          {.bytes = to.bytes.of(call), .guess = to.guess}, call.team);
      },
      static_cast<double>(product(sizes)) / 4);
}

Types to_bytes_results(const ArgumentView& a) {
  const Shape& x = a.sizes("x");
  const int64_t channels = x.at(1).constant().value_or(0);
  return {{DType::u8, {x[0], x.at(2), x.at(3), kernels::pixel_bytes(channels)}},
          {DType::f32, {x[0], 4}}};
}

}  // namespace

void plan_int8_conv(Planning& planning, const Node& conv) { plan_conv(planning, conv, {}); }

namespace ops {

Definitions byte_images() {
  return {{.schema = "to_bytes(Real x, Tensor factors, number step, int zero)",
           .plan = to_bytes,
           .results = to_bytes_results}};
}

}  // namespace ops
}  // namespace strop
