// Matrix products.
#include <map>

#include "kernels/conv.h"
#include "kernels/gemm.h"
#include "kernels/interaction.h"
#include "ops/conv_epilogue.h"
#include "ops/definitions.h"
#include "ops/product.h"

namespace strop::ops {
namespace {

bool has_packed_copy(const Node& linear, size_t weight) {
  const Argument* packed = linear.find("packed");
  return packed != nullptr && !packed->none() && !(*packed)[weight].none();
}

ArgumentPlaces packed_weights(const Node& linear) {
  ArgumentPlaces weights;
  for (size_t i = 0; i < linear["weights"].list().size(); ++i) {
    if (has_packed_copy(linear, i) &&
        precision_named(linear["packed"][i][1].text()) != Precision::full)
      weights.push_back(&linear["weights"][i]);
  }
  return weights;
}

/// Prefetching runs up to a panel ahead of the last one.
int64_t panel_floats(int64_t depth, int64_t cols) {
  return product(std::array{depth, kernels::packed_floats(1, cols) + 48});
}

/// pack_panels(weight): for `linear`. The order depends on the processor.
void pack_panels(Planning& p, const Node& node) {
  const Tensor weight = p.read(node["weight"]).expect(DType::f32, 2);
  const int64_t depth = weight.sizes[0];
  const int64_t cols = weight.sizes[1];
  const Tensor out = p.result(node.result()).expect(DType::f32, Dims{panel_floats(depth, cols)});
  p.emit(
      [=](const Call& call) {
        kernels::pack_matrix(call.matrix(weight), depth, cols, call.at<float>(out.address));
      },
      0);
}

bool gains_from_panels(const Tensor& x, const Tensor& weight) {
  const int64_t most = weight.expect_real(2).strides[0] == 1 ? kMostRowsInPlace : 3;
  return x.rank() >= 1 && x.count() > most * x.sizes.back();
}

/// A linear layer is a 1x1 convolution of one line of pixels.
void multiply_by_panels(Planning& p, const Node& node, size_t index, const Tensor& x) {
  const Value* result = node.results[index];
  const Tensor out = p.result(result).expect(DType::f32);
  const int64_t depth = x.sizes.back();
  const int64_t rows = x.count() / depth;
  const int64_t cols = out.count() / rows;
  require(out.rank() >= 1 && out.sizes.back() == cols && rows * cols == out.count(), "cannot turn ",
          x.sizes, " into ", out.sizes);
  const Dims packed{panel_floats(depth, cols)};
  const ConvEpilogue epilogue(p, CommonSteps(node["epilogues"][index], result, result->rank() - 1),
                              out, natural_order(out.rank()));
  const kernels::Convolution conv({1, depth, {1, 1, 1, 1, 1, 0}, {rows, rows, 1, 1, 1, 0}}, cols,
                                  1);
  p.emit(
      [=, in = p.contiguous(x).address, spans = SpansArgument(p, node),
       panels = p.read_vector(node["panels"][index]).expect(DType::f32, packed).address](
          const Call& call) {
        conv.run_first(spans.live(call, rows), call.at<float>(in), call.at<float>(panels),
                       call.at<float>(epilogue.raw()), ConvEpilogue::Bound(epilogue, call).finish,
                       call.team);
      },
      static_cast<double>(out.count() * depth) / 16);
}

/// linear(x, weights, epilogues, packed, spans): one result for each weight, which is depth x cols.
/// The leading dimensions of `x` and of a result count rows; only their products have to agree.
/// `packed` is optional: for each weight, none or [the result of `pack_weight`, its precision], and
/// then the input factors if it was packed with some.
/// `panels` is optional too: for each weight, none or the result of `pack_panels`.
/// One more result, after a lone weight's, gets the sum of each row of `x`.
void linear(Planning& p, const Node& node) {
  const Tensor x = p.read(node["x"]);
  std::map<std::pair<Precision, int>, std::vector<Product>> products;
  const Argument* packed = node.find("packed");
  const size_t count = node["weights"].list().size();
  require(count == node.results.size() || (count == 1 && node.results.size() == 2),
          "expected a result for each weight");
  const Argument* panels = node.find("panels");
  for (size_t i = 0; i < count; ++i) {
    if (panels != nullptr && !(*panels)[i].none() &&
        gains_from_panels(x, p.read(node["weights"][i]))) {
      multiply_by_panels(p, node, i, x.expect(DType::f32));
      continue;
    }
    const Tensor out = p.result(node.results[i]);
    const Tensor weight = p.read(node["weights"][i]);
    require(out.rank() >= 1 && weight.rank() == 2 && out.sizes.back() == weight.sizes[1],
            "a weight of ", weight.sizes, " cannot give ", out.sizes);
    Product product{weight, Epilogue(p, node["epilogues"][i], out, natural_order(out.rank()))};
    if (has_packed_copy(node, i)) {
      product.packed = p.read_vector((*packed)[i][0]);
      product.precision = precision_named((*packed)[i][1].text());
      if ((*packed)[i].list().size() > 2) {
        require(product.precision != Precision::bf16, "bf16 has no input factors");
        product.input_factors =
            p.read_vector((*packed)[i][2]).expect(DType::f32, Dims{weight.sizes[0]}).address;
      }
    }
    if (count < node.results.size()) {
      const Tensor sums = p.result(node.results[1]).expect(DType::f32);
      require(product.precision == Precision::full && out.count() > 0 &&
                  sums.count() * weight.sizes[1] == out.count(),
              "cannot sum the rows of ", x.sizes, " to ", sums.sizes);
      product.row_sums = sums.address;
    }
    const std::pair kind{product.precision, product.input_factors.buffer};
    products[kind].push_back(std::move(product));
  }
  for (const auto& entry : products)
    emit_products(p, x, entry.second, ArithmeticArgument(node), SpansArgument(p, node));
}

/// pack_transposed(weight): a contiguous copy of its transpose.
void pack_transposed(Planning& p, const Node& node) {
  const Tensor weight = p.read(node["weight"]).expect_real(2);
  const Tensor transposed = weight.view(weight.permuted({1, 0}));
  p.copy(transposed, p.result(node.result()).expect(weight.dtype, transposed.sizes));
}

/// matmul(a, b): a batch of products, with three dimensions on each side.
void matmul(Planning& p, const Node& node) {
  const Tensor a = p.read(node["a"]).expect_real(3);
  const Tensor b = p.read(node["b"]).expect_real(3);
  const int64_t batch = a.sizes[0], rows = a.sizes[1], depth = a.sizes[2], cols = b.sizes[2];
  b.expect_real({batch, depth, cols});
  const Tensor out = p.result(node.result()).expect(DType::f32, {batch, rows, cols});
  if (out.count() == 0) return;
  const double cycles = 200 + static_cast<double>((rows + 2) * round_up(cols, 16)) *
                                  static_cast<double>(depth + 4) / 16;
  p.emit(
      [=, arithmetic = ArithmeticArgument(node)](const Call& call) {
        const auto multiply = [&](int64_t begin, int64_t end, const Team& team) {
          for (int64_t i = begin; i < end; ++i) {
            const kernels::Factor factor{call.matrix(b).after(i * b.strides[0]), cols,
                                         call.at<float>(out.address, i * rows * cols), cols};
            kernels::gemm(
                call.matrix(a).after(i * a.strides[0]), rows, depth, {&factor, 1},
                [](size_t, const kernels::Rectangle&) {}, team, arithmetic.of(call));
          }
        };
        if (batch < 2 * int64_t{call.team.size()}) return multiply(0, batch, call.team);
        call.team.split(batch, cycles, multiply);
      },
      cycles * static_cast<double>(batch), kernels::gemm_scratch_bytes(rows, depth, cols));
}

/// pair_dots(x, first, second, wrap): for each matrix of `x`, the dot products of its rows first[k]
/// and second[k]. Without `second`, `first` counts through all the pairs in row-major order.
void pair_dots(Planning& p, const Node& node) {
  const Tensor x = p.with_rows(p.read(node["x"]).expect(DType::f32, 3));
  const Tensor first = p.read_vector(node["first"]).expect(DType::i64);
  const Address second =
      node["second"].none() ? Address()
                            : p.read_vector(node["second"]).expect(DType::i64, first.sizes).address;
  const Tensor out = p.result(node.result()).expect(DType::f32, {x.sizes[0], first.sizes[0]});
  if (out.count() == 0) return;
  const kernels::Interaction sizes{.batch = x.sizes[0],
                                   .rows = x.sizes[1],
                                   .depth = x.sizes[2],
                                   .pairs = first.sizes[0],
                                   .batch_stride = x.strides[0],
                                   .wrap = node["wrap"].flag()};
  p.emit(
      [=](const Call& call) {
        kernels::Interaction problem = sizes;
        problem.x = {call.at<float>(x.address), x.strides[1], 1};
        problem.first = call.at<int64_t>(first.address);
        problem.second = call.at<int64_t>(second);
        problem.out = call.at<float>(out.address);
        kernels::interact(problem, call.team);
      },
      sizes.cycles_each() * static_cast<double>(sizes.batch), sizes.scratch_bytes());
}

Types linear_results(const ArgumentView& a) {
  const Shape& x = a.sizes("x");
  Types types;
  for (const Value* weight : a["weights"].values())
    types.push_back({DType::f32, with_size(x, std::ssize(x) - 1, weight->sizes().at(1))});
  return types;
}

Types pack_transposed_results(const ArgumentView& a) {
  return {{a.type("weight").dtype, {a.sizes("weight").at(1), a.sizes("weight").at(0)}}};
}

Types pack_panels_results(const ArgumentView& a) {
  const Dims sizes = Argument(a.sizes("weight")).integers();
  return {{DType::f32, {panel_floats(sizes.at(0), sizes.at(1))}}};
}

Types matmul_results(const ArgumentView& a) {
  return {{DType::f32, with_size(a.sizes("a"), 2, a.sizes("b").at(2))}};
}

}  // namespace

Definitions matmul() {
  return {{.schema = with_arithmetic(
               "linear(Real x, RealList weights, List epilogues, [List? packed], [Tensor "
               "spans], [List panels]"),
           .plan = linear,
           .results = linear_results,
           .first_inner_dim = last_dim,
           .has_weights = true,
           .read_for_sizes = packed_weights},
          {.schema = "pack_panels(Tensor weight)",
           .plan = pack_panels,
           .results = pack_panels_results,
           .is_kept = true},
          {.schema = "pack_transposed(Tensor weight)",
           .plan = pack_transposed,
           .results = pack_transposed_results,
           .is_kept = true},
          {.schema = with_arithmetic("matmul(Real a, Real b"),
           .plan = matmul,
           .results = matmul_results},
          {.schema = "pair_dots(Tensor x, Tensor first, Tensor? second, bool wrap)",
           .plan = pair_dots}};
}

}  // namespace strop::ops
