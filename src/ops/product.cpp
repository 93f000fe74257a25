#include "ops/product.h"

#include <array>

#include "kernels/gemm.h"

namespace strop {
namespace {

void emit_narrow(Planning& planning, const Tensor& a, const std::vector<Product>& products,
                 const SpansArgument& spans, double cycles) {
  const int64_t depth = a.sizes[1];
  const Precision precision = products[0].precision;
  require(depth <= kernels::kMaxNarrowDepth, "a depth of ", depth, " is too much for ",
          name_of(precision));
  for (const Product& each : products)
    each.packed.expect(DType::i32,
                       Dims{kernels::narrow_words(precision, depth, each.weight.sizes[1])});
  planning.emit(
      [=](const Call& call) {
        std::array<kernels::NarrowFactor, kMaxProducts> factors;
        for (size_t i = 0; i < products.size(); ++i)
          factors[i] = {call.at<uint32_t>(products[i].packed.address), products[i].weight.sizes[1],
                        call.at<float>(products[i].out.address)};
        kernels::narrow_gemm(
            precision, {call.at<float>(a.address), a.strides[0], 1}, spans.live(call, a.sizes[0]),
            depth, std::span(factors).first(products.size()),
            [&](size_t i, const kernels::Rectangle& area) {
              products[i].epilogue.apply(call, area);
            },
            call.team);
      },
      cycles / 2, kernels::narrow_scratch_bytes(depth));
}

}  // namespace

void emit_products(Planning& planning, const Tensor& x, const std::vector<Product>& products,
                   const SpansArgument& spans) {
  require(x.rank() >= 1 && !products.empty() && products.size() <= kMaxProducts,
          "expected a matrix and 1 to ", kMaxProducts, " weights");
  const int64_t depth = x.sizes.back();
  const int64_t rows = product(std::span(x.sizes).first(x.rank() - 1));
  Tensor a = planning.reshaped(x.expect(DType::f32), {rows, depth});
  if (a.strides[0] != 1 || rows == 1) a = planning.with_rows(a);

  double cycles = 0;
  int64_t scratch = 0;
  for (const Product& each : products) {
    const int64_t cols = each.weight.expect(DType::f32, 2).sizes[1];
    require(each.weight.sizes[0] == depth &&
                each.out.expect(DType::f32).count() == product(std::array{rows, cols}),
            "cannot multiply ", x.sizes, " by ", each.weight.sizes, " to get ", each.out.sizes);
    cycles += static_cast<double>((rows + 2) * cols) *
              (static_cast<double>(depth) / 16 + each.epilogue.cycles());
    scratch = std::max(scratch, kernels::gemm_scratch_bytes(rows, depth, cols));
  }
  if (products[0].precision != Precision::full)
    return emit_narrow(planning, planning.with_rows(a), products, spans, cycles);
  planning.emit(
      [a, rows, depth, products, spans](const Call& call) {
        std::array<kernels::Factor, kMaxProducts> factors;
        for (size_t i = 0; i < products.size(); ++i) {
          const Tensor& w = products[i].weight;
          factors[i] = {{call.at<float>(w.address), w.strides[0], w.strides[1]},
                        w.sizes[1],
                        call.at<float>(products[i].out.address),
                        w.sizes[1],
                        false,
                        call.at<float>(products[i].row_sums)};
        }
        kernels::gemm(
            {call.at<float>(a.address), a.strides[0], a.strides[1]}, spans.live(call, rows), depth,
            std::span(factors).first(products.size()),
            [&](size_t i, const kernels::Rectangle& area) {
              products[i].epilogue.apply(call, area);
            },
            call.team);
      },
      cycles, scratch);
}

}  // namespace strop
