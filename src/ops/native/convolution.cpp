#include "ops/native/convolution.h"

#include "kernels/conv_block.h"
#include "kernels/depthwise.h"
#include "kernels/pad_image.h"
#include "kernels/pair_gemm.h"
#include "kernels/patches.h"
#include "kernels/winograd.h"
#include "ops/conv_epilogue.h"
#include "ops/definitions.h"
#include "ops/image.h"
#include "ops/native/byte_images.h"
#include "ops/product.h"

namespace strop {

ConvSizes::ConvSizes(const Planning& p, const Node& conv)
    : filters(p.sizes(conv["filters"].value())),
      groups(conv["groups"].integer()),
      method(ConvMethod::named(conv["method"].text(), filters, groups)),
      order(conv.result()->rank() == 3 ? Dims{0, 2, 1} : channels_last()) {
  const Dims in = p.sizes(conv["x"].value());
  Dims out = p.sizes(conv.result());
  if (out.size() == 3) out.insert(out.begin() + 2, 1);
  window = window_of(p, conv, {Layout::contiguous(in)}, {Layout::contiguous(out)},
                     {filters[2], filters[3]});
  require(window.channels == product(std::array{filters[1], groups}) && out[1] == filters[0],
          "filters of ", filters, " cannot turn ", in, " into ", out);
  require(method.name != "depthwise" || (filters[0] == groups && filters[1] == 1),
          "a depthwise convolution has a filter for each channel");
  method.check(window);
}

Tensor padded(Planning& p, const Tensor& x, DType dtype, const kernels::Window& w) {
  const kernels::Window whole = kernels::with_padding_inside(w);
  const Layout layout =
      Layout::dense({w.batch, w.channels, whole.y.in, whole.x.in}, channels_last());
  if (x.dtype == dtype && x.sizes == layout.sizes && x.same_as(layout)) return x.view(layout);
  Tensor image = p.allocate(dtype, layout);
  p.emit(
      [=](const Call& call) {
        const kernels::Matrix line{call.reals(x).data, x.strides[3], x.strides[1], x.dtype};
        kernels::pad_images(w, {line, x.strides[2], x.strides[0]}, call.reals(image), call.team);
      },
      static_cast<double>(image.count()) / 4);
  return image;
}

namespace ops {
namespace {

/// 3x3 filters, which are read back to front if the node has the argument is_flipped.
class SmallFilters {
 public:
  SmallFilters(Planning& p, const Node& node, const Tensor& filters)
      : filters_(filters.strides[2] == 3 && filters.strides[3] == 1 ? filters
                                                                    : p.contiguous(filters)),
        is_flipped_(node.find("is_flipped") != nullptr) {}

  kernels::SmallFilters of(const Call& call) const {
    return {call.reals(filters_), filters_.strides[0], filters_.strides[1], is_flipped_};
  }

