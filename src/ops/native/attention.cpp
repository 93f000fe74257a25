// Attention and its gradient.
#include "kernels/attention_gradient.h"
#include "kernels/attention_step.h"
#include "ops/arithmetic.h"
#include "ops/definitions.h"
#include "ops/native/dropout.h"
#include "ops/native/padding.h"

namespace strop::ops {
namespace {

kernels::Heads heads_of(const Call& call, const Tensor& t) {
  if (t.address.buffer < 0) return {};
  return {call.matrix(t), t.strides[0], t.strides[1]};
}

/// The arguments q, k, v, mask, scale, causal and zero_masked_rows, and perhaps a dropout's seed
/// and rate. Operands are batch x head x position x feature. The mask is optional, is added to the
/// scores, and broadcasts.
struct Operands {
  Operands(Planning& p, const Node& node)
      : arithmetic(node),
        zero_masked_rows(node["zero_masked_rows"].flag()),
        q(read(p, node["q"])),
        k(read(p, node["k"])),
        v(read(p, node["v"])),
        sizes{.batch = q.sizes[0],
              .heads = q.sizes[1],
              .key_heads = k.sizes[1],
              .queries = q.sizes[2],
              .keys = k.sizes[2],
              .depth = q.sizes[3],
              .value_depth = v.sizes[3],
              .scale = static_cast<float>(as_real(node["scale"].expr().evaluate(p.symbols()))),
              .causal = node["causal"].flag(),
              .zero_masked_rows = zero_masked_rows || k.sizes[2] == 0} {
    k.expect_real({sizes.batch, sizes.key_heads, sizes.keys, sizes.depth});
    v.expect_real({sizes.batch, sizes.key_heads, sizes.keys, sizes.value_depth});
    require(sizes.key_heads > 0 ? sizes.heads % sizes.key_heads == 0 : sizes.heads == 0,
            sizes.heads, " heads cannot share ", sizes.key_heads, " key heads");
    if (!node["mask"].none()) {
      mask = p.read(node["mask"]).expect(DType::f32);
      const Layout spread = mask.broadcast_to(each_query(sizes.keys));
      if (!mask.is_loose) mask = mask.view(spread);
    }
    if (node.find("seed") != nullptr) dropout = {p, node};
    sizes.k.first.type = k.dtype;
    sizes.v.first.type = v.dtype;
  }

  Tensor read(Planning& p, const Argument& argument) const {
    const Tensor x = p.read(argument).expect_real(4);
    return x.is_loose ? x : p.with_rows(arithmetic.operand(p, x));
  }

  Dims each_query() const { return {sizes.batch, sizes.heads, sizes.queries}; }
  Dims each_query(int64_t last) const { return {sizes.batch, sizes.heads, sizes.queries, last}; }

  double cycles() const {
    return static_cast<double>(product(each_query(sizes.keys))) *
           static_cast<double>(sizes.depth + sizes.value_depth + 20) / 16;
  }

  kernels::Attention placed(const Call& call) const {
    kernels::Attention problem = sizes;
    problem.q = heads_of(call, q);
    if (is_loose()) {
      follow_lengths(call, problem);
    } else {
      problem.k = heads_of(call, k);
      problem.v = heads_of(call, v);
      problem.mask = heads_of(call, mask);
    }
    problem.out = heads_of(call, out);
    problem.dropout = dropout.of(call);
    problem.arithmetic = arithmetic.of(call);
    problem.shifts = call.at<float>(statistics[0]);
    problem.factors = call.at<float>(statistics[1]);
    return problem;
  }

  bool is_loose() const { return k.is_loose || v.is_loose || mask.is_loose; }

  /// For operands that may be loose.
  void follow_lengths(const Call& call, kernels::Attention& problem) const {
    const Tensor& keys = call.late->rows_now(k);
    const Tensor& values = call.late->rows_now(v);
    problem.keys = keys.sizes[2];
    require(values.sizes[2] == problem.keys, "found ", problem.keys, " keys and ", values.sizes[2],
            " values");
    problem.zero_masked_rows = zero_masked_rows || problem.keys == 0;
    problem.k = heads_of(call, keys);
    problem.v = heads_of(call, values);
    if (mask.address.buffer < 0) return;
    const Tensor& bias = call.late->now(mask);
    const std::array wanted{sizes.batch, sizes.heads, sizes.queries, problem.keys};
    std::array<int64_t, 4> strides{};
    for (size_t d = 0, to = 4 - bias.rank(); d < bias.rank(); ++d, ++to) {
      require(bias.sizes[d] == 1 || bias.sizes[d] == wanted[to], "a mask of ", bias.sizes,
              " does not fit ", problem.keys, " keys");
      strides[to] = bias.sizes[d] == 1 ? 0 : bias.strides[d];
    }
    problem.mask = {{call.at<float>(bias.address), strides[2], strides[3]}, strides[0], strides[1]};
  }

