// What lets the ops on images work on volumes: batch x channel x depth x height x width.
#include <algorithm>

#include "ops/definitions.h"

namespace strop::ops {
namespace {

/// unfold_depth(x, starts, step, groups): a volume with a copy of the channels of `x` for each
/// start, in the order group x start x channel. Plane d of a copy is plane start + d * step of `x`,
/// or zeros if there is none. The result says how many planes there are.
void unfold_depth(Planning& p, const Node& node) {
  const Tensor x = p.read(node["x"]).expect_real(5);
  const Tensor out = p.result(node.result(), {0, 2, 3, 4, 1});
  const Dims starts = node["starts"].integers();
  const int64_t taps = std::ssize(starts);
  const int64_t step = node["step"].integer();
  const int64_t groups = node["groups"].integer();
  const int64_t planes = out.sizes[2];
  const Dims& in = x.sizes;
  require(step > 0 && step <= kMaxElements && groups > 0 && groups <= in[1] && in[1] % groups == 0,
          "cannot unfold ", in, " by steps of ", step, " in ", groups, " groups");
  out.expect(DType::f32, {in[0], product(Dims{taps, in[1]}), planes, in[3], in[4]});
  if (out.count() == 0) return;
  const Tensor from = p.reshaped(x, {in[0], groups, 1, in[1] / groups, in[2], in[3], in[4]});
  const Tensor to = p.reshaped(out, {in[0], groups, taps, in[1] / groups, planes, in[3], in[4]});
  const Tensor zero = p.scalar(DType::f32, 0.0);
  for (int64_t tap = 0; tap < taps; ++tap) {
    const int64_t start = starts[tap];
    require(start >= -kMaxElements && start <= kMaxElements, "there is no plane ", start);
    const auto planes_before = [&](int64_t edge) {
      return std::min(ceil_div(std::max<int64_t>(edge - start, 0), step), planes);
    };
    const int64_t first = planes_before(0);
    p.pad(from.slice(4, start + first * step, planes_before(in[2]) - first, step),
          {0, 0, 0, 0, first, 0, 0}, zero, to.slice(2, tap, 1));
  }
}

}  // namespace

Definitions volumes() {
  return {
      {.schema = "unfold_depth(Real x, List starts, int step, int groups)", .plan = unfold_depth}};
}

}  // namespace strop::ops
