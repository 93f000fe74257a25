// Matrix products.
#include "kernels/gemm.h"
#include "ops/definitions.h"
#include "ops/product.h"

namespace strop::ops {
namespace {

/// linear(x, weights, epilogues): one result for each weight, which is depth x cols. The leading
/// dimensions of `x` and of a result count rows; only their products have to agree.
void linear(Planning& p, const Node& node) {
  const Tensor x = p.read(node["x"]);
  std::vector<Product> products;
  for (size_t i = 0; i < node.results.size(); ++i) {
    const Tensor out = p.result(node.results[i]);
    const Tensor weight = p.read(node["weights"][i]);
    require(out.rank() >= 1 && weight.rank() == 2 && out.sizes.back() == weight.sizes[1],
            "a weight of ", weight.sizes, " cannot give ", out.sizes);
    products.push_back(
        {weight, out, Epilogue(p, node["epilogues"][i], out, natural_order(out.rank()))});
  }
  emit_products(p, x, products);
}

/// matmul(a, b): a batch of products, with three dimensions on each side.
void matmul(Planning& p, const Node& node) {
  const Tensor a = p.read(node["a"]).expect(DType::f32, 3);
  const Tensor b = p.read(node["b"]).expect(DType::f32, 3);
  const int64_t batch = a.sizes[0], rows = a.sizes[1], depth = a.sizes[2], cols = b.sizes[2];
  b.expect(DType::f32, {batch, depth, cols});
  const Tensor out = p.result(node.result()).expect(DType::f32, {batch, rows, cols});
  if (out.count() == 0) return;
  const double cycles = 200 + static_cast<double>((rows + 2) * round_up(cols, 16)) *
                                  static_cast<double>(depth + 4) / 16;
  p.emit(
      [=](const Call& call) {
        const auto multiply = [&](int64_t begin, int64_t end, const Team& team) {
          for (int64_t i = begin; i < end; ++i) {
            const kernels::Factor factor{
                {call.at<float>(b.address, i * b.strides[0]), b.strides[1], b.strides[2]},
                cols,
                call.at<float>(out.address, i * rows * cols),
                cols};
            kernels::gemm(
                {call.at<float>(a.address, i * a.strides[0]), a.strides[1], a.strides[2]}, rows,
                depth, {&factor, 1}, [](size_t, const kernels::Rectangle&) {}, team);
          }
        };
        if (batch < 2 * int64_t{call.team.size()}) return multiply(0, batch, call.team);
        call.team.split(batch, cycles, multiply);
      },
      cycles * static_cast<double>(batch), kernels::gemm_scratch_bytes(rows, depth, cols));
}

}  // namespace

Definitions matmul() { return {{"linear", {linear}}, {"matmul", {matmul}}}; }

}  // namespace strop::ops