  ArithmeticArgument arithmetic;
  bool zero_masked_rows;
  Tensor q, k, v, mask, out;
  kernels::Attention sizes;
  DropoutArguments dropout;
  std::array<Address, 2> statistics;
};

bool is_plain(const Node& node) {
  return node.results.size() == 1 && node.find("seed") == nullptr &&
         node.find("spans") == nullptr && node.find("precision") == nullptr;
}

/// attention(..., spans): any further results are the shifts and the factors of kernels::Attention.
void attend(Planning& p, const Node& node) {
  Operands in(p, node);
  const SpansArgument spans(p, node);
  if (spans.is_given()) {
    require(in.sizes.queries == in.sizes.keys, "packed queries and keys must be as many");
    for (Tensor* x : {&in.q, &in.k, &in.v}) {
      if (x->sizes[0] > 1 && x->strides[0] != x->sizes[2] * x->strides[2])
        *x = p.dense(*x, by_position());
    }
  }
  require(node.results.size() <= 3, "it has too many results");
  in.out = p.result(node.result(), by_position()).expect_real(in.each_query(in.sizes.value_depth));
  for (size_t i = 1; i < node.results.size(); ++i)
    in.statistics[i - 1] = p.result(node.results[i]).expect(DType::f32, in.each_query()).address;
  if (in.out.count() == 0 && node.results.size() == 1) return;
  kernels::Attention longest = in.sizes;
  if (in.is_loose()) longest.keys = kMaxElements;
  if (is_plain(node) && kernels::is_step(in.sizes)) {
    const Address partials =
        p.allocate(DType::f32, Layout::contiguous({kernels::step_partial_floats(longest)})).address;
    return p.emit(
        [in, partials](const Call& call) {
          kernels::attend_step(in.placed(call), call.at<float>(partials), call.team);
        },
        in.cycles(), kernels::step_scratch_bytes(in.sizes));
  }
  p.emit(
      [in, spans](const Call& call) {
        kernels::Attention problem = in.placed(call);
        problem.spans = spans.of(call, problem.batch, problem.keys);
        kernels::attend(problem, call.team);
      },
      in.cycles(), kernels::attention_scratch_bytes(longest));
}

/// attention_gradient(..., grad, out, statistics): of q, k and v. The last two are what `attention`
/// gave.
void attention_gradient(Planning& p, const Node& node) {
  Operands in(p, node);
  const Dims sizes = in.each_query(in.sizes.value_depth);
  in.out = p.with_rows(p.read(node["out"]).expect_real(sizes));
  const Tensor grad = p.with_rows(p.read(node["grad"]).expect_real(sizes));
  const auto& statistics = node["statistics"].list();
  require(node.results.size() == 3 && !statistics.empty() && statistics.size() <= 2,
          "expected three results, and one or two statistics");
  for (size_t i = 0; i < statistics.size(); ++i)
    in.statistics[i] =
        p.contiguous(p.read(statistics[i]).expect(DType::f32, in.each_query())).address;
  const Tensor q = p.result(node.results[0], by_position()).expect(DType::f32, in.q.sizes);
  const Tensor k = p.result(node.results[1], by_position()).expect(DType::f32, in.k.sizes);
  const Tensor v = p.result(node.results[2], by_position()).expect(DType::f32, in.v.sizes);
  const int64_t queries =
      in.sizes.heads / std::max<int64_t>(in.sizes.key_heads, 1) * in.sizes.queries;
  p.emit(
      [=](const Call& call) {
        kernels::attention_gradient({in.placed(call), heads_of(call, grad), heads_of(call, q),
                                     heads_of(call, k), heads_of(call, v)},
                                    call.team);
      },
      2.5 * in.cycles(),
      kernels::attention_gradient_scratch_bytes(in.sizes.depth, in.sizes.value_depth, queries));
}

Types attention_results(const ArgumentView& a) {
  const Shape& q = a.sizes("q");
  const Type each_query{DType::f32, {q.at(0), q.at(1), q.at(2)}};
  return {{DType::f32, with_size(q, 3, a.sizes("v").at(3))}, each_query, each_query};
}

Types attention_gradient_results(const ArgumentView& a) {
  return {{DType::f32, a.sizes("q")}, {DType::f32, a.sizes("k")}, {DType::f32, a.sizes("v")}};
}

}  // namespace

Definitions attention() {
  return {{.schema = with_arithmetic(
               "attention(Real q, Real k, Real v, Tensor? mask, number scale, bool causal, "
               "bool zero_masked_rows, [Tensor seed], [number rate], [Tensor spans]"),
           .plan = attend,
           .results = attention_results,
           .takes_loose = is_plain,
           .writes_half = true},
          {.schema = with_arithmetic(
               "attention_gradient(Real q, Real k, Real v, Tensor? mask, number scale, bool "
               "causal, bool zero_masked_rows, [Tensor seed], [number rate], Real grad, Real "
               "out, List statistics"),
           .plan = attention_gradient,
           .results = attention_gradient_results}};
}

}  // namespace strop::ops
