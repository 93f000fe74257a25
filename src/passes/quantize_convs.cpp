// A convolution in int8 reads its image from a `to_bytes`. Where nothing else needs that image in
// floats, the layer before writes the bytes itself: see ops/native/byte_images.cpp.
#include "passes/quantize_convs.h"

#include <cmath>
#include <map>

#include "kernels/byte_images.h"
#include "kernels/quantized.h"
#include "ops/conv_epilogue.h"
#include "passes/builder.h"
#include "passes/match.h"

namespace strop {
namespace {

/// How an image is expected to fit into bytes.
struct Guess {
  std::vector<float> factors;
  double step;
  int64_t zero;
};

/// As for a linear layer, part of the difference between channels is moved into the weights. A
/// channel that was quiet in calibration may not stay so, and is taken for the median.
Guess guess_from(std::span<const float> ranges, bool has_narrow_weights) {
  const size_t channels = ranges.size() / 2;
  std::vector<float> sizes(channels);
  for (size_t c = 0; c < channels; ++c) sizes[c] = std::max(-ranges[c], ranges[channels + c]);
  std::vector<float> ranked = sizes;
  std::ranges::sort(ranked);
  const float median = std::max({ranked[channels / 2], ranked.back() / 100, 1e-20F});
  Guess guess;
  double low = 0;
  double high = 1e-20;
  for (size_t c = 0; c < channels; ++c) {
    const float factor = guess.factors.emplace_back(
        std::pow(std::max(sizes[c] / median, 1.0F), has_narrow_weights ? -0.5F : -0.75F));
    low = std::max<double>(low, -ranges[c] * factor);
    high = std::max<double>(high, ranges[channels + c] * factor);
  }
  guess.step = std::min((low + high) / 254, 1e29);
  guess.zero = static_cast<int64_t>(std::ceil(254 * low / (low + high)));
  return guess;
}

bool is_depthwise(const Node& conv) { return conv["method"].text() == "depthwise"; }
bool is_int8(const Node* node) { return node != nullptr && node->find("int8") != nullptr; }

Value* packed_filters(Builder& b, const Node& conv, const std::vector<float>& factors) {
  Value* filters = b.exactly(operand(&conv, "filters"));
  const Dims sizes = Argument(filters->sizes()).integers();
  const int64_t taps = sizes[2] * sizes[3];
  if (is_depthwise(conv)) {
    Value* by_tap = b.transpose(b.reshape(filters, {sizes[0], taps}), 0, 1);
    return b.add("pack_cast", {{"x", by_tap}}, DType::f32, by_tap->sizes());
  }
  const int64_t pitch = kernels::pixel_bytes(sizes[1]);
  filters = b.permute(filters, {0, 2, 3, 1});
  if (pitch > sizes[1])
    filters = b.concat({filters, b.zeros({sizes[0], sizes[2], sizes[3], pitch - sizes[1]})}, 3);
  std::vector<float> by_depth(taps * pitch, 1);
  for (int64_t tap = 0; tap < taps; ++tap) std::ranges::copy(factors, &by_depth[tap * pitch]);
  return b.make("pack_weight",
                {{"weight", b.transpose(b.reshape(filters, {sizes[0], taps * pitch}), 0, 1)},
                 {"precision", "int8"},
                 {"input_factors", b.vector(by_depth)}});
}

/// Whether `user` can do without `x` in floats.
bool takes_bytes(const Node& user, const Value* x) {
  if (user.op == "to_bytes") return true;
  if (!is_int8(&user)) return false;
  const CommonSteps steps(user);
  return operand(&user, "filters") != x && steps.bias != x && steps.scale != x &&
         steps.shift != x && (!steps.rest || std::ranges::count(steps.rest->inputs, x) == 0);
}

/// Defers the layers that make `x`, if they can write its bytes and nothing needs more.
bool write_directly(Graph& graph, Value* x, const Argument& image) {
  Node* pool = made_by(x, "pool");
  const bool pools =
      pool != nullptr && pool->results.size() == 1 && (*pool)["kind"].text() == "max";
  const Value* result = pools ? operand(pool, "x") : x;
  Node* conv = made_by(result, "conv");
  const auto is_content = [&](const Node* user) { return takes_bytes(*user, x); };
  if (!is_int8(conv) || result->dtype() != DType::f32 || !std::ranges::all_of(x->uses, is_content))
    return false;
  // The guess is from the maxima, which say nothing of how low the others go.
  if (pools && (result->uses.size() != 1 || CommonSteps(*conv).low < 0 || CommonSteps(*conv).rest))
    return false;
  for (Node* user : std::vector(x->uses)) {
    if (user->op != "conv" || CommonSteps(*user).residual != x) continue;
    const Argument int8 = (*user)["int8"];
    graph.set(*user, "int8", Argument::List{int8[0], int8[1], image});
  }
  graph.set(*conv, "is_deferred", true);
  if (pools) graph.set(*pool, "is_deferred", true);
  return true;
}

}  // namespace

bool WantedConv::is_possible() const {
  const Dims filters = Argument(operand(node, "filters")->sizes()).integers();
  const int64_t groups = (*node)["groups"].integer();
  const int64_t depth = kernels::pixel_bytes(filters[1]) * filters[2] * filters[3];
  const Value* x = operand(node, "x");
  return node->result()->rank() == 4 && x->sizes()[1] == filters[1] * groups &&
         std::ssize(ranges) == 2 * filters[1] * groups &&
         std::ranges::all_of(ranges, [](float end) { return std::isfinite(end); }) &&
         (is_depthwise(*node) ? groups % 4 == 0
                              : groups == 1 && filters[0] >= 8 && depth >= 16 &&
                                    depth <= kernels::kMaxQuantizedDepth);
}

void quantize_convs(Graph& graph, std::span<const WantedConv> convs, Fusions& fusions) {
  struct Image {
    Value* x;
    Guess guess;
    Argument argument;
  };
  std::map<int, Image> images;
  for (const auto& [conv, ranges] : convs) {
    Value* x = operand(conv, "x");
    graph.unset(*conv, "is_deferred");
    if (Node* before = made_by(x, "conv")) graph.unset(*before, "is_deferred");
    if (!images.contains(x->id)) {
      Guess guess = guess_from(ranges, !is_depthwise(*conv));
      // Before all its users, and on behalf of the layer that it may run.
      const std::vector<Node*> nodes = graph.snapshot();
      Builder b(graph, *std::ranges::find_first_of(nodes, x->uses));
      Value* factors = b.vector(guess.factors);
      const auto results = b.make_all(
          "to_bytes",
          {{"x", x}, {"factors", factors}, {"step", Expr::real(guess.step)}, {"zero", guess.zero}});
      images.emplace(x->id,
                     Image{x, std::move(guess), Argument::List{results[0], results[1], factors}});
    }
    const Image& image = images.at(x->id);
    Builder b(graph, conv);
    graph.set(*conv, "int8",
              Argument::List{image.argument, packed_filters(b, *conv, image.guess.factors), {}});
    graph.set(*conv, "packed", {});
  }
  for (const auto& [id, image] : images) {
    if (!write_directly(graph, image.x, image.argument)) continue;
    // An image that goes further costs a second run of the layer, and one that stops short is
    // coarse.
    constexpr double kHeadroom = 1.7;
    Node& to_bytes = *image.argument[0].value()->producer;
    graph.set(to_bytes, "step", Expr::real(image.guess.step * kHeadroom));
    to_bytes.path = image.x->producer->path;
    ++fusions["byte_activations"];
  }
}

void dequantize_conv(Graph& graph, Node& conv) {
  if (!is_int8(&conv)) return;
  graph.unset(conv, "int8");
  graph.unset(conv, "is_deferred");
  if (Node* pool = made_by(operand(&conv, "x"), "pool")) graph.unset(*pool, "is_deferred");
  if (conv["method"].text() == "gemm" || conv["method"].text() == "patches") return;
  graph.set(conv, "packed",
            Builder(graph, &conv)
                .make("pack_filters", {{"filters", conv["filters"]},
                                       {"method", conv["method"]},
                                       {"groups", conv["groups"]}}));
  if (const Argument* arithmetic = conv.find("arithmetic"))
    graph.set(*operand(&conv, "packed")->producer, "arithmetic", *arithmetic);
}

}  // namespace strop
