// Copies of weights in fewer bits. The runtime keeps them until their parameters change.
#include "ops/narrow.h"

#include <algorithm>
#include <array>

#include "kernels/bags.h"
#include "ops/definitions.h"

namespace strop {
namespace {

constexpr std::array kNames{"fp32", "int8", "bf16"};

/// pack_weight(weight, precision): of a depth x cols weight, for `linear`; the words are int32.
void pack_weight(Planning& p, const Node& node) {
  const Tensor weight = p.read(node["weight"]).expect(DType::f32, 2);
  const Precision precision = precision_named(node["precision"].text());
  const int64_t depth = weight.sizes[0];
  const int64_t cols = weight.sizes[1];
  require(precision != Precision::full && depth <= kernels::kMaxNarrowDepth, "cannot pack ",
          weight.sizes);
  const Address out = p.result(node.result())
                          .expect(DType::i32, Dims{kernels::narrow_words(precision, depth, cols)})
                          .address;
  p.emit(
      [=](const Call& call) {
        kernels::pack_narrow(precision,
                             {call.at<float>(weight.address), weight.strides[0], weight.strides[1]},
                             depth, cols, call.at<uint32_t>(out), call.team);
      },
      static_cast<double>(weight.count()), kernels::narrow_scratch_bytes(depth));
}

/// pack_table(table): in bytes, for `bags`; the words are int32.
void pack_table(Planning& p, const Node& node) {
  const Tensor table = p.with_rows(p.read(node["table"]).expect(DType::f32, 2));
  const int64_t rows = table.sizes[0];
  const int64_t width = table.sizes[1];
  const Address out = p.result(node.result())
                          .expect(DType::i32, Dims{kernels::ByteTable::words(rows, width)})
                          .address;
  p.emit(
      [=](const Call& call) {
        kernels::ByteTable::pack(call.at<float>(table.address), rows, table.strides[0], width,
                                 call.at<float>(out), call.team);
      },
      static_cast<double>(table.count()));
}

}  // namespace

Precision precision_named(const std::string& name) {
  const auto* found = std::ranges::find(kNames, name);
  require(found != kNames.end(), "there is no precision ", name);
  return static_cast<Precision>(found - kNames.begin());
}

const char* name_of(Precision precision) { return kNames[static_cast<size_t>(precision)]; }

ops::Definitions ops::narrow() {
  return {{"pack_weight", {.plan = pack_weight, .is_kept = true}},
          {"pack_table", {.plan = pack_table, .is_kept = true}}};
}

}  // namespace strop