 private:
  Tensor filters_;
  bool is_flipped_;
};

/// Where there is a unit for pairs, it takes over from the methods that pack their filters, and its
/// filters take their place. So a stored program suits every processor.
bool runs_on_pairs(const Node& node, const ConvMethod& method, const Dims& filters,
                   int64_t groups) {
  const int64_t depth = product(std::span(filters).subspan(1));
  const int64_t cols = filters[0] / groups;
  return ArithmeticArgument(node).is_bf16() && method.yields_to_pairs() && cols >= 16 &&
         kernels::suits_pairs(kernels::Arithmetic::bf16, cols, depth, cols) &&
         groups * kernels::packed_pair_words(depth, cols) <= method.packed_floats;
}

void pack_for_pairs(Planning& p, const Node& node, Tensor filters, int64_t groups, Address out) {
  for (const size_t side : {2, 3}) {
    if (node.find("is_flipped") == nullptr) break;
    filters = filters.view(filters, (filters.sizes[side] - 1) * filters.strides[side]);
    filters.strides[side] *= -1;
  }
  const Tensor rows = p.converted(filters, DType::bf16, channels_last());
  const int64_t cols = filters.sizes[0] / groups;
  const int64_t depth = rows.count() / filters.sizes[0];
  const int64_t tiles = ceil_div(cols, 16);
  p.emit(
      [=](const Call& call) {
        call.team.parallel_for(groups * tiles, [&](int64_t task, const Team&) {
          const int64_t col = task % tiles * 16;
          const kernels::Matrix all{call.reals(rows).data, 1, depth, DType::bf16};
          kernels::pack_pairs(all.from(0, task / tiles * cols + col), depth,
                              std::min<int64_t>(16, cols - col),
                              call.at<uint32_t>(out, task * kernels::packed_pair_words(depth, 16)));
        });
      },
      static_cast<double>(rows.count()));
}

/// pack_filters(filters, method, groups): a flat tensor for a `conv` with the same arithmetic. When
/// the filters are parameters, the runtime keeps the result until they change.
void pack_filters(Planning& p, const Node& node) {
  Tensor filters = p.read(node["filters"]).expect_real(4);
  const int64_t groups = node["groups"].integer();
  const ConvMethod method = ConvMethod::named(node["method"].text(), filters.sizes, groups);
  const Tensor out = p.result(node.result()).expect(DType::f32, Dims{method.packed_floats});
  if (runs_on_pairs(node, method, filters.sizes, groups))
    return pack_for_pairs(p, node, filters, groups, out.address);
  filters = p.converted(ArithmeticArgument(node).operand(p, filters), DType::f32);
  const auto cycles = static_cast<double>(method.packed_floats);
  const int64_t count = filters.sizes[0] / groups;
  const int64_t channels = filters.sizes[1];
  if (method.slides()) return p.copy(filters, out.view(Layout::dense(filters.sizes, taps_first())));
  if (const int64_t patch = method.patch()) {
    return p.emit(
        [=, in = SmallFilters(p, node, filters), to = out.address,
         floats = out.count() / groups](const Call& call) {
          for (int64_t group = 0; group < groups; ++group) {
            kernels::Winograd::pack(patch, in.of(call).from(group * count), channels, count,
                                    call.at<float>(to, group * floats), call.team);
          }
        },
        cycles);
  }
  require(method.name == "direct", method.name, " packs nothing");
  p.emit(
      [groups, cols = count, depth = channels * filters.sizes[2] * filters.sizes[3],
       in = p.dense(filters, channels_last()).address, to = out.address](const Call& call) {
        for (int64_t group = 0; group < groups; ++group) {
          kernels::pack_matrix({call.at<float>(in, group * cols * depth), 1, depth}, depth, cols,
                               call.at<float>(to, group * kernels::packed_floats(depth, cols)));
        }
      },
      cycles);
}

/// A 1x1 convolution is a linear layer on the pixels.
Tensor pixels_of(Tensor x, const kernels::Window& w) {
  x = x.slice(2, 0, w.y.out, w.y.stride).slice(3, 0, w.x.out, w.x.stride);
  return x.view(x.permuted(channels_last()));
}

/// Any is one on the unfolded patches, which suits filters that would be packed in each call.
Tensor patches_of(Planning& p, const Tensor& x, const kernels::Window& w, int64_t filters) {
  const kernels::Patches patches{w, filters, 1};
  const Address in = p.converted(x, DType::f32, channels_last()).address;
  const Tensor rows = p.allocate(DType::f32, Layout::contiguous({w.pixels(), patches.width()}));
  p.emit(
      [=, to = rows.address](const Call& call) {
        patches.unfold(call.at<float>(in), 0, w.pixels(), call.at<float>(to), call.team);
      },
      static_cast<double>(rows.count()), patches.scratch_bytes());
  return rows;
}

void emit_linear(Planning& p, const Node& node, const Tensor& rows, const Tensor& filters,
                 const Epilogue& epilogue) {
  const Tensor weight = p.reshaped(filters, {filters.sizes[0], rows.sizes.back()});
  Product product{weight.view(weight.permuted({1, 0})), epilogue};
  const ArithmeticArgument arithmetic(node, false);
  if (arithmetic.is_tuned()) {
    product.precision = Precision::bf16;
    product.packed = p.read_vector(node["packed"]);
  }
  emit_products(p, rows, {product}, arithmetic);
}

kernels::Convolution direct_of(const ConvSizes& sizes) {
  return {kernels::with_padding_inside(sizes.window), sizes.filters[0], sizes.groups};
}

Address packed_of(Planning& p, const Node& node, const ConvSizes& sizes) {
  return p.contiguous(p.read(node["packed"]).expect(DType::f32, Dims{sizes.method.packed_floats}))
      .address;
}

double cycles_of(const ConvSizes& sizes) {
  return static_cast<double>(sizes.window.pixels()) * static_cast<double>(product(sizes.filters)) /
         16;
}

void plan_on_pairs(Planning& p, const Node& node, const ConvSizes& sizes, const Tensor& x,
                   const Epilogue& epilogue) {
  const kernels::Convolution direct = direct_of(sizes);
  p.emit(
      [=, in = padded(p, x, DType::bf16, sizes.window).address,
       packed = packed_of(p, node, sizes)](const Call& call) {
        direct.run_on_pairs(
            call.at<BFloat16>(in), call.at<uint32_t>(packed),
            call.at<float>(epilogue.raw().address),
            [&](const kernels::Rectangle& area) { epilogue.apply(call, area); }, call.team);
      },
      cycles_of(sizes), direct.pair_scratch_bytes());
}

/// For the methods that pack their filters in float32.
void plan_packed(Planning& p, const Node& node, const ConvSizes& sizes, const Tensor& x,
                 const ConvEpilogue& epilogue) {
  const kernels::Window& w = sizes.window;
  // Emits `run(call, image, packed filters, result, finish)`.
  const auto emit = [&](const Tensor& image, int64_t scratch, const auto& run) {
    p.emit(
        [=, in = image.address, packed = packed_of(p, node, sizes)](const Call& call) {
          run(call, call.at<float>(in), call.at<float>(packed), call.at<float>(epilogue.raw()),
              ConvEpilogue::Bound(epilogue, call).finish);
        },
        cycles_of(sizes), scratch);
  };
  using kernels::Finish;
  if (sizes.method.slides()) {
    emit(p.converted(x, DType::f32, channels_last()), 0,
         [w, group = sizes.filters[1]](const Call& call, float* in, float* weights, float* to,
                                       const Finish& finish) {
           kernels::depthwise(w, in, weights, to, finish, call.team, group);
         });
  } else if (const int64_t patch = sizes.method.patch()) {
    const kernels::Winograd winograd{{w.batch, sizes.filters[1], w.y, w.x},
                                     sizes.filters[0] / sizes.groups,
                                     patch,
                                     sizes.groups};
    const SmallFilters raw(p, node, p.read(node["filters"]).expect_real(4));
    const Address workspace =
        p.allocate(DType::f32, Layout::contiguous({winograd.workspace_floats()})).address;
    emit(p.converted(x, DType::f32, channels_last()), winograd.scratch_bytes(),
         [=](const Call& call, float* in, float* weights, float* to, const Finish& finish) {
           winograd.run(in, weights, raw.of(call), call.at<float>(workspace), to, finish,
                        call.team);
         });
  } else {
    emit(padded(p, x, DType::f32, w), 0,
         [direct = direct_of(sizes)](const Call& call, float* in, float* weights, float* to,
                                     const Finish& finish) {
           direct.run(in, weights, to, finish, call.team);
         });
  }
}

void plan_alone(Planning& p, const Node& node) {
  const ConvSizes sizes(p, node);
  const Tensor x = p.read(node["x"]).expect_real(4);
  const Tensor result = p.result(node.result(), sizes.order).expect_real();
  if (result.count() == 0) return;
  const auto whole = [&] { return Epilogue(p, node["epilogues"][0], result, sizes.order); };
  if (sizes.method.packed_floats == 0) {
    const Tensor rows = sizes.method.name == "gemm"
                            ? pixels_of(x, sizes.window)
                            : patches_of(p, x, sizes.window, sizes.filters[0]);
    return emit_linear(p, node, rows, p.read(node["filters"]).expect_real(4), whole());
  }
  if (runs_on_pairs(node, sizes.method, sizes.filters, sizes.groups))
    return plan_on_pairs(p, node, sizes, x, whole());
  plan_packed(p, node, sizes, ArithmeticArgument(node).operand(p, x),
              ConvEpilogue(p, CommonSteps(node), result, sizes.order));
}

/// Returns false, having planned nothing, unless the layers form a block that pays.
bool plan_block(Planning& p, const std::vector<const Node*>& layers) {
  std::vector<ConvSizes> sizes;
  std::string pattern;
  for (const Node* layer : layers) {
    const ConvSizes& own = sizes.emplace_back(p, *layer);
    if (layer->result()->dtype() != DType::f32 || layer->result()->rank() != 4 ||
        ArithmeticArgument(*layer).is_bf16() || own.window.pixels() == 0)
      return false;
    pattern += own.method.name == "depthwise" ? 'w' : own.method.name == "direct" ? 'd' : '?';
  }
  if (pattern != "dw" && pattern != "dwd" && pattern != "wd") return false;
  const size_t middle = pattern.find('w');
  kernels::ConvBlock block{.depthwise = sizes[middle].window};
  if (middle > 0) block.expand = direct_of(sizes.front());
  if (pattern.back() == 'd') {
    const kernels::Window& w = block.project.emplace(direct_of(sizes.back())).window;
    const auto keeps = [](const kernels::Slide& own, const kernels::Slide& before) {
      return own.size == 1 && own.stride == 1 && own.in == before.out && own.out == before.out;
    };
    if (!keeps(w.y, block.depthwise.y) || !keeps(w.x, block.depthwise.x)) return false;
  }
  if (!block.pays()) return false;

  const Tensor x = p.read((*layers[0])["x"]).expect_real(4);
  const Tensor image = block.expand ? padded(p, x, DType::f32, sizes[0].window)
                                    : p.converted(x, DType::f32, channels_last());
  std::array<Address, 3> packed;
  std::array<std::optional<ConvEpilogue>, 3> epilogues;
  Tensor out;
  double cycles = 0;
  for (size_t i = 0; i < layers.size(); ++i) {
    const Value* result = layers[i]->result();
    out = i + 1 < layers.size() ? Tensor{Layout::dense(p.sizes(result), channels_last())}
                                : p.result(result, channels_last());
    packed[i + 1 - middle] = packed_of(p, *layers[i], sizes[i]);
    epilogues[i + 1 - middle].emplace(p, CommonSteps(*layers[i]), out, channels_last());
    cycles += cycles_of(sizes[i]);
  }
  p.emit(
      [=, in = image.address, to = out.address](const Call& call) {
        std::array<std::optional<ConvEpilogue::Bound>, 3> bound;
        kernels::ConvBlock::Layer operands[3];
        for (size_t i = 0; i < bound.size(); ++i) {
          if (const auto& epilogue = epilogues[i])
            operands[i] = {call.at<float>(packed[i]), bound[i].emplace(*epilogue, call).finish};
        }
        block.run(call.at<float>(in), operands, call.at<float>(to), call.team);
      },
      cycles, block.scratch_bytes());
  return true;
}

/// conv(x, filters, packed, method, stride, dilation, padding, groups, epilogues): a result whose
/// height is 1 may leave that dimension out. If the method packs nothing, a tuned one has as
/// `packed` what `pack_weight` made of its filters. One that `is_deferred` is planned by the
/// node that reads it. For int8, see byte_images.cpp.
void conv(Planning& p, const Node& node) {
  if (node.find("is_deferred") != nullptr) return;
  if (node.find("int8") != nullptr) return plan_int8_conv(p, node);
  std::vector<const Node*> layers{&node};
  for (const Node* before = nullptr;
       layers.size() < 3 && (before = (*layers[0])["x"].value()->producer) != nullptr &&
       before->op == "conv" && before->find("is_deferred") != nullptr;)
    layers.insert(layers.begin(), before);
  if (layers.size() > 1 && plan_block(p, layers)) return;
  for (const Node* layer : layers) plan_alone(p, *layer);
}

ArgumentPlaces filters_in_bytes(const Node& conv) {
  return conv.find("int8") != nullptr ? ArgumentPlaces{&conv["filters"]} : ArgumentPlaces();
}

Types pack_filters_results(const ArgumentView& a) {
  const Dims filters = Argument(a.sizes("filters")).integers();
  return {{DType::f32,
           {ConvMethod::named(a["method"].text(), filters, a["groups"].integer()).packed_floats}}};
}

}  // namespace

Definitions convolution() {
  return {{.schema = with_arithmetic(
               "conv(Real x, Real filters, Tensor? packed, str method, List stride, List "
               "dilation, List padding, int groups, List epilogues, [bool is_flipped], [bool "
               "is_deferred], [List int8]"),
           .plan = conv,
           .read_for_sizes = filters_in_bytes},
          {.schema = with_arithmetic(
               "pack_filters(Real filters, str method, int groups, [bool is_flipped]"),
           .plan = pack_filters,
           .results = pack_filters_results,
           .is_kept = true}};
}

}  // namespace ops
}  // namespace strop
