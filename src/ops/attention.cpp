#include "kernels/attention.h"

#include "ops/definitions.h"

namespace strop::ops {
namespace {

kernels::Heads heads_of(const Call& call, const Tensor& t) {
  if (t.address.buffer < 0) return {};
  return {{call.at<float>(t.address), t.strides[2], t.strides[3]}, t.strides[0], t.strides[1]};
}

/// attention(q, k, v, mask, scale, causal, zero_masked_rows): operands are batch x head x position
/// x feature. The mask is optional, is added to the scores, and broadcasts.
void attend(Planning& p, const Node& node) {
  const Tensor q = p.with_rows(p.read(node["q"]).expect(DType::f32, 4));
  const Tensor k = p.with_rows(p.read(node["k"]).expect(DType::f32, 4));
  const Tensor v = p.with_rows(p.read(node["v"]).expect(DType::f32, 4));
  const kernels::Attention sizes{
      .batch = q.sizes[0],
      .heads = q.sizes[1],
      .key_heads = k.sizes[1],
      .queries = q.sizes[2],
      .keys = k.sizes[2],
      .depth = q.sizes[3],
      .value_depth = v.sizes[3],
      .scale = static_cast<float>(as_real(node["scale"].expr().evaluate(p.symbols()))),
      .causal = node["causal"].flag(),
      .zero_masked_rows = node["zero_masked_rows"].flag() || k.sizes[2] == 0};
  k.expect(DType::f32, {sizes.batch, sizes.key_heads, sizes.keys, sizes.depth});
  v.expect(DType::f32, {sizes.batch, sizes.key_heads, sizes.keys, sizes.value_depth});
  // Positions lie outside heads, so that joining the heads afterwards is a view.
  const Tensor out =
      p.result(node.result(), {0, 2, 1, 3})
          .expect(DType::f32, {sizes.batch, sizes.heads, sizes.queries, sizes.value_depth});
  if (out.count() == 0) return;
  require(sizes.key_heads > 0 && sizes.heads % sizes.key_heads == 0, sizes.heads,
          " heads cannot share ", sizes.key_heads, " key heads");

  const Dims scores{sizes.batch, sizes.heads, sizes.queries, sizes.keys};
  Tensor mask;
  if (!node["mask"].none()) {
    mask = p.read(node["mask"]).expect(DType::f32);
    mask = mask.view(mask.broadcast_to(scores));
  }
  p.emit(
      [=](const Call& call) {
        kernels::Attention problem = sizes;
        problem.q = heads_of(call, q);
        problem.k = heads_of(call, k);
        problem.v = heads_of(call, v);
        problem.mask = heads_of(call, mask);
        problem.out = heads_of(call, out);
        kernels::attend(problem, call.team);
      },
      static_cast<double>(product(scores)) *
          static_cast<double>(sizes.depth + sizes.value_depth + 20) / 16,
      kernels::attention_scratch_bytes(sizes.depth, sizes.value_depth, sizes.keys));
}

}  // namespace

Definitions attention() { return {{"attention", {attend}}}; }

}  // namespace strop::ops
