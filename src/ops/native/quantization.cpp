// Copies of weights in fewer bits. The runtime keeps them until their parameters change.
#include "ops/native/quantization.h"

#include <algorithm>
#include <array>

#include "kernels/bags.h"
#include "ops/definitions.h"

namespace strop {
namespace {

constexpr std::array kNames{"fp32", "int8", "bf16", "int4"};

/// The depth, the columns, and how many such matrices a weight is.
std::array<int64_t, 3> matrices_of(const Dims& sizes) {
  require(sizes.size() == 2 || sizes.size() == 3, "a weight of ", sizes, " cannot be packed");
  return {sizes[sizes.size() - 2], sizes.back(), sizes.size() == 3 ? sizes[0] : 1};
}

int64_t packed_words(Precision precision, const Dims& sizes) {
  const auto [depth, cols, count] = matrices_of(sizes);
  return product(std::array{count, kernels::quantized_words(precision, depth, cols)});
}

/// pack_weight(weight, precision, input_factors, importance): of a depth x cols weight, for
/// `linear`, or of one for each expert. The words are int32. The last two are a `Calibration`.
void pack_weight(Planning& p, const Node& node) {
  const Tensor weight = p.read(node["weight"]).expect_real();
  const Precision precision = precision_named(node["precision"].text());
  const Tensor out = p.result(node.result());
  expect_packed(out, precision, weight.sizes);
  if (precision == Precision::bf16)
    return p.copy(weight.expect_real(2), bf16_weight_in(out, weight.sizes));
  const std::array sizes = matrices_of(weight.sizes);
  const auto vector = [&](const char* name) {
    const Argument* given = node.find(name);
    return given == nullptr ? Address()
                            : p.read_vector(*given).expect(DType::f32, Dims{sizes[0]}).address;
  };
  p.emit(
      [=, factors = vector("input_factors"), importance = vector("importance")](const Call& call) {
        const auto [depth, cols, count] = sizes;
        for (int64_t i = 0; i < count; ++i) {
          const kernels::Matrix from = call.matrix(weight).after(i * weight.strides[0]);
          auto* to = call.at<uint32_t>(out.address, out.sizes[0] / count * i);
          precision == Precision::int8
              ? kernels::pack_int8(from, depth, cols, to, call.team, call.at<float>(factors))
              : kernels::pack_int4(from, depth, cols, to, call.team,
                                   {call.at<float>(factors), call.at<float>(importance)});
        }
      },
      static_cast<double>(weight.count()),
      std::max(kernels::int8_scratch_bytes(sizes[0]), kernels::pack_int4_scratch_bytes(sizes[0])));
}

/// pack_cast(x): a contiguous copy in the result's type, as autocast makes of a weight.
void pack_cast(Planning& p, const Node& node) {
  const Tensor x = p.read(node["x"]);
  p.copy(x, p.result(node.result()).expect_real(x.sizes));
}

/// pack_table(table): in bytes, for `bags`; the words are int32.
void pack_table(Planning& p, const Node& node) {
  const Tensor table = p.with_rows(p.converted(p.read(node["table"]).expect_real(2), DType::f32));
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

/// omitted(): stands for a weight that a file has left out, among the operands that are read only
/// for their sizes. A `Program` refuses any other use.
void omitted(Planning& p, const Node& node) {
  const Tensor element = p.allocate(node.result()->dtype(), {});
  p.define(node.result(), element.view(element.broadcast_to(p.sizes(node.result()))));
}

Types pack_weight_results(const ArgumentView& a) {
  const Dims sizes = Argument(a.sizes("weight")).integers();
  const Precision precision = precision_named(a["precision"].text());
  return {{DType::i32, {packed_words(precision, sizes)}}};
}

Types pack_table_results(const ArgumentView& a) {
  const Dims sizes = Argument(a.sizes("table")).integers();
  return {{DType::i32, {kernels::ByteTable::words(sizes.at(0), sizes.at(1))}}};
}

}  // namespace

Precision precision_named(const std::string& name) {
  const auto* found = std::ranges::find(kNames, name);
  require(found != kNames.end(), "there is no precision ", name);
  return static_cast<Precision>(found - kNames.begin());
}

const char* name_of(Precision precision) { return kNames[static_cast<size_t>(precision)]; }

void expect_packed(const Tensor& packed, Precision precision, const Dims& sizes) {
  require(precision != Precision::full && matrices_of(sizes)[0] <= kernels::kMaxQuantizedDepth,
          "a weight of ", sizes, " cannot be packed in ", name_of(precision));
  packed.expect(DType::i32, Dims{packed_words(precision, sizes)});
}

Tensor bf16_weight_in(const Tensor& packed, const Dims& sizes) {
  return {{sizes, {1, sizes[0]}}, DType::bf16, packed.address};
}

namespace ops {

Definitions quantization() {
  return {
      {.schema =
           "pack_weight(Tensor weight, str precision, [Tensor input_factors], [Tensor importance])",
       .plan = pack_weight,
       .results = pack_weight_results,
       .is_kept = true,
       .is_portable = true},
      {.schema = "omitted()", .plan = omitted},
      {.schema = "pack_cast(Tensor x)", .plan = pack_cast, .is_kept = true, .is_portable = true},
      {.schema = "pack_table(Tensor table)",
       .plan = pack_table,
       .results = pack_table_results,
       .is_kept = true,
       .is_portable = true}};
}

}  // namespace ops
}  // namespace strop
