// The products of a mixture of experts.
#include "kernels/gemm.h"
#include "ops/arithmetic.h"
#include "ops/definitions.h"
#include "ops/native/quantization.h"

namespace strop::ops {
namespace {

/// grouped_linear(x, weights, ends, packed): the rows of `x` from ends[e - 1] to ends[e] times
/// weights[e], which is depth x cols. Any rows after the last give zeros. The weights of an expert
/// that has no rows are not read. `packed` is [the result of `pack_weight`, int8 or int4].
void grouped_linear(Planning& p, const Node& node) {
  const Tensor x = p.with_rows(p.read(node["x"]).expect_real(2));
  const Tensor weights = p.read(node["weights"]).expect_real(3);
  const int64_t experts = weights.sizes[0], rows = x.sizes[0], depth = x.sizes[1],
                cols = weights.sizes[2];
  weights.expect_real({experts, depth, cols});
  const Tensor ends = p.read_vector(node["ends"]).expect(DType::i64, Dims{experts});
  const Tensor out = p.result(node.result()).expect(DType::f32, {rows, cols});
  Precision precision = Precision::full;
  Tensor packed;
  if (const Argument* given = node.find("packed")) {
    packed = p.read_vector((*given)[0]);
    precision = precision_named((*given)[1].text());
    require(precision != Precision::bf16, "experts cannot be packed in bf16");
    expect_packed(packed, precision, weights.sizes);
  }
  if (out.count() == 0) return;
  p.emit(
      [=, arithmetic = ArithmeticArgument(node)](const Call& call) {
        const auto ignore = [](size_t, const kernels::Rectangle&) {};
        int64_t row = 0;
        for (int64_t e = 0; e < experts; ++e) {
          const int64_t end = *call.at<int64_t>(ends.address, e);
          require(end >= row && end <= rows, "group ", e, " ends at row ", end, ", outside ", row,
                  " to ", rows);
          if (end == row) continue;
          const kernels::Matrix a = call.matrix(x).from(row, 0);
          auto* to = call.at<float>(out.address, row * cols);
          if (precision == Precision::full) {
            const kernels::Factor factor{call.matrix(weights).after(e * weights.strides[0]), cols,
                                         to, cols};
            kernels::gemm(a, end - row, depth, {&factor, 1}, ignore, call.team,
                          arithmetic.of(call));
          } else {
            const kernels::Int8Factor factor{
                call.at<uint32_t>(packed.address, packed.sizes[0] / experts * e), cols, to,
                precision == Precision::int4};
            kernels::int8_gemm(a, end - row, depth, {&factor, 1}, ignore, call.team);
          }
          row = end;
        }
        std::fill_n(call.at<float>(out.address, row * cols), (rows - row) * cols, 0.0F);
      },
      3 * static_cast<double>(out.count()) * static_cast<double>(depth) / 16,
      precision == Precision::full ? kernels::gemm_scratch_bytes(rows, depth, cols)
                                   : kernels::int8_scratch_bytes(depth));
}

ArgumentPlaces packed_experts(const Node& node) {
  return node.find("packed") != nullptr ? ArgumentPlaces{&node["weights"]} : ArgumentPlaces();
}

Types grouped_linear_results(const ArgumentView& a) {
  return {{DType::f32, {a.sizes("x").at(0), a.sizes("weights").at(2)}}};
}

}  // namespace

Definitions experts() {
  return {
      {.schema = with_arithmetic("grouped_linear(Real x, Real weights, Tensor ends, [List packed]"),
       .plan = grouped_linear,
       .results = grouped_linear_results,
       .read_for_sizes = packed_experts}};
}

}  // namespace strop::ops
