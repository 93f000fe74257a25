#include "ops/product.h"

#include <array>

#include "kernels/gemm.h"

namespace strop {
namespace {

void emit_int8(Planning& planning, const Tensor& a, const std::vector<Product>& products,
               const SpansArgument& spans, double cycles) {
  planning.emit(
      [=](const Call& call) {
        std::array<kernels::Int8Factor, kMaxProducts> factors;
        for (size_t i = 0; i < products.size(); ++i)
          factors[i] = {call.at<uint32_t>(products[i].packed.address), products[i].weight.sizes[1],
                        call.at<float>(products[i].epilogue.raw().address),
                        products[i].precision == Precision::int4};
        kernels::int8_gemm(
            call.matrix(a), spans.live(call, a.sizes[0]), a.sizes[1],
            std::span(factors).first(products.size()),
            [&](size_t i, const kernels::Rectangle& area) {
              products[i].epilogue.apply(call, area);
            },
            call.team, call.at<float>(products[0].input_factors));
      },
      cycles / 2, kernels::int8_scratch_bytes(a.sizes[1]));
}

}  // namespace

void emit_products(Planning& planning, const Tensor& x, std::vector<Product> products,
                   ArithmeticArgument arithmetic, const SpansArgument& spans) {
  require(x.rank() >= 1 && !products.empty() && products.size() <= kMaxProducts,
          "expected a matrix and 1 to ", kMaxProducts, " weights");
  const int64_t depth = x.sizes.back();
  const int64_t rows = product(std::span(x.sizes).first(x.rank() - 1));
  const Precision precision = products[0].precision;
  if (precision == Precision::bf16) arithmetic = ArithmeticArgument::tuned();
  Tensor a = planning.reshaped(arithmetic.operand(planning, x.expect_real()), {rows, depth});
  if (a.strides[0] != 1 || rows == 1) a = planning.with_rows(a);

  double cycles = 0;
  int64_t scratch = 0;
  for (Product& each : products) {
    const int64_t cols = each.weight.expect_real(2).sizes[1];
    const Tensor& out = each.epilogue.raw();
    require(each.weight.sizes[0] == depth && out.count() == product(std::array{rows, cols}),
            "cannot multiply ", x.sizes, " by ", each.weight.sizes, " to get ", out.sizes);
    if (precision != Precision::full) expect_packed(each.packed, precision, each.weight.sizes);
    if (precision == Precision::bf16) each.weight = bf16_weight_in(each.packed, each.weight.sizes);
    cycles += static_cast<double>((rows + 2) * cols) *
              (static_cast<double>(depth) / 16 + each.epilogue.cycles());
    scratch = std::max(scratch, kernels::gemm_scratch_bytes(rows, depth, cols));
  }
  if (precision == Precision::int8 || precision == Precision::int4)
    return emit_int8(planning, planning.with_rows(a), products, spans, cycles);
  planning.emit(
      [a, rows, depth, products, spans, arithmetic](const Call& call) {
        std::array<kernels::Factor, kMaxProducts> factors;
        for (size_t i = 0; i < products.size(); ++i) {
          const Tensor& w = products[i].weight;
          factors[i] = {
              call.matrix(w), w.sizes[1], call.at<float>(products[i].epilogue.raw().address),
              w.sizes[1],     false,      call.at<float>(products[i].row_sums)};
        }
        kernels::gemm(
            call.matrix(a), spans.live(call, rows), depth,
            std::span(factors).first(products.size()),
            [&](size_t i, const kernels::Rectangle& area) {
              products[i].epilogue.apply(call, area);
            },
            call.team, arithmetic.of(call));
      },
      cycles, scratch);
}

}  // namespace strop
